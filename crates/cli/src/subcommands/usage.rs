//! `usage`: what jobs have asked for and used, and one request for next time.

use super::common::{Done, Failure, TextOrJson, print, print_json, wants_colour};
use super::job_options::{JobOptions, TIME_TO_READ};
use super::{owner, progress};
use crate::report::formats::JSON_SCHEMA;
use jobs::job_id::{self, JobId, Tasks};
use jobs::read::gather::Gatherer;
use jobs::read::slurm::{Answer, Wanted};
use jobs::read::{script, site, sstat};
use jobs::record::Record;
use jobs::usage::list;
use jobs::usage::run::Run;
use jobs::usage::summary::{self, Summary};
use jobs::usage::table::{self, Style};
use protocol::finding::text::printable;
use std::collections::BTreeMap;
use std::time::Instant;

#[derive(clap::Args)]
pub struct Arguments {
    /// Jobs or arrays that do the same work (4182 4190), or tasks of an array ('4190_[1-9]').
    /// Without them, your recent jobs are summed up by name
    #[arg(value_name = "JOB", value_parser = job_id::parse)]
    job: Vec<JobId>,
    #[command(flatten)]
    options: JobOptions,
}

pub fn run(arguments: Arguments) -> Done {
    let Arguments { job: ids, options } = &arguments;
    let answer = if ids.is_empty() {
        options.recent_jobs()?
    } else {
        records_of(ids, options)?
    };
    owner::take_the_rights_of(&answer.jobs, None)?;
    let mut sets = if ids.is_empty() {
        list::by_name(answer.jobs)
    } else {
        by_component(answer.jobs)
    };
    let left_out = sets.len().saturating_sub(list::MOST_NAMES);
    sets.truncate(list::MOST_NAMES);
    let wanted = Tasks::of_all(ids);
    let mut summaries = progress::showing("reading the outputs", || {
        sum_up(&mut sets, options, wanted.as_ref())
    });
    for summary in &mut summaries {
        if ids.is_empty() && list::is_a_default_name(&summary.name) && summary.jobs.len() > 1 {
            summary.next = None;
        }
    }

    let gap = answer.without_accounting.map(|why| {
        format!("Only the jobs of the last minutes are known, without their CPU time, because sacct did not answer: {why}")
    });
    if options.format == TextOrJson::Json {
        let notes = Vec::from_iter(gap);
        print_json(
            &serde_json::json!({"schema": JSON_SCHEMA, "sets": summaries, "left_out": left_out, "notes": notes}),
        )?;
        return Ok(0);
    }
    let mut text = gap.map_or(String::new(), |gap| printable(&gap) + "\n");
    if summaries.is_empty() {
        text += "Slurm knows of no job of yours that has run in that time. --since reaches further back.\n";
    } else if ids.is_empty() {
        text += &list::text(&summaries, left_out);
    } else {
        text.extend(
            summaries
                .iter()
                .map(|summary| table::text(summary, style())),
        );
    }
    print(&text)?;
    Ok(0)
}

fn records_of(ids: &[JobId], options: &JobOptions) -> Result<Answer, Failure> {
    if let Some(id) = ids.iter().find(|id| id.step.is_some()) {
        return Err(Failure::usage(format!(
            "a request is for a whole job, so leave the step out: {}",
            id.job
        )));
    }
    let names: Vec<&str> = ids.iter().map(|id| id.job.as_str()).collect();
    let list = names.join(",");
    let mut answer = options
        .ask(&Wanted::Jobs(&list))
        .map_err(|why| format!("nothing is known of job {list} ({why})"))?;
    answer
        .jobs
        .retain(|job| ids.iter().any(|id| job.is_named_by(id)));
    match ids
        .iter()
        .find(|id| !answer.jobs.iter().any(|job| job.is_named_by(id)))
    {
        Some(id) if id.tasks.is_some() => {
            Err(format!("job {} has none of those tasks", id.job).into())
        }
        Some(id) => Err(format!("nothing is known of job {}", id.job).into()),
        None => Ok(answer),
    }
}

fn by_component(jobs: Vec<Record>) -> Vec<Vec<Record>> {
    let mut sets: BTreeMap<Option<String>, Vec<Record>> = BTreeMap::new();
    for job in jobs {
        sets.entry(job.component().map(String::from))
            .or_default()
            .push(job);
    }
    sets.into_values().collect()
}

fn sum_up(sets: &mut [Vec<Record>], options: &JobOptions, wanted: Option<&Tasks>) -> Vec<Summary> {
    let slurm = options.slurm();
    let is_one_set = sets.len() == 1;
    site::add_ceilings(sets.iter_mut().flatten(), &slurm);
    for set in sets.iter_mut() {
        if slurm.is_local() && is_one_set {
            sstat::add_to(set);
        }
        // The script tells in which form the job asks for memory, and whether it has a GPU.
        let latest = summary::latest(set.iter()).map(|job| job.id.clone());
        if let Some(job) = set.iter_mut().find(|job| Some(&job.id) == latest.as_ref()) {
            script::add_to(std::slice::from_mut(job), &slurm, script::Version::Any);
        }
    }
    let accounting = site::accounting(&slurm);
    let mut gatherer = Gatherer::new(slurm, Instant::now() + TIME_TO_READ);
    gatherer.looks_for_errors = false;
    let jobs: Vec<&Record> = sets.iter().flatten().collect();
    let mut all_evidence = gatherer.for_all(&jobs).into_iter();
    let mut summaries = Vec::new();
    for set in sets.iter() {
        let with_evidence = set.iter().zip(&mut all_evidence);
        let runs: Vec<Run> = with_evidence
            .map(|(job, evidence)| Run::of(job, &evidence, accounting))
            .collect();
        summaries.extend(Summary::of(&runs, wanted, accounting));
    }
    summaries
}

fn style() -> Style {
    let is_set = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(is_set);
    Style {
        has_utf8: locale
            .is_some_and(|locale| locale.to_lowercase().replace('-', "").contains("utf8")),
        has_colour: wants_colour(),
    }
}
