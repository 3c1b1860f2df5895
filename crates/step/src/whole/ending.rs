//! The report of a bad ending: the first cause, and then in one line what followed from it.

use crate::history::{Moment, SAME_MOMENT};
use crate::prelude::*;
use alloc::collections::BTreeSet;
use protocol::finding::Finding;
use protocol::finding::text::{count, printable, span};
use protocol::report::{self, hostlist};
use protocol::wire::{Failed, JobFate, Kills, Over};

/// Tasks that fail closer together than this have all failed, and none was first.
pub const OUTLIVED: Duration = Duration::from_secs(3);
/// After so long without another kill, the step has survived. Tasks that fight for memory die slowly.
const RUNS_ON: Duration = Duration::from_secs(3);
const RUNS_ON_AFTER_SEVERAL: Duration = Duration::from_secs(20);
/// A batch script may run one program after another, so a much later kill gets a report of its own.
const NEW_STORM: Duration = Duration::from_secs(600);

fn compress(nodes: &BTreeSet<String>) -> String {
    printable(&hostlist::compress(nodes.iter().map(String::as_str)))
}

/// The step's OOM kills.
#[derive(Default)]
pub struct Storm {
    /// With the node that it is about. Taken when it is printed.
    report: Option<(Finding, String)>,
    started: Option<Moment>,
    nodes: BTreeSet<String>,
    kills: u64,
    reported: u64,
    /// With the time of the latest kill.
    outlook: Option<(String, Moment)>,
}

impl Storm {
    pub fn add(
        &mut self,
        node: &str,
        Kills {
            report,
            count,
            outlook,
            ..
        }: Kills,
        now: Moment,
    ) {
        self.kills = self.kills.saturating_add(count);
        self.nodes.insert(node.into());
        if let Some(report) =
            report.filter(|_| self.started.is_none_or(|started| now > started + NEW_STORM))
        {
            (self.report, self.started) = (Some((report, node.into())), Some(now));
            self.reported += 1;
            self.outlook = outlook.map(|outlook| (outlook, now));
        }
        if let Some((_, last_kill)) = &mut self.outlook {
            *last_kill = now;
        }
    }

    pub fn take_report(&mut self) -> String {
        let Some((mut report, node)) = self.report.take() else {
            return String::new();
        };
        if let (2.., Some(first_line)) = (self.nodes.len(), report.details.first_mut()) {
            *first_line += &format!("; this was the first, on {node}");
        }
        report::for_user(&report, &compress(&self.nodes))
    }

    /// When to say that the step has survived.
    pub fn outlook_due(&self) -> Option<Moment> {
        let quiet = if self.kills > 1 {
            RUNS_ON_AFTER_SEVERAL
        } else {
            RUNS_ON
        };
        self.outlook
            .as_ref()
            .map(|(_, last_kill)| *last_kill + quiet)
    }

    pub fn take_outlook(&mut self) -> String {
        self.outlook.take().map_or(String::new(), |(words, _)| {
            format!("preflight: {}\n", printable(&words))
        })
    }

    pub fn total(&self, subject: &str) -> Option<String> {
        let (kills, nodes) = (count(self.kills, "OOM kill"), compress(&self.nodes));
        (self.kills > self.reported && self.reported > 0)
            .then(|| format!("preflight: {kills} in {subject} in total, on {nodes}\n"))
    }
}

pub struct FirstFailure {
    pub failed: Failed,
    pub node: String,
    pub at: Moment,
    pub is_told: bool,
}

impl FirstFailure {
    /// Tasks also die in many ways when their job is cancelled, and that is no news.
    pub fn follows(&self, fate: JobFate, now: Moment) -> bool {
        matches!(fate, JobFate::TimedOut(ago) | JobFate::Cancelled(ago) if now.saturating_sub(ago) <= self.at + SAME_MOMENT)
    }
}

/// How the nodes' tasks have ended.
#[derive(Default)]
pub struct Ends {
    failed_tasks: u64,
    failed_nodes: BTreeSet<String>,
    /// Of the node that ended last, and the longest that a node's tasks ran.
    last: Option<Moment>,
    longest_life: Duration,
    /// The least of the nodes that ended after a long stillness, and when the last of the others ended.
    stillness: Option<Duration>,
    moved_until: Option<Moment>,
}

impl Ends {
    pub fn add(&mut self, node: &str, over: Over, now: Moment) {
        if over.failed_tasks > 0 {
            self.failed_tasks += u64::from(over.failed_tasks);
            self.failed_nodes.insert(node.into());
        }
        (self.last, self.longest_life) = (Some(now), self.longest_life.max(over.life));
        if over.stillness.is_zero() {
            self.moved_until = Some(now);
        } else {
            self.stillness = Some(
                self.stillness
                    .map_or(over.stillness, |least| least.min(over.stillness)),
            );
        }
    }

    /// Of the whole step. A node whose tasks ended long ago has not moved since.
    pub fn stillness(&self) -> Option<Duration> {
        let (reported, last) = self.stillness.zip(self.last)?;
        let still = self
            .moved_until
            .map_or(reported, |until| reported.min(last - until));
        (still >= reported / 2).then_some(still)
    }

    /// Nodes start at different times, so `srun false` has a last node too. But none lives longer.
    fn outlive(&self, first: &FirstFailure) -> Option<Duration> {
        let later = self.last?.saturating_sub(first.at);
        Some(later.min(self.longest_life.saturating_sub(first.failed.life)))
            .filter(|time| *time >= OUTLIVED)
    }

    /// Others have failed, or were ended while they hung. If not, the tasks did not depend on each other.
    pub fn have_suffered_from(&self, first: &FirstFailure) -> bool {
        self.failed_tasks > 1 && self.outlive(first).is_some()
    }

    pub fn after(&self, first: &FirstFailure, subject: &str) -> String {
        let ran_on = self
            .outlive(first)
            .map(|time| format!("{subject} kept running for {}", span(time)));
        match (self.failed_tasks, ran_on) {
            (..=1, None) => String::new(),
            (..=1, Some(ran_on)) => {
                format!("preflight: after that, {ran_on}, and no other task failed\n")
            }
            (failed, ran_on) => format!(
                "preflight: after rank {} failed, {} failed; in total {failed} failed on {}{}\n",
                first.failed.finding.number("rank").unwrap_or(0),
                count(failed - 1, "more task"),
                compress(&self.failed_nodes),
                ran_on.map_or(String::new(), |ran_on| format!(
                    ", and {ran_on}; srun --kill-on-bad-exit would have ended it"
                ))
            ),
        }
    }
}
