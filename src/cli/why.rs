//! `why`: what happened to a job, from Slurm's own record and the plugin's line in it.

use super::common::{Done, Failure, print};
use crate::finding::text::{count, excerpt, printable};
use crate::report::story::{self, Focus, Record};
use std::collections::HashMap;
use std::process::{Command, Stdio};

const MOST_TOLD: usize = 10;
/// AdminComment is last, since it may hold the separator.
const SACCT_FIELDS: &str = "JobID,State,ExitCode,Timelimit,NodeList,AdminComment";

#[derive(clap::Args)]
pub struct Arguments {
    /// A job (4182), a task of an array (4182_7), a component (4182+1), or a step of one (4182.0, 4182_7.batch)
    #[arg(value_name = "JOB", value_parser = parse_id)]
    id: JobId,
}

#[derive(Clone)]
struct JobId {
    job: String,
    step: Option<String>,
}

fn parse_id(text: &str) -> Result<JobId, String> {
    let lower = text.trim().to_ascii_lowercase();
    // As it is pasted from Slurm's messages.
    let id =
        ["jobid=", "stepid=", "slurm-"].iter().find_map(|start| lower.strip_prefix(start)).unwrap_or(&lower);
    let id = id.strip_suffix(".out").unwrap_or(id).trim_end_matches('.');
    let (job, step) = id.split_once('.').map_or((id, None), |(job, step)| (job, Some(step)));
    let is_number =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_digit()) && text.parse::<u32>().is_ok();
    let is_step = |step: &str| is_number(step) || ["batch", "extern", "interactive"].contains(&step);
    if job.splitn(2, ['_', '+']).all(is_number) && step.is_none_or(is_step) {
        return Ok(JobId { job: job.into(), step: step.map(String::from) });
    }
    Err(format!("'{}' is not a job id; write it like 4182, 4182_7 or 4182.0", excerpt(text)))
}

pub fn run(Arguments { id }: Arguments) -> Done {
    let current = ask("scontrol", &["show", "job", &id.job]).map(|text| story::from_scontrol(&text));
    // Only sacct knows steps, and the jobs that slurmctld has forgotten.
    let past = ask("sacct", &["-nP", "-j", &id.job, "-o", SACCT_FIELDS]).map(|text| story::from_sacct(&text));
    let (mut records, mut looked) = (Vec::<Record>::new(), Vec::new());
    for (command, answer) in [("scontrol", current), ("sacct", past)] {
        looked.push(format!(
            "{command}: {}",
            answer.as_ref().err().map_or("it has no such job", String::as_str)
        ));
        let known = records.len();
        for record in answer.unwrap_or_default() {
            if !records[..known].iter().any(|known| known.id == record.id) {
                records.push(record);
            }
        }
    }
    let (jobs, steps): (Vec<_>, Vec<_>) = records.iter().partition(|record| !record.id.contains('.'));
    if jobs.is_empty() {
        return Err(Failure::from(format!("nothing is known of job {} ({})", id.job, looked.join("; "))));
    }
    let bad_steps = first_bad_steps(&steps);
    let has_a_story = |job: &Record| job.has_a_story() || bad_steps.contains_key(&*job.id);
    let told: Vec<_> = jobs.iter().filter(|job| jobs.len() == 1 || has_a_story(job)).collect();
    let mut text = String::new();
    for job in told.iter().take(MOST_TOLD) {
        let focus = match id.step.as_deref() {
            Some(name) => {
                Focus::Step(name, steps.iter().copied().find(|step| step.id == format!("{}.{name}", job.id)))
            }
            None => Focus::Job { first_bad_step: bad_steps.get(&*job.id).copied() },
        };
        text += &story::tell(job, focus);
    }
    if jobs.len() > 1 {
        let shown =
            if told.len() > MOST_TOLD { format!("; the first {MOST_TOLD} are shown") } else { String::new() };
        text += &format!(
            "job {} has {}, and {} ended badly{shown}\n",
            id.job,
            count(jobs.len(), "part"),
            told.len()
        );
    }
    print(&text).map(|()| 0)
}

/// The command's output, or why there is none.
fn ask(command: &str, arguments: &[&str]) -> Result<String, String> {
    let mut process = Command::new(command);
    // These would hide records, or change their form.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SACCT_")) {
        process.env_remove(name);
    }
    let output =
        process.args(arguments).stdin(Stdio::null()).output().map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => "it is not on PATH".into(),
            _ => error.to_string(),
        })?;
    if !output.status.success() {
        return Err(printable(
            String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or("it failed").trim(),
        ));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// By the id of their job.
fn first_bad_steps<'a>(steps: &[&'a Record]) -> HashMap<&'a str, &'a Record> {
    // sacct lists the batch and extern steps first, although they end last.
    let (sruns, others): (Vec<&Record>, Vec<_>) =
        steps.iter().copied().partition(|step| step.is_sruns_step());
    let mut firsts = HashMap::new();
    for step in sruns.into_iter().chain(others).filter(|step| step.is_a_bad_step()) {
        firsts.entry(step.id.split('.').next().unwrap_or_default()).or_insert(step);
    }
    firsts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sruns_steps_end_before_the_batch_and_extern_steps() {
        let lines = ["7.batch", "7.extern", "7.0", "7.1", "8.batch"]
            .map(|id| format!("{id}|OUT_OF_MEMORY|0:125||n1|"));
        let records = story::from_sacct(&lines.join("\n"));
        let firsts = first_bad_steps(&Vec::from_iter(&records));
        assert_eq!((&*firsts["7"].id, &*firsts["8"].id), ("7.0", "8.batch"));
    }
}
