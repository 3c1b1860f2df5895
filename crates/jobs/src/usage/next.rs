//! The request for next time. `protocol::sizing` has the margins, and the files beside this say what they apply to.

use super::next_cpus::{needs_only_one_cpu, requested_cpus};
use super::run::{End, Run};
use super::{next_memory, next_time};
use crate::clock;
use crate::record::Record;
use crate::resources::Accounting;
use checks::workload::sbatch::Asked;
use protocol::memory::MemoryRequest;

/// What is `None` here cannot be advised.
#[derive(Default)]
pub struct Next {
    pub memory: Option<MemoryRequest>,
    /// This is the same memory for a job that keeps the CPUs which Slurm has counted for it.
    pub memory_for_pending_tasks: Option<MemoryRequest>,
    /// This is in seconds.
    pub time: Option<u64>,
    pub one_cpu: bool,
    pub memory_is_about_right: bool,
    pub time_is_about_right: bool,
    /// All its CPUs are known to come from `--cpus-per-task`.
    is_one_task: bool,
}

impl Next {
    /// `latest` stands for how the jobs are submitted. There is no advice unless a run has completed.
    pub fn of(runs: &[Run], latest: &Record, accounting: Accounting) -> Self {
        if runs.iter().all(|run| run.end != End::Completed) {
            return Self::default();
        }
        let asked = Asked::among(&latest.sbatch_options());
        let time = next_time::for_runs(runs, latest);
        let mut next = Self {
            one_cpu: needs_only_one_cpu(runs, latest, accounting),
            is_one_task: asked.cpus_per_task == Some(requested_cpus(latest)),
            time,
            time_is_about_right: time == latest.time_limit
                && runs
                    .iter()
                    .all(|run| run.end != End::TimedOut && !run.hides_its_length()),
            ..Self::default()
        };
        let Some(present) = next_memory::Present::of(runs, latest, &asked) else {
            return next;
        };
        next.memory = next_memory::for_runs(runs, &present);
        if let Some(memory) = next.memory
            && let Some(given) = latest.memory_given(memory.per)
            && given.per == memory.per
        {
            next.memory_for_pending_tasks = Some(given.scaled(present.request.bytes, memory.bytes));
        }
        next.memory_is_about_right =
            next.memory == Some(present.request) && runs.iter().all(|run| run.killed_at == 0);
        if next.one_cpu {
            // With fewer CPUs, memory that is counted for each would shrink with them, a site's default too.
            let present = present.for_one_cpu();
            next.memory = Some(next_memory::for_runs(runs, &present).unwrap_or(present.request));
        }
        next
    }

    /// Returns sbatch's options.
    pub fn options(&self) -> Vec<String> {
        let mut options = Vec::new();
        options.extend(self.memory.map(|memory| memory.to_string()));
        options.extend(
            self.time
                .map(|time| format!("--time={}", clock::length(time))),
        );
        if self.one_cpu && !self.is_one_task {
            options.push("--ntasks=1".into());
        }
        if self.one_cpu {
            options.push("--cpus-per-task=1".into());
        }
        options
    }
}
