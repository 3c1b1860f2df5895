//! `why`: what happened to a job, and what to do about it.

use super::common::{Done, Failure, TextOrJson, print};
use crate::report::formats::JSON_SCHEMA;
use jobs::array;
use jobs::explanation::{Evidence, Explanation, explain};
use jobs::job_id::{self, JobId};
use jobs::record::Record;
use jobs::slurm::{self, Wanted};
use nix::unistd::{Gid, Uid, geteuid, setgroups, setresgid, setresuid};
use protocol::finding::text::{count, printable};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const MOST_RECENT: usize = 20;
/// After this, only the two ends of each further output are read.
const TIME_TO_READ: Duration = Duration::from_secs(1);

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

pub fn run(
    Arguments {
        id,
        output,
        cluster,
        format,
    }: Arguments,
) -> Done {
    let Some(id) = id else {
        return recent(cluster.as_deref(), format);
    };
    let mut jobs = match slurm::records(&Wanted::Job(&id.job), cluster.as_deref()) {
        Ok(jobs) => jobs,
        // The output alone still tells much.
        Err(_) if output.is_some() => vec![Record::forgotten(&id.job)],
        Err(why) => {
            return Err(format!(
                "nothing is known of job {} ({why}); if you have its output, add --output FILE",
                id.job
            )
            .into());
        }
    };
    jobs.retain(|job| id.tasks.is_none() || !array::tasks_of(job, id.tasks.as_ref()).is_empty());
    let first = jobs
        .first()
        .ok_or_else(|| format!("job {} has none of those tasks", id.job))?;
    if geteuid().is_root() {
        let owner = match output
            .as_ref()
            .filter(|_| first.outcome.state == Record::FORGOTTEN)
        {
            // Of the name itself, which may be a user's link to a file of root's.
            Some(path) => std::fs::symlink_metadata(path).map_or(Some(0), |file| Some(file.uid())),
            None => first
                .uid
                .filter(|_| jobs.iter().all(|job| job.uid == first.uid)),
        };
        become_owner(owner.ok_or("Slurm does not name one owner for that job")?)?;
    }
    let until = Instant::now() + TIME_TO_READ;
    let tell = |job| {
        (
            job,
            explain(
                job,
                id.step.as_deref(),
                Evidence::read(job, output.as_deref(), until),
            ),
        )
    };
    let told: Vec<_> = jobs.iter().map(tell).collect();
    let array = first
        .array()
        .filter(|(_, tasks)| jobs.len() > 1 || tasks.starts_with('['))
        .map(|(array, _)| array);
    match (format, array) {
        (TextOrJson::Json, _) => {
            let rerun = array
                .and_then(|_| array::rerun(&told, id.tasks.as_ref()))
                .map(|rerun| rerun.command);
            print_json(told.iter().map(|(_, told)| told), rerun)
        }
        (_, Some(array)) => print(&array::summary(array, &told, id.tasks.as_ref())).map(|()| 0),
        (_, None) => {
            print(&told.iter().map(|(_, told)| told.text()).collect::<String>()).map(|()| 0)
        }
    }
}

fn print_json<'a>(jobs: impl Iterator<Item = &'a Explanation>, rerun: Option<String>) -> Done {
    let answer = serde_json::json!({"schema": JSON_SCHEMA, "jobs": jobs.collect::<Vec<_>>(), "rerun": rerun});
    print(&format!("{answer:#}\n")).map(|()| 0)
}

/// For good, since the paths of a job's output are its owner's choice.
fn become_owner(uid: u32) -> Result<(), Failure> {
    if uid == 0 {
        return Ok(());
    }
    // The first is the user's own group. A user who no longer exists gets none that could open anything.
    let listed = slurm::ask("id", ["-G", &uid.to_string()]).unwrap_or("65534".into());
    let groups: Vec<_> = listed
        .split_whitespace()
        .flat_map(str::parse)
        .map(Gid::from_raw)
        .collect();
    let (uid, gid) = (
        Uid::from_raw(uid),
        *groups
            .first()
            .ok_or("the groups of the job's owner are not known")?,
    );
    let dropped = setgroups(&groups)
        .and_then(|()| setresgid(gid, gid, gid))
        .and_then(|()| setresuid(uid, uid, uid));
    dropped.map_err(|error| format!("cannot take the rights of the job's owner: {error}").into())
}

fn recent(cluster: Option<&str>, format: TextOrJson) -> Done {
    let uid = nix::unistd::getuid().as_raw();
    let mut jobs = slurm::records(&Wanted::RecentOf(uid), cluster)
        .map_err(|why| format!("Slurm cannot be asked ({why})"))?;
    jobs.retain(|job| {
        job.uid == Some(uid) && (job.outcome.is_bad() || job.first_bad_step().is_some())
    });
    jobs.sort_by_key(|job| std::cmp::Reverse((job.end, job.number.parse::<u32>().ok())));
    // An array gets one line, for its latest task.
    let mut shown: Vec<(&Record, usize)> = Vec::new();
    for job in &jobs {
        let array = job.array().map(|(array, _)| array);
        let is_full = shown.len() >= MOST_RECENT;
        match shown
            .iter_mut()
            .find(|(other, _)| array.is_some() && other.array().map(|(array, _)| array) == array)
        {
            Some((_, more)) => *more += 1,
            None if is_full => {}
            None => shown.push((job, 0)),
        }
    }
    let until = Instant::now() + TIME_TO_READ;
    let told: Vec<_> = shown
        .iter()
        .rev()
        .map(|(job, more)| {
            (
                explain(job, None, Evidence::read(job, None, until)),
                job,
                *more,
            )
        })
        .collect();
    if format == TextOrJson::Json {
        return print_json(told.iter().map(|(told, ..)| told), None);
    }
    let line = |(told, job, more): &(Explanation, &&Record, usize)| {
        let cause = told
            .cause
            .as_ref()
            .map_or(String::new(), |cause| cause.summary());
        let others = if *more > 0 {
            format!(" (and {} of its array)", count(*more, "more task"))
        } else {
            String::new()
        };
        printable(&format!(
            "{:<10} {:<14.14} {:<13} {cause}{others}",
            told.job, job.name, told.state
        )) + "\n"
    };
    let last = match told.is_empty() {
        true => "None of your jobs that Slurm still knows of has ended badly in the last week.\n",
        false => "For the details and the fix, run `slurm-preflight why JOB`.\n",
    };
    print(&(told.iter().map(line).collect::<String>() + last)).map(|()| 0)
}
