//! How torchrun, accelerate and deepspeed will start their workers, and where those will meet.

use serde::{Deserialize, Serialize};

/// What a launcher is told about its workers and its peers.
///
/// What only the running shell or a configuration file knows is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ranks {
    pub launcher: String,
    /// How many launchers it waits for: the least and the most.
    pub nodes: Option<(u32, u32)>,
    /// Where each launcher must be told its own number: the option for that, and the number.
    pub node_rank: Option<(String, u32)>,
    /// The option that says where to meet, and the host.
    pub address: Option<(String, String)>,
    pub workers: Option<Workers>,
    /// All launchers join the same group, however few nodes it admits.
    pub shares_one_group: bool,
    /// The id of the group, if all of it is known.
    pub group_id: Option<String>,
    /// Nothing tells it whether there are other nodes.
    pub lacks_a_node_count: bool,
    /// It is told which node it is, so it is no separate run.
    pub is_told_its_rank: bool,
    /// The file that has given `node_rank`. Each node may have its own.
    pub rank_file: Option<String>,
}

/// How many workers a launcher starts on its node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Workers {
    Count(u32),
    OneForEachGpu,
}

impl Ranks {
    /// Whether each launcher forms a group of its own.
    pub fn stays_on_its_node(&self) -> bool {
        self.nodes == Some((1, 1)) && !self.shares_one_group
    }
}
