//! The words for what the watcher could not do. They go to slurmd's log, unless a comment says otherwise.

use crate::prelude::*;
use core::fmt::Display;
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

pub fn oom_watcher_is_off(step: StepId, why: &str) -> String {
    format!("preflight: the OOM watcher is off for step {step}: {why}")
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
