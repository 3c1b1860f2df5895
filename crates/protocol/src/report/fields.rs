//! The line of fields that follows a report in a job's output, so that no program has to read our words.
//!
//! It has the form and the names of a line in slurmd's log, without the texts for people.

use super::logfmt::{MARKER, add_field, add_figure};
use super::step_id::StepName;
use crate::finding::{Finding, Id, Level};
use crate::memory::Need;

/// The step has been refused, for the findings in `ids`.
pub const REFUSED: &str = "refused";
/// The step is being ended, for the finding in `ids`.
pub const ENDED: &str = "ended";
pub const FINDING: &str = "finding";
/// This is the fix of an earlier finding, which was held back for a requeue that did not happen.
pub const ADVICE: &str = "advice";
/// A new run of the job begins here.
pub const RESTARTED: &str = "restarted";
/// The step had long shown no sign of life when it reached its time limit.
pub const STILL: &str = "still";
pub const USAGE: &str = "usage";

/// The line stays short, so it has only the figures that say what to request.
const FIGURES: [&str; 5] = ["limit", "option", "next", "for", "oom_requeue"];

/// A line of fields, while it is being put together.
#[must_use]
pub struct Line(String);

impl Line {
    pub fn new(event: &str, step: &StepName) -> Self {
        let line = Self(format!("{MARKER}{event}"))
            .number("job", step.id.job.into())
            .text("step", &step.id.step_name());
        match &step.array_task {
            Some(task) => line.text("array", task),
            None => line,
        }
    }

    pub fn text(mut self, key: &str, value: &str) -> Self {
        add_field(&mut self.0, key, value);
        self
    }

    pub fn number(self, key: &str, value: u64) -> Self {
        self.text(key, &value.to_string())
    }

    pub fn ids(self, ids: &[Id]) -> Self {
        let names: Vec<&str> = ids.iter().map(|id| id.name()).collect();
        self.text("ids", &names.join(","))
    }

    pub fn figures_of(mut self, finding: &Finding) -> Self {
        for (key, figure) in &finding.figures {
            if FIGURES.contains(&key.as_str()) {
                add_figure(&mut self.0, key, figure);
            }
        }
        self
    }

    pub fn end(self) -> String {
        self.0 + "\n"
    }
}

/// Returns the line for a finding of the nodes in `hosts`. Only a WARN or a FAIL has one.
pub fn of_finding(finding: &Finding, step: &StepName, hosts: &str) -> String {
    if finding.level < Level::Warn {
        return String::new();
    }
    Line::new(FINDING, step)
        .text("level", finding.level.name())
        .text("id", finding.id.name())
        .text("owner", finding.owner.name())
        .text("node", hosts)
        .figures_of(finding)
        .end()
}

pub fn of_need(need: &Need, step: &StepName) -> String {
    Line::new(USAGE, step)
        .number("needed", need.figure())
        .text("bound", need.overall_bound().name())
        .number("to_fit", need.to_fit)
        .number("limit", need.limit)
        .text("option", need.request.per.option())
        .number("complete", need.is_complete.into())
        .end()
}

/// Returns `text` for a person at a terminal, where no program will read it.
pub fn removed_from(text: &str) -> String {
    let lines = text.split_inclusive('\n');
    lines.filter(|line| !line.starts_with(MARKER)).collect()
}
