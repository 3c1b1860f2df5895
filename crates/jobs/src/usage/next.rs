//! The request for next time. `protocol::sizing` has the margins, and this says what they are applied to.

use super::run::{End, Memory, Run};
use crate::clock;
use crate::record::Record;
use checks::workload::sbatch::Asked;
use protocol::memory::{MemoryRequest, Per};
use protocol::sizing;

/// Slurm counts a run's time in whole seconds.
const ROUNDING: f64 = 1.0;
/// A shorter run shows nothing about its use of CPUs.
const SHORTEST_RUN: u64 = 5;
/// A serial program keeps its one CPU busy for at least this part of the time, and never much more than one.
const LEAST_BUSY: f64 = 0.85;
const MOST_BUSY: f64 = 1.02;
/// With so little CPU time, even work that was all parallel would take hardly longer on one CPU.
const HARDLY_BUSY: f64 = 0.15;

/// What is `None` here cannot be advised.
#[derive(Default)]
pub struct Next {
    pub memory: Option<MemoryRequest>,
    /// This is the same memory for a job that keeps its CPUs.
    pub memory_with_the_same_cpus: Option<MemoryRequest>,
    /// This is in seconds.
    pub time: Option<u64>,
    pub one_cpu: bool,
    pub memory_is_about_right: bool,
    pub time_is_about_right: bool,
    asks_for_several_tasks: bool,
}

impl Next {
    /// `latest` stands for how the jobs are submitted. There is no advice unless a run has completed.
    pub fn of(runs: &[Run], latest: &Record) -> Self {
        if runs.iter().all(|run| run.end != End::Completed) {
            return Self::default();
        }
        let asked = Asked::among(&latest.sbatch_options());
        let mut next = Self {
            one_cpu: needs_only_one_cpu(runs, latest, &asked),
            asks_for_several_tasks: asked.cpus_per_task != Some(requested_cpus(latest)),
            ..Self::default()
        };
        next.add_memory(runs, latest, asked);
        next.add_time(runs, latest);
        next
    }

    fn add_memory(&mut self, runs: &[Run], latest: &Record, mut asked: Asked) {
        if asked.memory.is_none()
            && let Some(per @ (Per::Cpu | Per::Node)) = runs.iter().find_map(|run| run.per)
        {
            asked.memory = Some(MemoryRequest { per, bytes: 0 });
        }
        let (Some(limit), Some(request)) = (latest.memory_limit(), latest.memory_request(&asked))
        else {
            return;
        };
        let wanted = wanted_memory(runs);
        self.memory_with_the_same_cpus = wanted.map(|wanted| wanted.in_the_form_of(request, limit));
        self.memory_is_about_right = self.memory_with_the_same_cpus == Some(request)
            && runs.iter().all(|run| run.killed_at == 0);
        self.memory = self.memory_with_the_same_cpus;
        if self.one_cpu {
            // With fewer CPUs, memory that is counted for each would shrink with them, a site's default too.
            let for_one_cpu = MemoryRequest {
                bytes: limit,
                ..request
            };
            let resized = wanted.map(|wanted| wanted.in_the_form_of(for_one_cpu, limit));
            self.memory = Some(resized.unwrap_or(for_one_cpu));
        }
    }

    fn add_time(&mut self, runs: &[Run], latest: &Record) {
        let longest_of = |end: End| {
            runs.iter()
                .filter(move |run| run.end == end)
                .filter_map(|run| run.job.elapsed)
                .max()
        };
        let Some(completed) = longest_of(End::Completed) else {
            return;
        };
        // The tasks that complete first are the short ones, so those that still run count too.
        let longest = completed.max(longest_of(End::Running).unwrap_or(0));
        let timed_out = runs.iter().filter(|run| run.end == End::TimedOut);
        let too_little = timed_out
            .filter_map(|run| run.job.time_limit)
            .max()
            .unwrap_or(0);
        let mut time = sizing::time_for(longest);
        if too_little >= completed && too_little > 0 {
            time = time.max(sizing::time_after_a_timeout(too_little));
        } else if let Some(limit) = latest.time_limit
            && limit > too_little
            && limit >= longest
            && !sizing::is_worth_lowering(limit, time)
        {
            time = limit;
            self.time_is_about_right = true;
        }
        self.time = Some(time);
    }

