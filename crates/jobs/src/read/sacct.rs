//! Asks sacct, which knows a job for good.

use super::command::ask;
use super::row::{Column, Row};
use crate::record::{Record, Step};
use std::collections::HashMap;

/// The fields are in the order of `Column`.
const FIELDS: [&str; 16] = [
    "JobID",
    "JobIDRaw",
    "State",
    "ExitCode",
    "NodeList",
    "Timelimit",
    "End",
    "UID",
    "User",
    "JobName",
    "WorkDir",
    "AdminComment",
    "Comment",
    "SubmitLine",
    "StdOut",
    "StdErr",
];
/// Before Slurm 24.05, sacct lacks the last two fields.
const FIELDS_OF_OLDER_SLURM: usize = FIELDS.len() - 2;

/// `selection` has the options that choose the jobs. Each field is to end with `mark`.
pub(super) fn records(selection: &[String], mark: &str) -> Result<Vec<Record>, String> {
    let answer = ask_for(&FIELDS, selection, mark);
    if answer.as_ref().is_err_and(|why| why.contains("StdOut")) {
        return ask_for(&FIELDS[..FIELDS_OF_OLDER_SLURM], selection, mark);
    }
    answer
}

fn ask_for(fields: &[&str], selection: &[String], mark: &str) -> Result<Vec<Record>, String> {
    let options = [
        "-nPD".into(),
        format!("--delimiter={mark}"),
        // One more field follows, so that each of the wanted ones ends with the mark.
        format!("--format={},State", fields.join(",")),
    ];
    let text = ask("sacct", selection.iter().chain(&options))?;
    Ok(parse(&text, mark, fields.len()))
}

/// Reads sacct's answer, which has a row for each run and step. `fields_in_a_row` fields of a row end with `mark`.
pub fn parse(text: &str, mark: &str, fields_in_a_row: usize) -> Vec<Record> {
    let fields: Vec<_> = text.split(mark).collect();
    let mut jobs: Vec<Record> = Vec::new();
    let mut place_of_id: HashMap<String, usize> = HashMap::new();
    for row in fields.chunks_exact(fields_in_a_row).map(Row) {
        let mut record = row.record();
        record.submit_line = row.text(Column::Command);
        record.outcome.may_lack_128 = true;
        if let Some((id, name)) = record.id.split_once('.') {
            if let Some(&place) = place_of_id.get(id) {
                let step = Step {
                    name: name.into(),
                    outcome: record.outcome,
                };
                add_step(&mut jobs[place], step);
            }
        } else if let Some(&place) = place_of_id.get(&record.id) {
            let earlier = std::mem::take(&mut jobs[place]);
            jobs[place] = with_earlier_run(record, earlier);
        } else {
            place_of_id.insert(record.id.clone(), jobs.len());
            jobs.push(record);
        }
    }
    jobs
}

fn add_step(job: &mut Record, step: Step) {
    job.is_batch |= step.name == "batch";
    job.steps.push(step);
}

fn with_earlier_run(mut job: Record, mut earlier: Record) -> Record {
    // Slurm's numbers come round again, so the earlier record may be another job's.
    if earlier.uid != job.uid || earlier.submit_line != job.submit_line {
        return job;
    }
    job.restarts = earlier.restarts + 1;
    job.is_batch = earlier.is_batch;
    earlier.earlier_run = None;
    job.earlier_run = Some(Box::new(earlier));
    job
}
