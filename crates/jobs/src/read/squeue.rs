//! Asks squeue, which knows a job until a few minutes after its end.

use super::command::ask;
use super::row::{Column, Field, Row};
use crate::record::Record;
use crate::state::State;
use step::exit::Status;

const FIELDS: [Field; 24] = [
    (Column::Id, "JobArrayID"),
    (Column::Number, "JobID"),
    (Column::State, "State"),
    (Column::ExitCode, "exit_code"),
    (Column::Nodes, "NodeList"),
    (Column::TimeLimit, "TimeLimit"),
    (Column::Elapsed, "TimeUsed"),
    (Column::Start, "StartTime"),
    (Column::End, "EndTime"),
    (Column::Uid, "UserID"),
    (Column::User, "UserName"),
    (Column::Name, "Name"),
    (Column::Partition, "Partition"),
    (Column::WorkDir, "WorkDir"),
    (Column::AdminComment, "admin_comment"),
    (Column::Comment, "Comment"),
    (Column::Command, "Command"),
    (Column::Stdout, "STDOUT"),
    (Column::Stderr, "STDERR"),
    (Column::Allocated, "tres-alloc"),
    (Column::Reason, "Reason"),
    (Column::Dependency, "Dependency"),
    (Column::Restarts, "RestartCnt"),
    (Column::BatchFlag, "BatchFlag"),
];

/// `selection` has the options that choose the jobs. Each field is to end with `mark`.
pub(super) fn records(selection: &[String], mark: &str) -> Result<Vec<Record>, String> {
    let format = FIELDS
        .map(|(_, field)| format!("{field}:0{mark}"))
        .join(",");
    let options = [
        "-ah".into(),
        "--states=all".into(),
        format!("--Format={format}"),
    ];
    let text = ask("squeue", selection.iter().chain(&options))?;
    Ok(parse(&text, mark))
}

/// Reads squeue's answer, in which each field ends with `mark`.
pub fn parse(text: &str, mark: &str) -> Vec<Record> {
    let values: Vec<_> = text.split(mark).collect();
    Row::all(&FIELDS, &values).map(|row| record(&row)).collect()
}

fn record(row: &Row) -> Record {
    let mut job = Record {
        script: row.text(Column::Command),
        reason: row.text(Column::Reason),
        dependency: row.text(Column::Dependency),
        restarts: row.raw(Column::Restarts).parse().unwrap_or(0),
        is_batch: row.raw(Column::BatchFlag) != "0",
        ..row.record()
    };
    if job.outcome.state == State::Completing {
        job.outcome.state = state_during_epilog(row.raw(Column::Reason), job.outcome.status);
    }
    forget_invented_outputs(&mut job);
    job
}

/// Before Slurm 24.05, squeue makes up `slurm-NUMBER.out` for a job with the default, even in an array.
fn forget_invented_outputs(job: &mut Record) {
    let invented = format!("{}/slurm-{}.out", job.work_dir, job.number);
    for pattern in [&mut job.output.stdout, &mut job.output.stderr] {
        if *pattern == invented {
            pattern.clear();
        }
    }
}

/// During the epilog, only the reason tells how the job has ended.
fn state_during_epilog(reason: &str, status: Option<Status>) -> State {
    match reason {
        "TimeLimit" => State::Timeout,
        "OutOfMemory" => State::OutOfMemory,
        "NonZeroExitCode" | "JobLaunchFailure" | "RaisedSignal" => State::Failed,
        _ => {
            if status.is_some_and(Status::is_a_failure) {
                State::Failed
            } else {
                State::Completing
            }
        }
    }
}
