//! Asks both squeue and sacct, and joins their answers.

use super::{sacct, squeue};
use crate::record::Record;
use crate::state::State;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

/// Slurm's `NO_VAL` stands where a job has no task number.
const NO_TASK: u32 = u32::MAX - 1;

/// This says which jobs Slurm is asked about.
pub enum Wanted<'a> {
    Job(&'a str),
    /// A user's jobs of the last week are wanted.
    RecentOf {
        uid: u32,
    },
}

/// Returns the records, or why there are none.
pub fn records(wanted: &Wanted, cluster: Option<&str>) -> Result<Vec<Record>, String> {
    // A job's name or comment may hold anything, but not a text that nobody can foresee.
    let mark = format!("@{:x}@", RandomState::new().hash_one(0));
    let wants_recent = matches!(wanted, Wanted::RecentOf { .. });
    let mut selection = selection(wanted, cluster);
    let current = squeue::records(&selection, &mark);
    if wants_recent {
        selection.push("--starttime=now-7days".into());
    }
    let past = sacct::records(&selection, &mark);

    let excuses = format!("squeue: {}; sacct: {}", excuse(&current), excuse(&past));
    // A user may well have no recent jobs.
    let may_be_empty = wants_recent && (current.is_ok() || past.is_ok());
    let jobs = join(current.unwrap_or_default(), past.unwrap_or_default());
    if jobs.is_empty() && !may_be_empty {
        return Err(excuses);
    }
    Ok(jobs)
}

/// Returns the options that choose the same jobs in both commands.
fn selection(wanted: &Wanted, cluster: Option<&str>) -> Vec<String> {
    let mut options = Vec::new();
    if let Some(name) = cluster.map(String::from).or_else(cluster_in_environment) {
        options.push(format!("--clusters={name}"));
    }
    options.push(match wanted {
        Wanted::Job(job) => format!("--jobs={job}"),
        Wanted::RecentOf { uid } => format!("--user={uid}"),
    });
    options
}

/// squeue obeys this variable and sacct does not, which would join two different jobs.
fn cluster_in_environment() -> Option<String> {
    let name = std::env::var("SLURM_CLUSTERS").ok()?;
    if name.is_empty() {
        return None;
    }
    Some(name)
}

fn excuse(answer: &Result<Vec<Record>, String>) -> &str {
    match answer {
        Ok(_) => "it has no such job",
        Err(why) => why,
    }
}

/// squeue is more up to date, and sacct knows more.
fn join(from_squeue: Vec<Record>, from_sacct: Vec<Record>) -> Vec<Record> {
    let mut jobs = from_squeue;
    let mut place_of_number = HashMap::new();
    for (place, job) in jobs.iter().enumerate() {
        place_of_number.insert(job.number.clone(), place);
    }
    for accounted in from_sacct {
        match place_of_number.get(&accounted.number) {
            Some(&place) => add_accounting(&mut jobs[place], accounted),
            None => jobs.push(accounted),
        }
    }
    jobs
}

/// Adds to squeue's record of a job what sacct knows of it.
fn add_accounting(job: &mut Record, accounted: Record) {
    job.submit_line = accounted.submit_line.clone();
    // Only sacct tells the components of a heterogeneous job and the unstarted tasks of an array by name.
    if !names_its_tasks(job) {
        job.id = accounted.id.clone();
    }
    if accounted.restarts < job.restarts {
        job.earlier_run = Some(Box::new(accounted));
        return;
    }
    if job.outcome.state == State::Completing && accounted.outcome.state.is_bad() {
        job.outcome.state = accounted.outcome.state;
    }
    job.steps = accounted.steps;
    job.earlier_run = accounted.earlier_run;
    job.outcome.cancelled_by = accounted.outcome.cancelled_by;
}

fn names_its_tasks(job: &Record) -> bool {
    let Some(array) = job.array() else {
        return false;
    };
    let is_a_placeholder = array.tasks.parse::<u32>().is_ok_and(|task| task >= NO_TASK);
    !is_a_placeholder
}
