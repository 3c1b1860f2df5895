//! `why`: what happened to a job, and what to do about it.

use super::common::{Done, Failure, TextOrJson, json_text, print};
use super::job_options::{JobOptions, TIME_TO_READ};
use super::{owner, progress};
use crate::report::formats::JSON_SCHEMA;
use jiff::tz::TimeZone;
use jobs::job_id::{self, JobId};
use jobs::read::gather::Gatherer;
use jobs::read::slurm::Wanted;
use jobs::read::{script, site};
use jobs::record::Record;
use jobs::why::explanation::{Explained, Explanation};
use jobs::why::job::explain;
use jobs::why::rerun::{Reruns, reruns};
use jobs::why::{array, recent};
use nix::unistd::getuid;
use serde::Serialize;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub struct Arguments {
    /// A job or an array (4182), tasks of an array (4182_7, '4182_[1-9]'), a component (4182+1), or a step (4182.0).
    /// Without it, your recent jobs that ended badly are listed
    #[arg(value_name = "JOB", value_parser = job_id::parse)]
    job: Option<JobId>,
    /// The job's output, if Slurm no longer knows where it is. Without a job, this file alone is explained
    #[arg(long, value_name = "FILE", conflicts_with = "since")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: JobOptions,
}

#[derive(Default, Serialize)]
struct Json<'a> {
    schema: u32,
    jobs: Vec<&'a Explanation>,
    rerun: Option<String>,
    rerun_options: Vec<String>,
    /// So many jobs are not in the list.
    left_out: usize,
    notes: Vec<String>,
}

impl Json<'_> {
    fn text(self) -> String {
        let answer = Self {
            schema: JSON_SCHEMA,
            ..self
        };
        json_text(&answer).unwrap_or_default()
    }
}

pub fn run(arguments: Arguments) -> Done {
    let answer = match (&arguments.job, &arguments.output) {
        (Some(id), _) => about(records_of(id, &arguments)?, Some(id), &arguments)?,
        (None, Some(_)) => about(vec![Record::forgotten("")], None, &arguments)?,
        (None, None) => about_recent_jobs(&arguments.options)?,
    };
    print(&answer)?;
    Ok(0)
}

/// Returns at least one record.
fn records_of(id: &JobId, arguments: &Arguments) -> Result<Vec<Record>, Failure> {
    let job = &id.job;
    let mut records = match arguments.options.ask(&Wanted::Jobs(job)) {
        Ok(answer) => answer.jobs,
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

fn about(
    mut records: Vec<Record>,
    id: Option<&JobId>,
    arguments: &Arguments,
) -> Result<String, Failure> {
    let output = arguments.output.as_deref();
    owner::take_the_rights_of(&records, output)?;
    let slurm = arguments.options.slurm();
    script::add_to(&mut records, &slurm, script::Version::AsItRan);
    if records
        .iter()
        .any(|job| job.has_gone_badly() && !job.is_forgotten)
    {
        site::add_ceilings(&mut records, &slurm);
    }

    let mut gatherer = Gatherer::new(slurm, Instant::now() + TIME_TO_READ);
    gatherer.step = id.and_then(|id| id.step.as_deref());
    gatherer.chosen = output;
    let all_evidence = progress::showing("reading the output", || {
        gatherer.for_all(&Vec::from_iter(&records))
    });
    if id.is_none() && !all_evidence[0].has_an_output() {
        return Err(all_evidence[0].notes().join("; ").into());
    }
    for (job, evidence) in records.iter_mut().zip(&all_evidence) {
        job.learn_its_end_from(evidence.cancellation());
    }
    let mut parts = Vec::new();
    for (job, evidence) in records.iter().zip(all_evidence) {
        let explanation = explain(job, gatherer.step, evidence);
        parts.push(Explained { job, explanation });
    }

    let array = array_to_sum_up(&records);
    let wanted = id.and_then(|id| id.tasks.as_ref());
    let current_dir = std::env::current_dir().ok();
    if arguments.options.format == TextOrJson::Json {
        let reruns = array.map(|_| reruns(&parts, wanted, current_dir.as_deref()));
        return Ok(as_json(&parts, reruns.unwrap_or_default()));
    }
    if let Some(array) = array {
        return Ok(array::summary(
            array,
            &parts,
            wanted,
            current_dir.as_deref(),
        ));
    }
    let zone = TimeZone::system();
    Ok(parts
        .iter()
        .map(|part| part.explanation.text(&zone))
        .collect())
}

fn as_json(parts: &[Explained], reruns: Reruns) -> String {
    let mut json = Json {
        jobs: parts.iter().map(|part| &part.explanation).collect(),
        rerun_options: reruns.options,
        ..Json::default()
    };
    if !reruns.commands.is_empty() {
        json.rerun = Some(reruns.commands.join(" && "));
    }
    json.text()
}

/// Returns the array's number, if the records stand for several of its tasks.
fn array_to_sum_up(records: &[Record]) -> Option<&str> {
    let array = records.first()?.array()?;
    if records.len() > 1 || array.tasks.starts_with('[') {
        return Some(array.number);
    }
    None
}

fn about_recent_jobs(options: &JobOptions) -> Result<String, Failure> {
    let answer = options.recent_jobs()?;
    let list = recent::bad_jobs(&answer.jobs, getuid().as_raw());
    let jobs: Vec<&Record> = list.shown.iter().map(|listed| listed.job).collect();
    let gatherer = Gatherer::new(options.slurm(), Instant::now() + TIME_TO_READ);
    let all_evidence = progress::showing("reading the outputs", || gatherer.for_all(&jobs));
    let mut explanations = Vec::new();
    for (job, evidence) in jobs.into_iter().zip(all_evidence) {
        explanations.push(explain(job, None, evidence));
    }
    let reach = recent::Reach {
        since: options.since(),
        without_accounting: answer.without_accounting.as_deref(),
        zone: &TimeZone::system(),
    };
    if options.format == TextOrJson::Text {
        return Ok(recent::text(&list, &explanations, &reach));
    }
    let json = Json {
        jobs: explanations.iter().collect(),
        left_out: list.left_out,
        notes: Vec::from_iter(reach.gap()),
        ..Json::default()
    };
    Ok(json.text())
}
