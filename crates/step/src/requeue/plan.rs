//! Why a job is to be requeued, and how.

use crate::controller::Change;
use crate::prelude::*;
use protocol::finding::Finding;
use protocol::finding::text::span;
use protocol::policy::RequeueRequest;

#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    /// `argument` is a size in the victim's command line that has left it no room.
    TooLittleMemory {
        argument: Option<u64>,
    },
    BadNodes(RequeueRequest),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Slurm's count of restarts in the run that is to end.
    pub run: u32,
    pub change: Change,
    /// The partition in which the job can run after that change.
    pub partition: String,
    /// What slurmd's log gets once it is done.
    pub finding: Finding,
    /// The line for the job's Comment, from which the next run learns why it is there.
    pub note: String,
    /// How long Slurm keeps the job waiting. An earlier start time would spoil this run's accounting record.
    pub delay: Duration,
}

impl Plan {
    /// The user is told this before the requeue, which ends the processes that carry our lines.
    pub fn announcement(&self) -> String {
        format!(
            "{}. Slurm lets it start again in {} at the earliest",
            self.finding.message,
            span(self.delay)
        )
    }
}
