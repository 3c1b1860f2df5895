//! What a node and srun say for a ping, on a connection of its own, before the node's report.
//!
//! `Offer` → `Partners`, `Ready` → `Go`, `Results` → `Findings`. srun answers when it has heard every node.

use super::verbs::Address;
use protocol::finding::Finding;
use serde::{Deserialize, Serialize};

/// A direction in the ring. Each array of two in these messages has the previous node's entry first.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Previous,
    Next,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Previous, Self::Next];

    pub fn opposite(self) -> Self {
        match self {
            Self::Previous => Self::Next,
            Self::Next => Self::Previous,
        }
    }

    /// Picks this side's entry.
    pub fn of<T>(self, [previous, next]: [T; 2]) -> T {
        match self {
            Self::Previous => previous,
            Self::Next => next,
        }
    }
}

/// A node's first message, with the ports on which it can take part.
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

/// What became of the packets on one path. The variants go from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Passage {
    /// A packet of this size passes.
    Passes(u32),
    Untried,
    NoAnswer,
    /// Small packets pass, and one of this size does not.
    TooLarge(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromNode {
    Ready,
    /// There is an entry for each rail.
    Results(Vec<[Passage; 2]>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromSrun {
    /// There is an entry for each rail. An address is `None` where the neighbour has fewer rails.
    Partners(Vec<[Option<Address>; 2]>),
    Go,
    Findings(Vec<Finding>),
}
