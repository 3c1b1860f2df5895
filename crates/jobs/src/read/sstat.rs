//! Asks sstat what the steps of running jobs have used so far. sacct knows that only after a step's end.

use super::command::ask;
use super::row::{Column, Field, Row};
use crate::record::Record;
use crate::state::State;

/// sstat asks each node of each step, so only the jobs that have run longest are looked at.
const MOST_JOBS: usize = 16;
const FIELDS: [Field; 4] = [
    (Column::Id, "JobID"),
    (Column::Tasks, "NTasks"),
    (Column::MaxRss, "MaxRSS"),
    (Column::TotalUse, "TRESUsageInTot"),
];

pub fn add_to(jobs: &mut [Record]) {
    let mut running: Vec<&mut Record> = jobs
        .iter_mut()
        .filter(|job| job.outcome.state == State::Running)
        .collect();
    running.sort_by_key(|job| job.start);
    for job in running.into_iter().take(MOST_JOBS) {
        let format = FIELDS.map(|(_, name)| name).join(",");
        // With -p, each field ends with a bar, and none of these can hold one.
        let Ok(text) = ask(
            "sstat",
            [
                "-anp",
                "--noconvert",
                "--format",
                &format,
                "--jobs",
                &job.number,
            ],
        ) else {
            continue;
        };
        let values: Vec<&str> = text.split('|').collect();
        for row in Row::all(&FIELDS, &values) {
            add_step(job, &row);
        }
    }
}

fn add_step(job: &mut Record, row: &Row) {
    let Some((_, name)) = row.id().split_once('.') else {
        return;
    };
    let mut step = row.step(name);
    step.outcome.state = State::Running;
    let Some(known) = job.steps.iter_mut().find(|known| known.name == name) else {
        job.steps.push(step);
        return;
    };
    known.used = step.used;
    if let Some(used) = &mut known.used {
        used.nodes = known.allocated.nodes;
    }
}
