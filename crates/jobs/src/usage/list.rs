//! A user's recent jobs, with one line for each name.

use super::summary::Summary;
use super::table::{memory, or_unknown};
use crate::clock;
use crate::record::Record;
use protocol::finding::text::{count, printable};
use std::cmp::Reverse;
use std::collections::HashMap;

pub const MOST_NAMES: usize = 20;

/// Returns the batch jobs of each name that has run. The name with the latest job comes first.
pub fn by_name(jobs: Vec<Record>) -> Vec<Vec<Record>> {
    let mut by_name: HashMap<(String, Option<String>), Vec<Record>> = HashMap::new();
    for job in jobs
        .into_iter()
        .filter(|job| job.has_started() && job.is_batch)
    {
        let key = (job.name.clone(), job.component().map(String::from));
        by_name.entry(key).or_default().push(job);
    }
    let mut sets: Vec<Vec<Record>> = by_name.into_values().collect();
    sets.sort_by_cached_key(|set| {
        let starts = set.iter().map(|job| (job.start, job.number.clone()));
        Reverse(starts.max())
    });
    sets
}

/// sbatch gives these names to any job that has no script file, so such jobs may have nothing in common.
pub fn is_a_default_name(name: &str) -> bool {
    ["wrap", "sbatch"].contains(&name)
}

pub fn text(summaries: &[Summary], left_out: usize) -> String {
    let mut text = line(["name", "runs", "memory", "time", "CPUs", "next time"].map(String::from));
    for summary in summaries {
        let pair = |used: String, requested: String| format!("{used} / {requested}");
        let Summary {
            memory: bytes,
            time,
            cpus,
            ..
        } = summary;
        let next = match &summary.next {
            Some(next) if bytes.is_about_right && time.is_about_right && next.cpus.is_none() => {
                "about right"
            }
            Some(next) => &next.options,
            None if is_a_default_name(&summary.name) => "name these jobs with -J",
            None => "no run has completed",
        };
        text += &line([
            summary.name.clone(),
            summary.runs.values().sum::<usize>().to_string(),
            pair(
                or_unknown(bytes.largest, memory),
                or_unknown(bytes.requested, memory),
            ),
            pair(
                or_unknown(time.largest, clock::length),
                or_unknown(time.requested, clock::length),
            ),
            pair(
                or_unknown(cpus.largest, |cpus| format!("{cpus:.1}")),
                or_unknown(cpus.requested, |cpus| format!("{cpus:.0}")),
            ),
            next.into(),
        ]);
    }
    if left_out > 0 {
        text += &format!("Not shown: {} that ran earlier.\n", count(left_out, "name"));
    }
    text + "Each pair is the largest use, and the latest request. The memory may count file cache or miss a spike.\n\
            For the details, run `slurm-preflight usage JOB`.\n"
}

fn line([name, runs, memory, time, cpus, next]: [String; 6]) -> String {
    printable(&format!(
        "{name:<16.16} {runs:>5} {memory:>19} {time:>21} {cpus:>10}  {next}"
    )) + "\n"
}
