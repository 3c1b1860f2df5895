//! What was asked for with `--preflight-requeue` or `requeue=`.

use crate::finding::Id;
use serde::{Deserialize, Serialize};

/// Each try adds a line to the job's Comment, which Slurm keeps short.
pub const MOST_TRIES: u32 = 8;
pub const USUAL_TRIES: u32 = 3;

/// How often a job may be requeued away from bad nodes, and who has asked for that.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Requeue {
    pub tries: u32,
    /// A user who asks has accepted that the script runs again from the top.
    pub is_the_users: bool,
}

/// What a refused task asks of its watcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequeueRequest {
    pub id: Id,
    /// The nodes are a host list.
    pub nodes: String,
    /// Nothing is broken, so the job may just require more than any node has.
    pub is_a_shortage: bool,
}
