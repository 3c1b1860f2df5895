//! The list of a user's recent jobs that have ended badly.

use super::explanation::Explanation;
use crate::cause::Cause;
use crate::record::Record;
use protocol::finding::text::{count, printable};
use std::cmp::Reverse;

const MOST_LINES: usize = 20;

/// This job gets a line in the list. An array gets one line, for its latest task.
pub struct Listed<'a> {
    pub job: &'a Record,
    /// This many other tasks of its array have ended badly.
    more_tasks: usize,
}

/// Chooses the latest of this user's jobs that have ended badly. The oldest of those comes first.
pub fn bad_jobs(jobs: &[Record], uid: u32) -> Vec<Listed<'_>> {
    let mut latest_first: Vec<&Record> = jobs
        .iter()
        .filter(|job| job.uid == Some(uid) && is_bad(job))
        .collect();
    latest_first.sort_by_key(|job| Reverse((job.end, job.number.parse::<u32>().ok())));
    let mut list: Vec<Listed> = Vec::new();
    for job in latest_first {
        if let Some(listed) = list
            .iter_mut()
            .find(|listed| share_an_array(listed.job, job))
        {
            listed.more_tasks += 1;
        } else if list.len() < MOST_LINES {
            list.push(Listed { job, more_tasks: 0 });
        }
    }
    list.reverse();
    list
}

fn is_bad(job: &Record) -> bool {
    job.outcome.state.is_bad() || job.first_bad_step().is_some()
}

fn share_an_array(one: &Record, other: &Record) -> bool {
    match (one.array(), other.array()) {
        (Some(one), Some(other)) => one.number == other.number,
        _ => false,
    }
}

/// `explanations` has one for each job in `list`, in the same order.
pub fn text(list: &[Listed], explanations: &[Explanation]) -> String {
    if list.is_empty() {
        return "None of your jobs that Slurm still knows of has ended badly in the last week.\n"
            .into();
    }
    let mut text = String::new();
    for (listed, explanation) in list.iter().zip(explanations) {
        text += &printable(&line(listed, explanation));
        text += "\n";
    }
    text + "For the details and the fix, run `slurm-preflight why JOB`.\n"
}

fn line(listed: &Listed, explanation: &Explanation) -> String {
    let cause = explanation
        .cause
        .as_ref()
        .map(Cause::summary)
        .unwrap_or_default();
    let mut line = format!(
        "{:<10} {:<14.14} {:<13} {cause}",
        explanation.job, listed.job.name, explanation.state
    );
    if listed.more_tasks > 0 {
        line += &format!(
            " (and {} of its array)",
            count(listed.more_tasks, "more task")
        );
    }
    line
}
