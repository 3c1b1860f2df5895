//! The answer about one job, and how it is shown.

use crate::cause::{Cause, Fix, MoreMemory};
use crate::record::Record;
use crate::state::State;
use protocol::finding::text::printable;
use serde::Serialize;

/// An explanation is all that `why` says about one job or step.
#[derive(Debug, Serialize)]
pub struct Explanation {
    pub job: String,
    pub state: State,
    pub nodes: String,
    #[serde(skip)]
    pub headline: String,
    pub ended_badly: bool,
    pub cause: Option<Cause>,
    pub notes: Vec<String>,
    /// Our lines were looked for in this file.
    pub output: Option<String>,
}

/// This keeps an explanation together with the record that it is about.
pub struct Explained<'a> {
    pub job: &'a Record,
    pub explanation: Explanation,
}

impl Explanation {
    pub fn text(&self) -> String {
        let mut lines = vec![self.headline.clone()];
        match &self.cause {
            Some(cause) => lines.extend(cause_lines(cause)),
            None => lines.push("  nothing is known to have gone wrong".into()),
        }
        for note in &self.notes {
            lines.push(format!("  note: {note}"));
        }
        lines.extend(self.where_to_read_on());
        printable_text(&lines)
    }

    fn where_to_read_on(&self) -> Option<String> {
        let id = self.cause.as_ref()?.id?;
        let run = format!("run `slurm-preflight explain {id}`");
        Some(match &self.output {
            Some(path) => format!("  for details, read {path}, or {run}"),
            None => format!("  for details, {run}"),
        })
    }

    pub(super) fn fix(&self) -> Option<&Fix> {
        self.cause.as_ref()?.fix.as_ref()
    }

    /// Returns the memory that the fix tells the job to ask for.
    pub(super) fn more_memory(&self) -> Option<&MoreMemory> {
        self.fix()?.job_memory.as_ref()
    }
}

fn cause_lines(cause: &Cause) -> Vec<String> {
    let mut lines = vec![format!("  cause: {}", cause.summary())];
    for detail in &cause.details {
        lines.push(format!("    {detail}"));
    }
    if let Some(fix) = &cause.fix {
        lines.push(format!("  fix: {}", fix.text));
    }
    lines
}

/// Joins lines for a terminal. They quote the job's own text, which may hold control characters.
pub(super) fn printable_text(lines: &[String]) -> String {
    lines.iter().map(|line| printable(line) + "\n").collect()
}
