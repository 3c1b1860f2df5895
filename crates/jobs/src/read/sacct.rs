//! Asks sacct, which knows a job for good.

use super::command::ask;
use super::row::{Column, Field, Row};
use crate::record::{Record, Step};
use std::cmp::Reverse;
use std::collections::HashMap;

pub const FIELDS: [Field; 25] = [
    (Column::Id, "JobID"),
    (Column::Number, "JobIDRaw"),
    (Column::State, "State"),
    (Column::ExitCode, "ExitCode"),
    (Column::Nodes, "NodeList"),
    (Column::TimeLimit, "Timelimit"),
    (Column::Elapsed, "Elapsed"),
    (Column::Start, "Start"),
    (Column::End, "End"),
    (Column::Uid, "UID"),
    (Column::User, "User"),
    (Column::Name, "JobName"),
    (Column::Partition, "Partition"),
    (Column::WorkDir, "WorkDir"),
    (Column::AdminComment, "AdminComment"),
    (Column::Comment, "Comment"),
    (Column::Command, "SubmitLine"),
    (Column::Allocated, "AllocTRES"),
    (Column::Requested, "ReqTRES"),
    (Column::Tasks, "NTasks"),
    (Column::TotalCpu, "TotalCPU"),
    (Column::MaxRss, "MaxRSS"),
    (Column::TotalUse, "TRESUsageInTot"),
    (Column::Stdout, "StdOut"),
    (Column::Stderr, "StdErr"),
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

fn ask_for(fields: &[Field], selection: &[String], mark: &str) -> Result<Vec<Record>, String> {
    let names: Vec<&str> = fields.iter().map(|(_, name)| *name).collect();
    let options = [
        "-nPD".into(),
        "--noconvert".into(),
        format!("--delimiter={mark}"),
        // One more field follows, so that each of the wanted ones ends with the mark.
        format!("--format={},JobID", names.join(",")),
    ];
    let text = ask("sacct", selection.iter().chain(&options))?;
    Ok(parse(&text, mark, fields))
}

/// Reads sacct's answer, which has a row for each run and step. Each of the `fields` ends with `mark`.
pub fn parse(text: &str, mark: &str, fields: &[Field]) -> Vec<Record> {
    let values: Vec<_> = text.split(mark).collect();
    let mut jobs: Vec<Record> = Vec::new();
    let mut place_of_id: HashMap<String, usize> = HashMap::new();
    for row in Row::all(fields, &values) {
        if let Some((id, name)) = row.id().split_once('.') {
            if let Some(&place) = place_of_id.get(id) {
                add_step(&mut jobs[place], row.step(name));
            }
            continue;
        }
        let mut record = row.record();
        record.submit_line = row.text(Column::Command);
        record.outcome.may_lack_128 = true;
        if let Some(&place) = place_of_id.get(&record.id) {
            let earlier = std::mem::take(&mut jobs[place]);
            jobs[place] = with_earlier_run(record, earlier);
        } else {
            place_of_id.insert(record.id.clone(), jobs.len());
            jobs.push(record);
        }
    }
    without_older_namesakes(jobs)
}

/// Slurm's numbers come round again, and then sacct also lists the jobs that have had them before.
fn without_older_namesakes(mut jobs: Vec<Record>) -> Vec<Record> {
    let mut latest_first: Vec<usize> = (0..jobs.len()).collect();
    latest_first.sort_by_key(|place| Reverse(jobs[*place].end.unwrap_or(u64::MAX)));
    let mut holders: HashMap<&str, &Record> = HashMap::new();
    let mut is_current = vec![true; jobs.len()];
    for place in latest_first {
        let job = &jobs[place];
        for name in [job.family(), &job.number] {
            let holder = holders.entry(name).or_insert(job);
            is_current[place] &= were_submitted_together(holder, job);
        }
    }
    let mut is_current = is_current.into_iter();
    jobs.retain(|_| is_current.next() == Some(true));
    jobs
}

fn were_submitted_together(one: &Record, other: &Record) -> bool {
    one.uid == other.uid && one.submit_line == other.submit_line
}

fn add_step(job: &mut Record, mut step: Step) {
    step.outcome.may_lack_128 = true;
    job.is_batch |= step.name == "batch";
    job.steps.push(step);
}

fn with_earlier_run(mut job: Record, mut earlier: Record) -> Record {
    // The earlier record may be that of another job with the same number.
    if !were_submitted_together(&earlier, &job) {
        return job;
    }
    job.restarts = earlier.restarts + 1;
    job.is_batch = earlier.is_batch;
    earlier.earlier_run = None;
    job.earlier_run = Some(Box::new(earlier));
    job
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_array_whose_numbers_have_come_round_again_is_left_out() {
        let fields =
            [Column::Id, Column::Number, Column::End, Column::Command].map(|column| (column, ""));
        let rows = "4_1|5|10|sbatch old|\n4_2|4|10|sbatch old|\n4|4|90|sbatch new|\n";
        let ids: Vec<String> = parse(rows, "|", &fields)
            .into_iter()
            .map(|job| job.id)
            .collect();
        assert_eq!(ids, ["4"]);
    }
}
