//! All that `usage` says about one set of jobs, as data.

use super::next::Next;
use super::next_cpus::requested_cpus;
use super::next_time::outgrows_the_partition;
use super::pending;
use super::run::{End, Memory, Run};
use crate::job_id::Tasks;
use crate::record::Record;
use crate::resources::Accounting;
use protocol::finding::Bytes;
use protocol::finding::text::{count, excerpt};
use protocol::memory::Bound;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// Sizes are in bytes for each node, and times in seconds.
#[derive(Serialize)]
pub struct Summary {
    /// These are the jobs, and the arrays by their numbers.
    pub jobs: Vec<String>,
    pub name: String,
    #[serde(skip)]
    pub is_an_array: bool,
    /// So many jobs or tasks have come to each end.
    pub runs: BTreeMap<End, usize>,
    /// The figures below are those of so many runs: the completed ones, or all if there is none.
    pub runs_shown: usize,
    pub memory: Use<u64>,
    pub time: Use<u64>,
    pub cpus: Use<f64>,
    pub next: Option<NextRequest>,
    /// This command gives the pending tasks of an array that request.
    pub update_pending: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Use<T> {
    pub requested: Option<T>,
    pub median: Option<T>,
    pub largest: Option<T>,
    pub is_about_right: bool,
}

#[derive(Serialize)]
pub struct NextRequest {
    /// These are the words of an `#SBATCH` line.
    pub options: String,
    pub memory_option: Option<&'static str>,
    pub memory: Option<u64>,
    pub time: Option<u64>,
    pub cpus: Option<u32>,
}

impl<T: Copy + PartialOrd> Use<T> {
    fn of(requested: Option<T>, used: impl Iterator<Item = T>, is_about_right: bool) -> Self {
        let mut used: Vec<T> = used.collect();
        used.sort_by(|one, other| one.partial_cmp(other).expect("no figure is NaN"));
        Self {
            requested,
            median: used.get(used.len() / 2).copied(),
            largest: used.last().copied(),
            is_about_right,
        }
    }
}

/// Returns the job that shows best how these are submitted today.
pub fn latest<'a>(jobs: impl IntoIterator<Item = &'a Record>) -> Option<&'a Record> {
    jobs.into_iter()
        .max_by_key(|job| (job.has_started(), job.start))
}

impl Summary {
    /// `wanted` has the only tasks that are asked about. Returns `None` if there are no runs.
    pub fn of(runs: &[Run], wanted: Option<&Tasks>, accounting: Accounting) -> Option<Self> {
        let latest = latest(runs.iter().map(|run| run.job))?;
        let next = Next::of(runs, latest, accounting);
        let mut counts = BTreeMap::new();
        for run in runs {
            *counts.entry(run.end).or_default() += run.job.tasks(wanted).len().max(1);
        }
        let has_completed = counts.contains_key(&End::Completed);
        let is_shown =
            |run: &&Run| run.end == End::Completed || (!has_completed && run.job.has_started());
        let shown: Vec<&Run> = runs.iter().filter(is_shown).collect();
        let families: BTreeSet<&str> = runs.iter().map(|run| run.job.family()).collect();
        let is_an_array =
            families.len() == 1 && latest.array().is_some() && counts.values().sum::<usize>() > 1;
        let cpus = Some(requested_cpus(latest)).filter(|cpus| *cpus > 0);
        let mut jobs: Vec<String> = families.into_iter().map(String::from).collect();
        if runs.len() == 1 && !is_an_array {
            jobs = vec![latest.id.clone()];
        }
        Some(Self {
            jobs,
            name: latest.name.clone(),
            is_an_array,
            runs: counts,
            runs_shown: shown.len(),
            memory: Use::of(
                latest.memory_limit(),
                shown.iter().filter_map(|run| run.memory.bytes()),
                next.memory_is_about_right,
            ),
            time: Use::of(
                latest.time_limit,
                shown.iter().filter_map(|run| run.job.elapsed),
                next.time_is_about_right,
            ),
            cpus: Use::of(
                cpus.map(f64::from),
                shown.iter().filter_map(|run| run.busy_cpus()),
                false,
            ),
            next: next_request(&next),
            update_pending: if is_an_array {
                pending::update(runs, &next, wanted)
            } else {
                None
            },
            notes: notes(runs, &shown, latest),
        })
    }
}

fn next_request(next: &Next) -> Option<NextRequest> {
    let options = next.options();
    if options.is_empty() {
        return None;
    }
    Some(NextRequest {
        options: options.join(" "),
        memory_option: next.memory.map(|memory| memory.per.option()),
        memory: next.memory.map(|memory| memory.bytes),
        time: next.time,
        cpus: if next.one_cpu { Some(1) } else { None },
    })
}

fn notes(runs: &[Run], shown: &[&Run], latest: &Record) -> Vec<String> {
    let mut notes = Vec::new();
    let with = |is_it: fn(&Memory) -> bool| shown.iter().filter(|run| is_it(&run.memory)).count();
    let which = |some: usize| {
        if some == shown.len() {
            String::new()
        } else {
            format!(" of {}", count(some, "run"))
        }
    };
    let recorded = with(|memory| matches!(memory, Memory::Recorded(_)));
    if recorded > 0 {
        notes.push(format!(
            "The memory{} is Slurm's figure, which may count file cache or miss a spike.",
            which(recorded)
        ));
    }
    let at_least = with(|memory| memory.bound() == Some(Bound::AtLeast));
    if at_least > 0 {
        notes.push(format!(
            "The memory{} may be too low, since a short spike can be missed.",
            which(at_least)
        ));
    }
    let at_most = with(|memory| memory.bound() == Some(Bound::AtMost));
    if at_most > 0 {
        notes.push(format!(
            "The memory{} may be too high, since its peak can be file cache.",
            which(at_most)
        ));
    }
    let too_short = with(|memory| *memory == Memory::TooShort);
    if too_short > 0 {
        notes.push(format!(
            "The memory{} is not known, since Slurm had too little time to see it.",
            which(too_short)
        ));
    }
    let unknown = with(|memory| *memory == Memory::Unknown);
    if unknown > 0 {
        notes.push(format!(
            "Slurm has not recorded the memory{}. If your site has the plugin, --preflight-usage measures it.",
            which(unknown)
        ));
    }
    let is_unseen = |run: &Run| run.end == End::Running && run.memory == Memory::Unknown;
    if shown.iter().any(|run| run.end == End::Completed) {
        if runs.iter().any(is_unseen) {
            notes.push(
                "The memory of some tasks that still run is not known, and they may need more."
                    .into(),
            );
        }
        if latest.is_batch && latest.script_text.is_none() {
            notes.push(
                "The script was not found. If it has another option for memory, replace that one."
                    .into(),
            );
        }
    }
    if latest.allocated.nodes > 1 {
        notes.push("Memory is for the fullest node, and CPUs are for the whole job.".into());
    }
    if outgrows_the_partition(runs, latest) {
        notes.push(format!(
            "A run took longer than the partition {} allows, so choose another one.",
            excerpt(&latest.partition)
        ));
    }
    notes.extend(pending::note_on_too_little_time(runs));
    let killed_at = runs.iter().map(|run| run.killed_at).max().unwrap_or(0);
    if killed_at > 0 {
        notes.push(format!(
            "A run had too little memory with {}.",
            Bytes(killed_at)
        ));
    }
    notes
}
