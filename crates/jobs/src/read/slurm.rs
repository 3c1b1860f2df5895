//! Asks both squeue and sacct, and joins their answers.

use super::command::ask;
use super::{sacct, squeue};
use crate::record::Record;
use crate::state::State;
use jiff::Timestamp;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

/// Slurm's `NO_VAL` stands where a job has no task number.
const NO_TASK: u32 = u32::MAX - 1;

/// This says which jobs Slurm is asked about.
pub enum Wanted<'a> {
    /// These are ids with commas between them.
    Jobs(&'a str),
    /// A user's jobs that have not ended before `since`, which is in seconds since 1970.
    RecentOf { uid: u32, since: u64 },
}

pub struct Answer {
    pub jobs: Vec<Record>,
    /// sacct has not answered, for this reason. Then only the jobs of the last minutes are known.
    pub without_accounting: Option<String>,
}

/// This is the cluster that is asked.
#[derive(Clone, Default)]
pub struct Slurm {
    cluster: Option<String>,
}

impl Slurm {
    pub fn of(cluster: Option<&str>) -> Self {
        Self {
            cluster: cluster.map(String::from).or_else(cluster_in_environment),
        }
    }

    /// Returns the records, or why there are none.
    pub fn records(&self, wanted: &Wanted) -> Result<Answer, String> {
        let mark = unforeseeable_mark();
        let mut selection = self.with_cluster(&[match wanted {
            Wanted::Jobs(jobs) => format!("--jobs={jobs}"),
            Wanted::RecentOf { uid, .. } => format!("--user={uid}"),
        }]);
        let current = squeue::records(&selection, &mark);
        if let Wanted::RecentOf { since, .. } = wanted {
            let now = Timestamp::now().as_second().unsigned_abs();
            selection.push(format!("--starttime=now-{}", now.saturating_sub(*since)));
        }
        let past = sacct::records(&selection, &mark);

        let excuses = format!("squeue: {}; sacct: {}", excuse(&current), excuse(&past));
        let has_an_answer = current.is_ok() || past.is_ok();
        let without_accounting = past.as_ref().err().cloned();
        let mut jobs = join(current.unwrap_or_default(), past.unwrap_or_default());
        match wanted {
            // A user may well have no recent jobs.
            Wanted::RecentOf { since, .. } if has_an_answer => {
                jobs.retain(|job| job.end.is_none_or(|end| end >= *since));
            }
            _ if jobs.is_empty() => return Err(excuses),
            _ => {}
        }
        Self::add_sluids(&mut jobs, &selection);
        Ok(Answer {
            jobs,
            without_accounting,
        })
    }

    /// sstat can ask only the cluster that it runs on.
    pub fn is_local(&self) -> bool {
        self.cluster.is_none()
    }

    /// Puts the option that chooses the cluster in front of `arguments`.
    pub(super) fn with_cluster(&self, arguments: &[String]) -> Vec<String> {
        let cluster = self.cluster.iter().map(|name| format!("--clusters={name}"));
        cluster.chain(arguments.iter().cloned()).collect()
    }

    /// Older releases reject a question for this field, so it is asked apart, and only for `%S`.
    fn add_sluids(jobs: &mut [Record], selection: &[String]) {
        let needs_one =
            |job: &Record| job.output.stdout.contains("%S") || job.output.stderr.contains("%S");
        if !jobs.iter().any(needs_one) {
            return;
        }
        let sacct_options = ["-nPX".into(), "--format=JobIDRaw,SLUID".into()];
        let squeue_options = [
            "-ah".into(),
            "--states=all".into(),
            "--Format=JobID:0|,SLUID:0".into(),
        ];
        let past = ask("sacct", selection.iter().chain(&sacct_options));
        let squeue_selection = selection
            .iter()
            .filter(|option| !option.starts_with("--starttime"));
        let current = ask("squeue", squeue_selection.chain(&squeue_options));
        let both = past.unwrap_or_default() + &current.unwrap_or_default();
        let sluids: HashMap<&str, &str> = both
            .lines()
            .filter_map(|line| line.split_once('|'))
            .collect();
        for job in jobs {
            if let Some(sluid) = sluids.get(job.number.as_str()) {
                job.sluid = sluid.trim().into();
            }
        }
    }
}

/// A job's name or comment may hold anything, but not a text that nobody can foresee.
fn unforeseeable_mark() -> String {
    format!("@{:x}@", RandomState::new().hash_one(0))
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
    job.requested = accounted.requested;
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
