//! Asks squeue, which knows a job until a few minutes after its end.

use super::command::ask;
use super::row::{Column, Row};
use crate::record::Record;
use crate::state::State;
use step::exit::Status;

/// The fields are in the order of `Column`.
const FIELDS: [&str; 19] = [
    "JobArrayID",
    "JobID",
    "State",
    "exit_code",
    "NodeList",
    "TimeLimit",
    "EndTime",
    "UserID",
    "UserName",
    "Name",
    "WorkDir",
    "admin_comment",
    "Comment",
    "Command",
    "STDOUT",
    "STDERR",
    "Reason",
    "RestartCnt",
    "BatchFlag",
];

/// `selection` has the options that choose the jobs. Each field is to end with `mark`.
pub(super) fn records(selection: &[String], mark: &str) -> Result<Vec<Record>, String> {
    let format = FIELDS.map(|field| format!("{field}:0{mark}")).join(",");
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
    let fields: Vec<_> = text.split(mark).collect();
    let rows = fields.chunks_exact(FIELDS.len()).map(Row);
    rows.map(|row| record(&row)).collect()
}

fn record(row: &Row) -> Record {
    let mut job = Record {
        script: row.text(Column::Command),
        restarts: row.raw(Column::Restarts).parse().unwrap_or(0),
        is_batch: row.raw(Column::BatchFlag) != "0",
        ..row.record()
    };
    if job.outcome.state == State::Completing {
        job.outcome.state = state_during_epilog(row.raw(Column::Reason), job.outcome.status);
    }
    job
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
