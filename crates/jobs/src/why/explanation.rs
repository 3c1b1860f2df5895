//! The answer about one job, and how it is shown.

use super::pending::Pending;
use crate::cause::{Cause, Fix, MoreMemory};
use crate::clock;
use crate::errors::Quote;
use crate::record::Record;
use crate::state::State;
use jiff::tz::TimeZone;
use protocol::finding::text::printable;
use serde::Serialize;
use step::exit::Status;

/// An explanation is all that `why` says about one job or step.
#[derive(Debug, Serialize)]
pub struct Explanation {
    pub job: String,
    pub name: String,
    pub state: State,
    pub nodes: String,
    #[serde(skip)]
    pub headline: String,
    pub ended_badly: bool,
    pub cause: Option<Cause>,
    /// This is the program's own error.
    pub error: Option<Quote>,
    /// Tasks with the same error have the same line here, but for its paths and numbers.
    #[serde(skip)]
    pub main_line_of_error: Option<String>,
    /// The last lines of each file are shown if no error explains the job's end.
    pub endings: Vec<Quote>,
    pub pending: Option<Pending>,
    pub notes: Vec<String>,
    /// Our lines were looked for in this file.
    pub output: Option<String>,
    /// There was no time to look at the output.
    #[serde(skip)]
    pub is_unread: bool,
    /// The plugin has warned of something, which the notes have.
    #[serde(skip)]
    pub has_warnings: bool,
    #[serde(flatten)]
    pub figures: Figures,
}

/// These are the numbers behind the sentences. Sizes are in bytes, and times in seconds.
#[derive(Debug, Serialize)]
pub struct Figures {
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub end: Option<u64>,
    pub elapsed: Option<u64>,
    pub time_limit: Option<u64>,
    pub cpu_time: Option<f64>,
    pub memory_limit: Option<u64>,
    /// These three are what the fix asks for.
    pub next_memory_option: Option<&'static str>,
    pub next_memory: Option<u64>,
    pub next_time_limit: Option<u64>,
}

impl Figures {
    pub fn of(job: &Record, status: Option<Status>, fix: Option<&Fix>) -> Self {
        let request = fix.and_then(|fix| fix.job_memory).map(|more| more.request);
        let has_ended = !matches!(
            job.outcome.state,
            State::Pending | State::Running | State::Suspended
        );
        let mut figures = Self {
            exit_code: None,
            signal: None,
            end: None,
            elapsed: job.elapsed,
            time_limit: job.time_limit,
            cpu_time: job.cpu_seconds(),
            memory_limit: job.memory_limit(),
            next_memory_option: request.map(|request| request.per.option()),
            next_memory: request.map(|request| request.bytes),
            next_time_limit: fix.and_then(|fix| fix.time),
        };
        if has_ended {
            figures.end = job.end;
            figures.signal = status.and_then(Status::signal);
            if let Some(Status::Code(code)) = status {
                figures.exit_code = Some(code);
            }
        }
        figures
    }
}

/// This keeps an explanation together with the record that it is about.
pub struct Explained<'a> {
    pub job: &'a Record,
    pub explanation: Explanation,
}

impl Explanation {
    pub fn text(&self, zone: &TimeZone) -> String {
        let mut lines = vec![self.headline.clone()];
        if let Some(pending) = &self.pending {
            lines.extend(pending_lines(pending, zone));
        } else if let Some(cause) = &self.cause {
            lines.push(format!("  cause: {}", cause.summary()));
            lines.extend(cause.details.iter().map(|detail| format!("    {detail}")));
        } else if !self.has_warnings {
            lines.push("  nothing is known to have gone wrong".into());
        }
        lines.extend(self.quoted_lines());
        if let Some(fix) = self.fix() {
            lines.push(format!("  fix: {}", fix.text));
        }
        for note in &self.notes {
            lines.push(format!("  note: {note}"));
        }
        lines.extend(self.where_to_read_on());
        printable_text(&lines)
    }

    fn quoted_lines(&self) -> Vec<String> {
        let indented = |quote: &Quote| {
            quote
                .text_lines()
                .into_iter()
                .map(|line| format!("    {line}"))
        };
        let mut lines: Vec<String> = self.error.iter().flat_map(indented).collect();
        if self.endings.is_empty() {
            return lines;
        }
        if self.error.is_some() {
            lines.push("  that error is far from the end of its output, which is:".into());
        } else {
            lines.push("  no error was found in its output, which ends with:".into());
        }
        lines.extend(self.endings.iter().flat_map(indented));
        lines
    }

    fn where_to_read_on(&self) -> Option<String> {
        let cause = self.cause.as_ref()?;
        let file = self.error.as_ref().map(|quote| &quote.file);
        match (file.or(self.output.as_ref()), cause.id) {
            (Some(path), Some(id)) => Some(format!(
                "  for details, read {path}, or run `slurm-preflight explain {id}`"
            )),
            (None, Some(id)) => Some(format!("  for details, run `slurm-preflight explain {id}`")),
            (Some(path), None) if file.is_some() || !self.endings.is_empty() => {
                Some(format!("  for details, read {path}"))
            }
            (_, None) => None,
        }
    }

    /// Returns the cause on one line, with the program's own error if that has no name.
    pub fn summary(&self) -> String {
        if let Some(pending) = &self.pending {
            return pending.summary();
        }
        match (&self.cause, &self.main_line_of_error) {
            (Some(cause), Some(line)) if cause.id.is_none() => line.trim().into(),
            (Some(cause), _) => cause.summary(),
            (None, _) => String::new(),
        }
    }

    pub(super) fn fix(&self) -> Option<&Fix> {
        self.cause.as_ref()?.fix.as_ref()
    }

    /// Returns the memory that the fix tells the job to ask for.
    pub(super) fn more_memory(&self) -> Option<MoreMemory> {
        self.fix()?.job_memory
    }
}

fn pending_lines(pending: &Pending, zone: &TimeZone) -> Vec<String> {
    let mut lines = vec![format!("  reason: {}", pending.summary())];
    if let Some(start) = pending.expected_start {
        lines.push(format!(
            "  Slurm expects it to start at {}",
            clock::date(start, zone)
        ));
    }
    if let Some(fix) = &pending.fix {
        lines.push(format!("  fix: {fix}"));
    }
    lines
}

/// Joins lines for a terminal. They quote the job's own text, which may hold control characters.
pub fn printable_text(lines: &[String]) -> String {
    lines.iter().map(|line| printable(line) + "\n").collect()
}
