//! Findings as text for a step's stderr, for slurmd's log and for a job's record.

pub mod comment;
pub mod fields;
pub mod hostlist;
pub mod logfmt;
mod need;
mod step_id;

use crate::finding::text::{list, printable};
use crate::finding::{Finding, Id};
use crate::memory::Need;
use std::fmt::Write;
pub use step_id::{StepId, StepName};

/// A finding as a step's user reads it.
pub fn for_user(finding: &Finding, hosts: &str) -> String {
    let level = finding.level.name().to_ascii_uppercase();
    let subject = if finding.level.is_problem() {
        finding.id.name()
    } else {
        finding.id.area().name()
    };
    let on = if hosts.is_empty() {
        String::new()
    } else {
        format!(" on {}", printable(hosts))
    };
    let mut text = format!(
        "preflight: {level} {subject}{on}: {}\n",
        printable(&finding.message)
    );
    for line in &finding.details {
        add_indented(&mut text, line);
    }
    if let Some(cause) = &finding.cause {
        add_indented(&mut text, &format!("cause: {cause}"));
    }
    if let Some(fix) = &finding.fix {
        add_indented(&mut text, &format!("fix: {fix}"));
    }
    text
}

/// A finding as it stands in a job's output: the words, and then the fields.
pub fn with_fields(finding: &Finding, step: &StepName, hosts: &str) -> String {
    for_user(finding, hosts) + &fields::of_finding(finding, step, hosts)
}

/// A measured need as it stands in a job's output.
pub fn need(need: &Need, step: &StepName) -> String {
    let words = printable(&need.words(step));
    format!("preflight: {words}\n{}", fields::of_need(need, step))
}

fn add_indented(text: &mut String, line: &str) {
    let _ = writeln!(text, "preflight:   {}", printable(line));
}

/// How far a refusal is known to reach.
#[derive(Clone, Copy, Debug)]
pub enum Refused<'a> {
    /// No task has started anywhere.
    Everywhere,
    /// These nodes of a larger step have refused, and its other nodes may not have waited.
    On(&'a str),
}

/// The last line of a refusal. `skip_option` is `None` where the site forbids skipping.
pub fn refusal(subject: &str, refused: Refused, ids: &[Id], skip_option: Option<&str>) -> String {
    let fate = match refused {
        Refused::Everywhere => "was not started".into(),
        Refused::On(nodes) => format!(
            "is refused on {} and is being ended; tasks may already have started on other nodes",
            printable(nodes)
        ),
    };
    let names = list(ids).replace(' ', "");
    let skip = match skip_option {
        Some(option) => format!("To start anyway, add {option}={names}. "),
        None => String::new(),
    };
    let first = ids.first().map_or("", |id| id.name());
    format!(
        "preflight: {subject} {fate}. {skip}For details, run `slurm-preflight explain {first}`\n"
    )
}

/// The refusal of a step as it stands in a job's output.
pub fn refusal_with_fields(
    step: &StepName,
    refused: Refused,
    ids: &[Id],
    skip_option: Option<&str>,
) -> String {
    let fields = fields::Line::new(fields::REFUSED, step).ids(ids).end();
    refusal(&format!("step {step}"), refused, ids, skip_option) + &fields
}
