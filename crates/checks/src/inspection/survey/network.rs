//! Follows the step's traffic with other nodes: its RDMA ports, its use of TCP, and the nodes that get none.

use super::state::Survey;
use crate::inspection::census::Code;
use crate::inspection::notes::{Known, Notes};
use crate::inspection::peers::Peers;
use crate::inspection::ports::{Interval, Opened};
use crate::inspection::program::Talker;
use crate::inspection::{idle, traffic};
use crate::workload::Stack;
use protocol::policy::Skips;
use std::collections::BTreeSet;

impl Survey<'_> {
    /// Reads the ports that the step has open. Returns whether the fabric has moved anything, or may have.
    pub(super) fn follow_ports(&mut self, notes: &mut Notes, interval: Interval) -> bool {
        // Without any talker the last answer stands, since a lost link may be what ended it.
        if notes.talkers().next().is_some() {
            notes.ports.are_needed = notes.has_a_talker_that_spans_nodes();
        }
        let mut open = BTreeSet::new();
        let mut cannot_tell = false;
        for known in &mut notes.programs {
            let Some(talker) = &known.talker else {
                continue;
            };
            if !self.may_leave_the_node(talker) {
                continue;
            }
            notes.has_talked |= talker.spans_nodes;
            if !known.has_a_device {
                let mut opened = Opened::by(known.pid);
                if !talker.ports.is_empty() {
                    opened.ports.retain(|port| talker.ports.contains(port));
                }
                known.has_a_device = opened.has_a_device;
                known.open_ports = opened.ports;
            }
            if !talker.is_bound_for_tcp {
                cannot_tell |= known.has_a_device && known.open_ports.is_empty();
                open.extend(known.open_ports.iter().cloned());
            }
        }
        self.findings.extend(notes.ports.update(&open, interval));
        notes.ports.have_moved || cannot_tell
    }

    /// MPI and NCCL open the node's ports even if they will not use them.
    fn may_leave_the_node(&self, talker: &Talker) -> bool {
        if talker.spans_nodes {
            return true;
        }
        match talker.stack {
            Stack::Mpi => false,
            Stack::Nccl => self.job_has_several_nodes(),
            _ => true,
        }
    }

    fn job_has_several_nodes(&self) -> bool {
        self.request.job_nodes.contains([',', '['])
    }

    /// Counts the TCP bytes between nodes, and reports once if a program that could use RDMA sends many.
    pub(super) fn follow_tcp(&mut self, notes: &mut Notes) {
        for known in &notes.programs {
            let Some(talker) = known.talker.as_ref().filter(|talker| talker.spans_nodes) else {
                continue;
            };
            let is_suspect = !notes.is_done_with_tcp
                && self.may_have_fallen_back(known, talker)
                && (notes.rdma_has_worked || traffic::rdma_works(&self.request.needs));
            notes.rdma_has_worked |= is_suspect;
            if !is_suspect && !self.request.wants_carrier {
                continue;
            }
            let seconds = self.now.saturating_sub(known.since);
            let connections = self.connections().unwrap_or_default();
            let in_all = connections.iter().map(|connection| connection.bytes).sum();
            if !traffic::is_real(in_all, seconds) && !self.request.wants_carrier {
                continue;
            }
            let bytes = self.tcp_bytes_with_other_nodes(known.code, &mut notes.peers);
            notes.most_tcp_bytes = notes.most_tcp_bytes.max(bytes);
            if is_suspect && traffic::is_real(bytes, seconds) {
                notes.is_done_with_tcp = true;
                self.report_fallback(known.pid, talker, bytes);
            }
        }
    }

    /// Whether the program shows no use of RDMA, and has no other reason for TCP between nodes.
    fn may_have_fallen_back(&self, known: &Known, talker: &Talker) -> bool {
        matches!(talker.stack, Stack::Mpi | Stack::Nccl)
            && (talker.is_bound_for_tcp || !known.has_a_device)
            && !talker.has_other_tcp
            && (self.request.nodes > 1 || self.job_has_several_nodes())
    }

    fn report_fallback(&mut self, pid: u32, talker: &Talker, bytes: u64) {
        let needs = &self.request.needs;
        if !traffic::rdma_works(needs) {
            return;
        }
        let causes = self
            .judge(pid, Skips::default())
            .unwrap_or_default()
            .findings;
        self.findings
            .push(traffic::fallback(talker, bytes, &causes, needs));
    }

    fn tcp_bytes_with_other_nodes(&self, code: Code, peers: &mut Peers) -> u64 {
        let mut its = self.connections_of(code);
        peers.keep_the_jobs(&mut its, self.request);
        its.iter().map(|connection| connection.bytes).sum()
    }

    pub(super) fn find_idle_nodes(&mut self, notes: &mut Notes) {
        notes.has_seen_srun |= self.census.has_one_named(&["srun"]);
        notes.has_seen_a_remote_shell |= self.census.has_one_named(&idle::REMOTE_SHELLS);
        let Some(used) = self.request.used_nodes else {
            return;
        };
        // An srun in a container may not have been able to tell of its step.
        if notes.has_seen_a_remote_shell || (notes.has_seen_srun && used.everywhere == 0) {
            return;
        }
        // Workers that were started in some other way talk to this node.
        let mut connections = self.connections().unwrap_or_default().to_vec();
        if used.elsewhere() > 0 {
            connections.clear();
        }
        notes.peers.keep_the_jobs(&mut connections, self.request);
        if connections.is_empty() {
            self.findings.extend(idle::nodes(self.request, used));
        }
    }
}
