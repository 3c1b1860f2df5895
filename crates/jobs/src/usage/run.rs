//! What one job has used, from our measurement or else from Slurm's record.

use crate::evidence::Evidence;
use crate::history::{History, MeasuredNeed, RemarkKind};
use crate::record::{Record, Step};
use crate::resources::Accounting;
use crate::state::State;
use protocol::finding::{Id, MIB};
use protocol::memory::{Bound, Per};
use protocol::report::comment;
use serde::Serialize;

/// Of a run that is shorter and seems smaller than this, Slurm has seen only the shell.
const SHORT_RUN: u64 = 60;
const ONLY_A_SHELL: u64 = 8 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    Completed,
    /// It was killed or slowed for lack of memory.
    OutOfMemory,
    TimedOut,
    Failed,
    Running,
    Pending,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    /// The plugin has measured the need of the fullest node. `to_fit` adds mapped files, and a peak that may be cache.
    Measured {
        bytes: u64,
        bound: Bound,
        to_fit: u64,
    },
    /// This is Slurm's figure, which may count file cache or miss a spike.
    Recorded(u64),
    /// The run was over before Slurm had a good look at it.
    TooShort,
    Unknown,
}

/// A run is the latest run of one job.
pub struct Run<'a> {
    pub job: &'a Record,
    pub end: End,
    pub memory: Memory,
    /// The plugin has seen the job ask for its memory in this form.
    pub per: Option<Per>,
    /// This is the highest limit on a node at which this run or an earlier one was killed, or 0.
    pub killed_at: u64,
    /// An earlier run of the same job has used this, and the latest may only have finished its work.
    pub earlier_memory: Option<u64>,
}

impl Memory {
    pub fn bytes(self) -> Option<u64> {
        match self {
            Self::Measured { bytes, .. } | Self::Recorded(bytes) => Some(bytes),
            Self::TooShort | Self::Unknown => None,
        }
    }

    /// Returns how the plugin's figure relates to the real need.
    pub fn bound(self) -> Option<Bound> {
        match self {
            Self::Measured { bound, .. } => Some(bound),
            _ => None,
        }
    }

    /// Returns what a request must have room for.
    pub fn to_fit(self) -> Option<u64> {
        match self {
            Self::Measured { to_fit, .. } => Some(to_fit),
            _ => self.bytes(),
        }
    }
}

impl<'a> Run<'a> {
    pub fn of(job: &'a Record, evidence: &Evidence, accounting: Accounting) -> Self {
        let measured = measured_need(&evidence.latest_run);
        let was_short = was_short_of_memory(job, &evidence.latest_run, measured);
        let end = end_of(job, was_short);
        let mut killed_at = earlier_kills(job, evidence);
        // A job that waits for its next run already has that run's size.
        if was_short && end != End::Pending {
            killed_at = killed_at.max(job.memory_limit().unwrap_or(0));
        }
        let memory = match measured {
            Some(need) if shows_the_whole_need(need, job) => Memory::Measured {
                bytes: need.bytes,
                bound: need.bound,
                to_fit: need.to_fit,
            },
            _ => recorded_memory(job, accounting),
        };
        Self {
            job,
            end,
            memory,
            per: measured.and_then(|need| need.per),
            killed_at,
            earlier_memory: job
                .earlier_run
                .as_ref()
                .and_then(|earlier| most_at_once(&earlier.steps)),
        }
    }

    /// It was cut short for another reason than time, or went on from an earlier run. So a whole run may take longer.
    pub fn hides_its_length(&self) -> bool {
        self.end == End::OutOfMemory || (self.job.restarts > 0 && self.killed_at == 0)
    }

    /// Returns how many CPUs it has kept busy on average.
    pub fn busy_cpus(&self) -> Option<f64> {
        Some(self.job.cpu_seconds()? / self.job.elapsed?.max(1) as f64)
    }
}

/// Only the batch step's line covers the whole job.
fn measured_need(run: &History) -> Option<MeasuredNeed> {
    for remark in run.remarks.iter().rev() {
        let is_the_jobs = remark
            .step
            .as_ref()
            .is_some_and(|step| step.ends_with(".batch"));
        if let RemarkKind::Measured(need) = remark.kind
            && is_the_jobs
        {
            return Some(need);
        }
    }
    None
}

