//! What one look leaves for the next. The watcher keeps it as text in between.

use super::census::Code;
use super::crowding::Crowding;
use super::peers::Peers;
use super::ports::Ports;
use super::program::Talker;
use super::progress::Progress;
use super::tcp_meter::TcpMeter;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// A program that has been judged.
#[derive(Debug, Serialize, Deserialize)]
pub struct Known {
    pub code: Code,
    /// The process that was judged for all with this code.
    pub pid: u32,
    pub since: u64,
    pub talker: Option<Talker>,
    pub gloo_store_port: Option<u16>,
    pub may_start_gloo: bool,
    pub has_a_device: bool,
    pub open_ports: BTreeSet<String>,
}

/// All that the earlier looks at a step have learned.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Notes {
    pub last_inspection: Option<u64>,
    pub programs: Vec<Known>,
    pub ports: Ports,
    pub peers: Peers,
    pub progress: Progress,
    pub crowding: Crowding,
    pub tcp_meter: TcpMeter,
    /// A "no" is not kept, since a port may be down for a moment.
    pub rdma_has_worked: bool,
    /// The fallback to TCP has been reported, or RDMA is known not to work.
    pub is_done_with_tcp: bool,
    pub most_tcp_bytes: u64,
    pub retries: u32,
    /// The launcher whose options the other nodes have heard of.
    pub launcher: Option<u32>,
    pub has_talked: bool,
    pub has_seen_srun: bool,
    pub has_seen_a_remote_shell: bool,
}

impl Notes {
    /// The known programs that can talk to other nodes.
    pub fn talkers(&self) -> impl Iterator<Item = &Talker> {
        self.programs
            .iter()
            .filter_map(|known| known.talker.as_ref())
    }

    pub fn has_a_talker_that_spans_nodes(&self) -> bool {
        self.talkers().any(|talker| talker.spans_nodes)
    }
}
