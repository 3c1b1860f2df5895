//! The lines in slurmd's log. `docs/reference.md` gives the format.

use super::step_id::{StepId, StepName};
use crate::finding::text::printable;
use crate::finding::{Figure, Finding, When};
use std::fmt::{self, Write};

/// Each of our lines starts with this, in the log and in a job's comment.
pub const MARKER: &str = "preflight: event=";

/// Whose step it is, and where.
#[derive(Clone, Debug)]
pub struct Origin {
    pub step: StepId,
    /// The name of a task of an array, as in `4182_7`. Its user can forge that, so it is only for finding lines.
    pub array_task: Option<String>,
    pub uid: u32,
    pub node: String,
}

impl Origin {
    /// Returns the job's name as the user knows it: `4182`, or `4182_7`.
    pub fn job_name(&self) -> String {
        self.step_name().job_name()
    }

    pub fn step_name(&self) -> StepName {
        StepName {
            id: self.step,
            array_task: self.array_task.clone(),
        }
    }
}

/// The step, as in `4182.0` or `4182_7.batch`.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.step_name().fmt(f)
    }
}

/// Returns the line of the log for one event.
///
/// `msg` comes last and is always quoted, so that a reader can tell a line that was cut off.
pub fn line(event: &str, when: When, origin: &Origin, finding: &Finding) -> String {
    let Origin {
        step,
        array_task,
        uid,
        node,
    } = origin;
    let mut line = format!(
        "{MARKER}{event} level={} id={} job={} step={} uid={uid} owner={}",
        finding.level.name(),
        finding.id,
        step.job,
        step.step_name(),
        finding.owner.name(),
    );
    add_field(&mut line, "node", node);
    if let Some(task) = array_task {
        add_field(&mut line, "array", task);
    }
    for (key, figure) in &finding.figures {
        add_figure(&mut line, key, figure);
    }
    add_field(&mut line, "when", when.name());
    if let Some(cause) = &finding.cause {
        add_field(&mut line, "cause", cause);
    }
    let _ = write!(line, " msg={}", quote(&finding.message));
    line
}

pub(super) fn add_figure(line: &mut String, key: &str, figure: &Figure) {
    match figure {
        Figure::Number(number) => _ = write!(line, " {key}={number}"),
        Figure::Text(text) => add_field(line, key, text),
    }
}

pub(super) fn add_field(line: &mut String, key: &str, value: &str) {
    let value = if needs_quotes(value) {
        quote(value)
    } else {
        value.into()
    };
    let _ = write!(line, " {key}={value}");
}

fn needs_quotes(value: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.,:".contains(&byte);
    value.is_empty() || !value.bytes().all(is_plain)
}

fn quote(text: &str) -> String {
    let escaped = printable(text).replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{escaped}\"")
}
