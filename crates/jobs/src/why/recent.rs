//! The list of a user's recent jobs that have ended badly, or that can never start.

use super::explanation::{Explanation, printable_text};
use super::pending::{self, WaitingHelps};
use crate::clock;
use crate::record::Record;
use crate::state::State;
use jiff::tz::TimeZone;
use protocol::finding::text::{count, excerpt};
use std::cmp::Reverse;
use std::collections::HashMap;

const MOST_LINES: usize = 20;

/// This job gets a line in the list. An array gets one line, for its latest task.
pub struct Listed<'a> {
    pub job: &'a Record,
    /// This many other tasks of its array have ended badly.
    more_tasks: usize,
}

pub struct List<'a> {
    /// The oldest comes first.
    pub shown: Vec<Listed<'a>>,
    /// So many older jobs and arrays have no line.
    pub left_out: usize,
}

pub fn bad_jobs(jobs: &[Record], uid: u32) -> List<'_> {
    let mut latest_first: Vec<&Record> = jobs
        .iter()
        .filter(|job| job.uid == Some(uid) && is_bad(job))
        .collect();
    latest_first
        .sort_by_key(|job| Reverse((job.end.unwrap_or(u64::MAX), job.number.parse::<u32>().ok())));
    let mut shown: Vec<Listed> = Vec::new();
    let mut place_of_family = HashMap::new();
    for job in latest_first {
        let place = *place_of_family.entry(job.family()).or_insert(shown.len());
        match shown.get_mut(place) {
            Some(listed) => listed.more_tasks += job.tasks(None).len(),
            None => shown.push(Listed { job, more_tasks: 0 }),
        }
    }
    let left_out = shown.len().saturating_sub(MOST_LINES);
    shown.truncate(MOST_LINES);
    shown.reverse();
    List { shown, left_out }
}

fn is_bad(job: &Record) -> bool {
    if job.outcome.state == State::Pending {
        // The user knows of a job that they have held themselves.
        return pending::of(job).waiting_helps == WaitingHelps::No && job.reason != "JobHeldUser";
    }
    job.has_gone_badly()
}

/// This is how far back a list reaches.
pub struct Reach<'a> {
    /// This is in seconds since 1970.
    pub since: u64,
    /// sacct has not answered, for this reason.
    pub without_accounting: Option<&'a str>,
    pub zone: &'a TimeZone,
}

impl Reach<'_> {
    pub fn gap(&self) -> Option<String> {
        Some(format!(
            "Jobs that ended more than a few minutes ago are left out, because sacct did not answer: {}",
            self.without_accounting?
        ))
    }
}

/// `explanations` has one for each job that is shown, in the same order.
pub fn text(list: &List, explanations: &[Explanation], reach: &Reach) -> String {
    let mut lines = Vec::new();
    if list.left_out > 0 {
        let jobs = count(list.left_out, "older job");
        lines.push(format!(
            "Not shown: {jobs} that also ended badly. `sacct -X` lists all your jobs."
        ));
    }
    for (listed, explanation) in list.shown.iter().zip(explanations) {
        lines.push(line(listed, explanation, reach.zone));
    }
    if list.shown.is_empty() {
        let since = clock::date(reach.since, reach.zone);
        lines.push(format!(
            "Slurm knows of no job of yours that has ended badly since {since}."
        ));
    } else {
        lines.push("For the details and the fix, run `slurm-preflight why JOB`.".into());
    }
    lines.extend(reach.gap());
    printable_text(&lines)
}

fn line(listed: &Listed, explanation: &Explanation, zone: &TimeZone) -> String {
    let end = explanation.figures.end.map(|end| clock::date(end, zone));
    let mut line = format!(
        "{:<10} {:<14.14} {:<16} {:<13} {}",
        explanation.job,
        listed.job.name,
        end.unwrap_or_default(),
        explanation.state,
        excerpt(&explanation.summary())
    );
    if listed.more_tasks > 0 {
        line += &format!(
            " (and {} of its array)",
            count(listed.more_tasks, "more task")
        );
    }
    line
}