fn shows_the_whole_need(need: MeasuredNeed, job: &Record) -> bool {
    // Where nodes have different limits, the fullest one need not be the one that is closest to its limit.
    let has_uneven_limits = job.allocated.nodes > 1
        && need.per != Some(Per::Node)
        && Some(need.limit) != job.memory_limit();
    need.is_complete && need.bound != Bound::TooLittle && !has_uneven_limits
}

fn lacks_memory(id: Option<Id>) -> bool {
    matches!(id, Some(Id::OomKill | Id::MemoryThrashing))
}

fn has_a_killed_step(job: &Record) -> bool {
    let mut outcomes = job
        .steps
        .iter()
        .map(|step| &step.outcome)
        .chain([&job.outcome]);
    outcomes.any(|outcome| outcome.state == State::OutOfMemory)
}

/// A job may go on after a kill, or hang until its time limit.
fn was_short_of_memory(job: &Record, run: &History, measured: Option<MeasuredNeed>) -> bool {
    let mut reports = run
        .findings
        .iter()
        .filter(|finding| lacks_memory(finding.id));
    if job.outcome.state == State::Timeout
        && let Some(first) = reports.clone().next()
    {
        // What is killed while the job cleans up has not caused its end.
        return !first.follows_the_cancel;
    }
    reports.any(|finding| !finding.follows_the_cancel)
        || measured.is_some_and(|need| need.bound == Bound::TooLittle)
        || has_a_killed_step(job)
}

fn end_of(job: &Record, was_short_of_memory: bool) -> End {
    match job.outcome.state {
        State::Pending | State::Requeued => End::Pending,
        State::Running | State::Suspended | State::Configuring => End::Running,
        _ if was_short_of_memory => End::OutOfMemory,
        State::Timeout => End::TimedOut,
        State::Completed | State::Completing if job.first_bad_step().is_none() => End::Completed,
        _ => End::Failed,
    }
}

/// A requeued job's earlier runs are known from the output, from the job's comment, and from sacct.
fn earlier_kills(job: &Record, evidence: &Evidence) -> u64 {
    let mut limits = Vec::new();
    for finding in evidence.earlier_run.iter().flat_map(|run| &run.findings) {
        if lacks_memory(finding.id) {
            limits.extend(finding.limit);
        }
    }
    for note in comment::requeues(&job.comment, job.restarts).values() {
        limits.extend(
            note.get("limit")
                .and_then(|limit| limit.parse::<u64>().ok()),
        );
    }
    if let Some(earlier) = &job.earlier_run
        && has_a_killed_step(earlier)
    {
        limits.extend(earlier.memory_limit());
    }
    limits.into_iter().max().unwrap_or(0)
}

fn recorded_memory(job: &Record, accounting: Accounting) -> Memory {
    let Some(bytes) = most_at_once(&job.steps) else {
        return Memory::Unknown;
    };
    // The first sample is taken at the start, before the program has its memory.
    let had_only_one_sample =
        accounting.sample_interval.is_some() && job.elapsed <= accounting.sample_interval;
    if had_only_one_sample || (bytes < ONLY_A_SHELL && job.elapsed < Some(SHORT_RUN)) {
        return Memory::TooShort;
    }
    // Steps that ran together may have had their peaks at different times, or on different nodes.
    Memory::Recorded(bytes.min(job.memory_limit().unwrap_or(u64::MAX)))
}

/// Slurm records each step by itself, so those that ran at the same time are added up.
fn most_at_once(steps: &[Step]) -> Option<u64> {
    let mut changes: Vec<(u64, i128)> = Vec::new();
    for step in steps {
        let Some(used) = &step.used else {
            if step.name == "extern" {
                continue;
            }
            return None;
        };
        let bytes = i128::from(used.memory_per_node());
        let start = step.start.unwrap_or(0);
        // Times are whole seconds. A step that ends in the second in which the next starts has not run beside it.
        let end = match step.end {
            Some(end) if step.name != "batch" => end.max(start.saturating_add(1)),
            _ => u64::MAX,
        };
        changes.extend([(start, bytes), (end, -bytes)]);
    }
    changes.sort_unstable();
    let mut in_use = 0;
    let mut most = None;
    for (_, change) in changes {
        in_use += change;
        most = most.max(Some(in_use));
    }
    u64::try_from(most?).ok()
}
