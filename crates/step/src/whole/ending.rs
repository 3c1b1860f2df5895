//! The report of a bad ending: the first cause, and then in one line what followed from it.

use crate::history::{Moment, SAME_MOMENT};
use crate::prelude::*;
use alloc::collections::BTreeSet;
use protocol::finding::text::{count, printable, span};
use protocol::report::{StepName, hostlist};
use protocol::wire::{Failed, JobFate, Over};

/// Tasks that fail closer together than this have all failed, and none was first.
pub const OUTLIVED: Duration = Duration::from_secs(3);

/// Returns the nodes in Slurm's short form, safe to print.
pub fn host_list(nodes: &BTreeSet<String>) -> String {
    printable(&hostlist::compress(nodes.iter().map(String::as_str)))
}

/// The first task of the whole step to fail.
pub struct FirstFailure {
    pub failed: Failed,
    pub node: String,
    pub at: Moment,
    pub is_told: bool,
}

impl FirstFailure {
    /// Says whether the job had timed out or was cancelled by the time of this failure.
    ///
    /// Tasks also die in many ways when their job is cancelled, and that is no news. So a crash up to a
    /// second before a cancel is logged, but not told.
    pub fn follows(&self, fate: JobFate, now: Moment) -> bool {
        let (JobFate::TimedOut(ago) | JobFate::Cancelled(ago)) = fate else {
            return false;
        };
        let job_ended = now.saturating_sub(ago);
        job_ended <= self.at + SAME_MOMENT
    }
}

/// How the nodes' tasks have ended.
#[derive(Default)]
pub struct Ends {
    failed_tasks: u64,
    failed_nodes: BTreeSet<String>,
    /// When the last node ended.
    last: Option<Moment>,
    /// The longest that a node's tasks ran.
    longest_life: Duration,
    /// The shortest stillness among the nodes that ended after a long one.
    stillness: Option<Duration>,
    /// When the last of the other nodes ended.
    moved_until: Option<Moment>,
}

impl Ends {
    pub fn add(&mut self, node: &str, over: Over, now: Moment) {
        if over.failed_tasks > 0 {
            self.failed_tasks += u64::from(over.failed_tasks);
            self.failed_nodes.insert(node.into());
        }
        self.last = Some(now);
        self.longest_life = self.longest_life.max(over.life);
        if over.stillness.is_zero() {
            self.moved_until = Some(now);
        } else {
            let shortest = self.stillness.unwrap_or(over.stillness);
            self.stillness = Some(shortest.min(over.stillness));
        }
    }

    /// Returns for how long the whole step had been still at its end, if that was long.
    pub fn stillness(&self) -> Option<Duration> {
        let reported = self.stillness?;
        let last = self.last?;
        let still = match self.moved_until {
            // A node whose tasks ended long ago has not moved since.
            Some(moved_until) => reported.min(last - moved_until),
            None => reported,
        };
        if still < reported / 2 {
            return None;
        }
        Some(still)
    }

    /// Returns for how long the step ran on after its first failure, unless that was only a moment.
    fn time_after(&self, first: &FirstFailure) -> Option<Duration> {
        let ended_later = self.last?.saturating_sub(first.at);
        // Nodes start at different times, so `srun false` has a last node too. But none lives longer.
        let lived_longer = self.longest_life.saturating_sub(first.failed.life);
        let time = ended_later.min(lived_longer);
        if time < OUTLIVED {
            return None;
        }
        Some(time)
    }

    /// Says whether other tasks have failed later, or were ended while they hung.
    ///
    /// If not, the tasks did not depend on each other.
    pub fn have_suffered_from(&self, first: &FirstFailure) -> bool {
        self.failed_tasks > 1 && self.time_after(first).is_some()
    }

    /// Returns the line that says what followed the first failure. It is empty if nothing did.
    pub fn after(&self, first: &FirstFailure, step: &StepName) -> String {
        let ran_on = self
            .time_after(first)
            .map(|time| format!("step {step} kept running for {}", span(time)));
        let failed = self.failed_tasks;
        if failed <= 1 {
            let Some(ran_on) = ran_on else {
                return String::new();
            };
            return format!("preflight: after that, {ran_on}, and no other task failed\n");
        }

        let rank = first.failed.finding.number("rank").unwrap_or(0);
        let others = count(failed - 1, "more task");
        let nodes = host_list(&self.failed_nodes);
        let advice = match ran_on {
            Some(ran_on) => format!(", and {ran_on}; srun --kill-on-bad-exit would have ended it"),
            None => String::new(),
        };
        format!(
            "preflight: after rank {rank} failed, {others} failed; in total {failed} failed on {nodes}{advice}\n"
        )
    }
}
