//! What the watcher knows of its step, and what it needs of Slurm.

use crate::policy::Skips;
use crate::report::logfmt::Origin;
use std::io;

/// All that the watcher needs of Slurm.
pub trait Slurm: Send {
    /// To slurmd's log only.
    fn log(&self, line: &str);
    /// On every node. Can block for a minute when memory is short.
    fn end_step(&self) -> io::Result<()>;
    /// A place at which a test build can be made to fail. Returns whether it was asked to.
    fn fault(&self, place: &str) -> bool;
}

/// How the user asked for memory: `--mem-per-cpu` and `2G`.
#[derive(Clone, Debug, PartialEq)]
pub struct MemoryRequest {
    pub option: &'static str,
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub origin: Origin,
    pub nodes: u32,
    pub tasks: u32,
    pub local_tasks: u32,
    pub is_heterogeneous: bool,
    /// In a heterogeneous job, but not its first component. Slurm lets only the first end the others.
    pub is_later_job_component: bool,
    pub tells_user: bool,
    /// The user does not hear of these. They are still logged, and still end the step.
    pub skips: Skips,
    /// Slurm has `--oom-kill-step`, which sees a kill if it comes before the node's first exit.
    pub slurm_has_option: bool,
    /// Slurm lacks it, and we were asked to stand in for it.
    pub sets_oom_group: bool,
    pub job_request: Option<MemoryRequest>,
    pub step_request: Option<MemoryRequest>,
}

#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub pid: i32,
    pub local_id: u32,
    /// Within its component of a heterogeneous step.
    pub rank: u32,
}
