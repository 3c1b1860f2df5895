//! What a node and srun say for a ping, on a connection of its own, before the node's report.
//!
//! `Offer` → `Partners`, `Ready` → `Go`, `Results` → `Findings`. srun answers when it has heard every node.

use super::verbs::Address;
use protocol::finding::Finding;
use serde::{Deserialize, Serialize};

/// In each pair of anything: towards the previous node of the ring, and towards the next.
pub const PREVIOUS: usize = 0;
pub const NEXT: usize = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub node: String,
    pub local_tasks: u32,
    pub step_tasks: u32,
    pub wait_ms: u64,
    pub rails: Vec<Rail>,
}

/// A port, and its two queue pairs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rail {
    pub port: String,
    pub addresses: [Address; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Passage {
    /// With the size of the packet.
    Passes(u32),
    Untried,
    NoAnswer,
    /// Small packets pass, and one of this size does not.
    TooLarge(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromNode {
    Ready,
    /// For each rail.
    Results(Vec<[Passage; 2]>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromSrun {
    /// For each rail. `None` where the neighbour has fewer.
    Partners(Vec<[Option<Address>; 2]>),
    Go,
    Findings(Vec<Finding>),
}
