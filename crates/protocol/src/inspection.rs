//! What the watcher asks of an inspection of the running step, and what that answers.

use crate::finding::Finding;
use crate::policy::{Needs, Skips};
use serde::{Deserialize, Serialize};
use std::os::fd::RawFd;
use std::path::PathBuf;

pub const LARGEST_ANSWER: usize = 64 << 10;

/// What an inspection is told of the step, and what it is to look for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    /// The directory of the step's cgroup.
    pub cgroup: PathBuf,
    pub node: String,
    pub job_nodes: String,
    pub nodes: u32,
    pub tasks: u32,
    pub local_tasks: u32,
    pub is_shell: bool,
    pub needs: Needs,
    pub skips: Skips,
    pub wants_carrier: bool,
    /// A stall is reported and may end the step, so no connection may be missed.
    pub watches_for_stall: bool,
    /// Tests set this, since they cannot wait for minutes.
    pub is_fast: bool,
    /// This is given once, when all nodes should be in use.
    pub used_nodes: Option<Usage>,
    /// The job has little memory left, so no program is judged.
    pub only_progress: bool,
    /// A task has failed, and only what may explain that is wanted.
    pub after_failure: bool,
    /// After a failure, these are open descriptors of TMPDIR and of the working directory.
    pub directories: [Option<RawFd>; 2],
    pub notes: String,
}

/// A batch job's steps so far.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// The sum of their numbers of nodes.
    pub everywhere: u32,
    /// How many ran on the batch script's own node.
    pub here: u32,
}

impl Usage {
    pub fn elsewhere(self) -> u32 {
        self.everywhere.saturating_sub(self.here)
    }
}

/// What the nodes of a step compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Topic {
    /// The arguments and the directory of a node's only rank, which runs alone. They differ in a task farm.
    Work,
    /// The ranks are to meet on this very node.
    MeetingHost,
    NodeRank,
    /// Unlike the others, this one must be the same everywhere.
    GroupId,
}

/// A finding that holds only if `value`, a hash, clashes with another node's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Suspicion {
    pub topic: Topic,
    pub value: u64,
    pub finding: Finding,
}

/// What an inspection has seen.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub findings: Vec<Finding>,
    pub suspicions: Vec<Suspicion>,
    /// What has carried the step's traffic so far.
    pub carried: Option<Finding>,
    /// For how long nothing has moved.
    pub still_seconds: u64,
    /// MPI or NCCL ties its nodes together, so one that stalls stalls all.
    pub is_coupled: bool,
    pub runs_srun: bool,
    /// One of the step's sruns has not got its step.
    pub has_a_waiting_srun: bool,
    /// The programs whose arguments matter, each with its pid and its arguments.
    pub commands: Vec<(i32, String)>,
    /// These notes are handed to the next inspection.
    pub notes: String,
}