    /// Returns sbatch's options.
    pub fn options(&self) -> Vec<String> {
        let mut options = Vec::new();
        options.extend(self.memory.map(|memory| memory.to_string()));
        options.extend(
            self.time
                .map(|time| format!("--time={}", clock::length(time))),
        );
        if self.one_cpu && self.asks_for_several_tasks {
            options.push("--ntasks=1".into());
        }
        if self.one_cpu {
            options.push("--cpus-per-task=1".into());
        }
        options
    }
}

/// This is what is known of the memory that a set of runs needs on each node.
#[derive(Clone, Copy)]
enum Wanted {
    /// The largest run has needed `bytes`, and has had no more than `limit`.
    RoomFor { bytes: u64, limit: u64 },
    /// A run was killed above the largest need that was seen, so only this limit is safe.
    Limit(u64),
}

fn wanted_memory(runs: &[Run]) -> Option<Wanted> {
    let completed = || runs.iter().filter(|run| run.end == End::Completed);
    let killed_at = runs.iter().map(|run| run.killed_at).max().unwrap_or(0);
    let highest_limit = completed().filter_map(|run| run.job.memory_limit()).max()?;
    let counting = runs
        .iter()
        .filter(|run| matches!(run.end, End::Completed | End::Running));
    let largest = counting
        .filter_map(|run| run.memory.with_mapped_files())
        .max();
    let is_all_known = completed().all(|run| run.memory != Memory::Unknown)
        && completed().any(|run| run.memory.bytes().is_some());
    if let Some(bytes) = largest
        && is_all_known
        && bytes > killed_at
    {
        return Some(Wanted::RoomFor {
            bytes,
            limit: highest_limit,
        });
    }
    if killed_at == 0 {
        return None;
    }
    // A program that adapts to its limit, as Java does, needs the size that has worked.
    if highest_limit > killed_at {
        return Some(Wanted::Limit(highest_limit));
    }
    Some(Wanted::Limit(sizing::memory_after_a_kill(killed_at)))
}

impl Wanted {
    /// `request` gives `limit` on each node.
    fn in_the_form_of(self, request: MemoryRequest, limit: u64) -> MemoryRequest {
        let (bytes, has_worked) = match self {
            Self::Limit(wanted) => return request.scaled(limit, wanted),
            Self::RoomFor { bytes, limit } => (bytes, limit),
        };
        let enough = sizing::memory_for(bytes, request, limit);
        let has_worked = request.scaled(limit, has_worked);
        if enough.bytes <= request.bytes && !sizing::is_worth_lowering(request.bytes, enough.bytes)
        {
            return request;
        }
        // Nothing shows that more is needed than all have completed with.
        if enough.bytes > has_worked.bytes {
            return has_worked;
        }
        enough
    }
}

pub fn requested_cpus(job: &Record) -> u32 {
    match job.requested.cpus {
        0 => job.allocated.cpus,
        cpus => cpus,
    }
}

fn needs_only_one_cpu(runs: &[Run], latest: &Record, asked: &Asked) -> bool {
    // Many sites do not record GPUs, so any sign of one counts.
    let may_have_a_gpu = asked.gpus.is_some()
        || latest.partition.to_lowercase().contains("gpu")
        || runs.iter().any(|run| run.job.allocated.gpus > 0);
    if requested_cpus(latest) <= 1 || may_have_a_gpu {
        return false;
    }
    let longest = runs
        .iter()
        .filter(|run| run.end == End::Completed)
        .filter_map(|run| run.job.elapsed)
        .max();
    let mut telling = runs
        .iter()
        .filter(|run| matches!(run.end, End::Completed | End::TimedOut));
    longest >= Some(SHORTEST_RUN) && telling.all(|run| is_plainly_serial(run.job))
}

/// An average of one CPU can hide a parallel phase beside an idle one, so an average in between proves nothing.
fn is_plainly_serial(job: &Record) -> bool {
    let (Some(cpu), Some(elapsed)) = (job.cpu_seconds(), job.elapsed) else {
        return false;
    };
    let elapsed = elapsed as f64;
    let keeps_one_busy =
        (LEAST_BUSY * elapsed - 2.0 * ROUNDING..=MOST_BUSY * elapsed + ROUNDING).contains(&cpu);
    !job.has_several_tasks() && (keeps_one_busy || cpu <= HARDLY_BUSY * elapsed + ROUNDING)
}
