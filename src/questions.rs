//! What a task asks of root before it starts, and what root answers.

use protocol::policy::RequeueRequest;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    /// In a job that has run before.
    WhyRequeued,
    Requeue(RequeueRequest),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    /// The task must not start, since the job is requeued or has not got the memory that it was requeued for.
    pub must_not_start: bool,
    /// In MiB, if a requeue has raised it. sbatch has put the old one into the job's variables.
    pub memory_per_gpu: Option<u64>,
    /// For the user.
    pub text: String,
}
