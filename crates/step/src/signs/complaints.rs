//! The words for what the watcher could not do. They go to slurmd's log, unless a comment says otherwise.

use crate::prelude::*;
use core::fmt::{Debug, Display};
use protocol::command::Failure;
use protocol::report::StepId;

/// The user is told this if the last exit cannot wait any longer for slurmctld.
pub const END_IS_UNANSWERED: &str = "\npreflight: slurmctld has not answered the request to end this step on its other nodes. \
    The request is repeated for some minutes; if the step keeps running, cancel it with scancel\n";
pub const INSPECTION_IS_STUCK: &str = "an inspection was killed but has not ended, so it may be stuck in the kernel. \
    No further inspection starts. If it is still there after the step has ended, Slurm may drain this node";
/// Only tests get this line, and they wait for it.
pub const INSPECTION_HAS_ANSWERED: &str = "an inspection has answered";

// Each of these is the reason at the end of a longer line.
pub const KILLS_ARE_NOT_COUNTED: &str =
    "before Linux 5.2, the kernel does not count a task's OOM kills for its step";
pub const NEEDS_CGROUP_V2: &str = "that needs cgroup v2";
pub const NO_THREAD: &str = "no thread could make the call";
pub const IN_THE_JOBS_PID_NAMESPACE: &str = "slurmstepd is in the job's own pid namespace";
pub const NO_HEALTH_CHECK_PROGRAM: &str = "slurm.conf has no HealthCheckProgram";
pub const NO_TIMEOUT_PROGRAM: &str = "coreutils' timeout is missing";

/// Why the step's cgroup cannot be watched.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CgroupError {
    #[error("cannot open {path}: {error}")]
    NoMount { path: &'static str, error: String },
    #[error("the node uses cgroup v1")]
    Version1,
    #[error("Slurm does not put steps into cgroups here")]
    NotUsedBySlurm,
    #[error("cannot open the cgroup {cgroup}: {error}")]
    CannotOpen { cgroup: String, error: String },
    #[error("the step's cgroup is not inside a job's")]
    OutsideAJob,
    #[error("the step's cgroup has no memory controller")]
    NoMemoryController,
    #[error("cannot set memory.oom.group: {0}")]
    CannotSetOomGroup(String),
}

pub fn oom_watcher_is_off(step: StepId, why: &dyn Display) -> String {
    format!("preflight: the OOM watcher is off for step {step}: {why}")
}

pub fn watcher_is_still_busy(step: StepId) -> String {
    format!(
        "preflight: the watcher of step {step} is still busy, so the step may keep running on other nodes"
    )
}

pub fn poll_fails(error: &dyn Display) -> String {
    format!("the watcher stops, since poll fails: {error}")
}

pub fn descriptor_is_ignored(expected: &dyn Debug) -> String {
    format!("a task's descriptor is ignored, since it is not a {expected:?}")
}

pub fn no_pressure_information(error: &dyn Display) -> String {
    format!(
        "the watch for memory-throttled is off, since the kernel gives no pressure information (PSI): {error}"
    )
}

pub fn other_steps_are_unheard(error: &dyn Display) -> String {
    format!("the job's other steps will not be heard: {error}")
}

pub fn inspection_failed(failure: &Failure) -> String {
    format!("inspecting the running step failed: the command {failure}")
}

pub fn health_check_was_started(program: &str) -> String {
    format!("this node is at fault, so {program} was started")
}
