//! `why`: what happened to a job, and what to do about it.

use super::common::{Done, Failure, TextOrJson, print};
use crate::report::formats::JSON_SCHEMA;
use jobs::job_id::{self, JobId};
use jobs::read::slurm::{self, Wanted};
use jobs::read::{command, gather};
use jobs::record::Record;
use jobs::state::State;
use jobs::why::explanation::{Explained, Explanation};
use jobs::why::job::explain;
use jobs::why::rerun::rerun;
use jobs::why::{array, recent};
use nix::unistd::{Gid, Uid, geteuid, getuid, setgroups, setresgid, setresuid};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// After this, only the two ends of each further output are read.
const TIME_TO_READ: Duration = Duration::from_secs(1);
const ROOT: u32 = 0;
/// This group can open nothing of its own.
const NOGROUP: Gid = Gid::from_raw(65534);

#[derive(clap::Args)]
pub struct Arguments {
    /// A job or an array (4182), tasks of an array (4182_7, '4182_[1-9]'), a component (4182+1), or a step (4182.0).
    /// Without it, your jobs of the last week that ended badly are listed
    #[arg(value_name = "JOB", value_parser = job_id::parse)]
    id: Option<JobId>,
    /// The job's output, if Slurm no longer knows where it is
    #[arg(long, value_name = "FILE", requires = "id")]
    output: Option<PathBuf>,
    /// The cluster that ran the job
    #[arg(short = 'M', long, alias = "clusters", value_name = "CLUSTER")]
    cluster: Option<String>,
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: TextOrJson,
}

pub fn run(arguments: Arguments) -> Done {
    let answer = match &arguments.id {
        Some(id) => about_one_id(id, &arguments)?,
        None => about_recent_jobs(&arguments)?,
    };
    print(&answer)?;
    Ok(0)
}

fn about_one_id(id: &JobId, arguments: &Arguments) -> Result<String, Failure> {
    let records = records_of(id, arguments)?;
    let output = arguments.output.as_deref();
    if geteuid().is_root() {
        let owner =
            owner_of(&records, output).ok_or("Slurm does not name one owner for that job")?;
        become_owner(owner)?;
    }

    let step = id.step.as_deref();
    let until = Instant::now() + TIME_TO_READ;
    let mut parts = Vec::new();
    for job in &records {
        let evidence = gather::evidence(job, step, output, until);
        let explanation = explain(job, step, evidence);
        parts.push(Explained { job, explanation });
    }

    let explanations: Vec<_> = parts.iter().map(|part| &part.explanation).collect();
    let Some(array) = array_to_sum_up(&records) else {
        return Ok(match arguments.format {
            TextOrJson::Text => explanations.into_iter().map(Explanation::text).collect(),
            TextOrJson::Json => json(&explanations, None),
        });
    };
    let wanted = id.tasks.as_ref();
    let current_dir = std::env::current_dir().ok();
    Ok(match arguments.format {
        TextOrJson::Text => array::summary(array, &parts, wanted, current_dir.as_deref()),
        TextOrJson::Json => {
            let rerun = rerun(&parts, wanted, current_dir.as_deref());
            json(&explanations, rerun.map(|rerun| rerun.command))
        }
    })
}

/// Returns at least one record.
fn records_of(id: &JobId, arguments: &Arguments) -> Result<Vec<Record>, Failure> {
    let job = &id.job;
    let mut records = match slurm::records(&Wanted::Job(job), arguments.cluster.as_deref()) {
        Ok(records) => records,
        // The output alone still tells much.
        Err(_) if arguments.output.is_some() => vec![Record::forgotten(job)],
        Err(why) => {
            let advice = "if you have its output, add --output FILE";
            return Err(format!("nothing is known of job {job} ({why}); {advice}").into());
        }
    };
    if let Some(wanted) = &id.tasks {
        records.retain(|record| !record.tasks(Some(wanted)).is_empty());
    }
    if records.is_empty() {
        return Err(format!("job {job} has none of those tasks").into());
    }
    Ok(records)
}

/// Returns the array's number, if the records stand for several of its tasks.
fn array_to_sum_up(records: &[Record]) -> Option<&str> {
    let array = records.first()?.array()?;
    if records.len() > 1 || array.tasks.starts_with('[') {
        return Some(array.number);
    }
    None
}

/// Returns the uid with whose rights the output is to be read.
fn owner_of(records: &[Record], output: Option<&Path>) -> Option<u32> {
    let first = records.first()?;
    if first.outcome.state == State::Forgotten
        && let Some(path) = output
    {
        // The owner of the name itself counts, since it may be a user's link to a file of root's.
        return Some(std::fs::symlink_metadata(path).map_or(ROOT, |file| file.uid()));
    }
    if records.iter().any(|job| job.uid != first.uid) {
        return None;
    }
    first.uid
}

/// Gives up root's rights for good, since the paths of a job's output are its owner's choice.
fn become_owner(uid: u32) -> Result<(), Failure> {
    if uid == ROOT {
        return Ok(());
    }
    let groups = groups_of(uid);
    let own_group = *groups
        .first()
        .ok_or("the groups of the job's owner are not known")?;
    switch_to(Uid::from_raw(uid), own_group, &groups)
        .map_err(|error| format!("cannot take the rights of the job's owner: {error}").into())
}

/// The first is the user's own group. A user who no longer exists gets none that could open anything.
fn groups_of(uid: u32) -> Vec<Gid> {
    let Ok(listed) = command::ask("id", ["-G", &uid.to_string()]) else {
        return vec![NOGROUP];
    };
    let numbers = listed.split_whitespace().flat_map(str::parse);
    numbers.map(Gid::from_raw).collect()
}

fn switch_to(uid: Uid, gid: Gid, groups: &[Gid]) -> nix::Result<()> {
    setgroups(groups)?;
    setresgid(gid, gid, gid)?;
    setresuid(uid, uid, uid)
}

fn about_recent_jobs(arguments: &Arguments) -> Result<String, Failure> {
    let uid = getuid().as_raw();
    let records = slurm::records(&Wanted::RecentOf { uid }, arguments.cluster.as_deref())
        .map_err(|why| format!("Slurm cannot be asked ({why})"))?;
    let list = recent::bad_jobs(&records, uid);
    let until = Instant::now() + TIME_TO_READ;
    let mut explanations = Vec::new();
    for listed in &list {
        let evidence = gather::evidence(listed.job, None, None, until);
        explanations.push(explain(listed.job, None, evidence));
    }
    Ok(match arguments.format {
        TextOrJson::Text => recent::text(&list, &explanations),
        TextOrJson::Json => json(&Vec::from_iter(&explanations), None),
    })
}

fn json(jobs: &[&Explanation], rerun: Option<String>) -> String {
    let answer = serde_json::json!({"schema": JSON_SCHEMA, "jobs": jobs, "rerun": rerun});
    format!("{answer:#}\n")
}
