//! The command's formats for a list of findings.

use protocol::finding::text::{count, printable};
use protocol::finding::{Finding, Id, Level, When};
use protocol::policy::Decision;
use protocol::report::{Refused, for_user, refusal};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fmt::Write;

/// Scripts depend on it. It rises only if a field changes its meaning.
pub const JSON_SCHEMA: u32 = 1;

/// The level in a column of its own.
pub fn badge(level: Level, colour: bool) -> String {
    let text = format!("{:7}", level.name().to_ascii_uppercase());
    let code = match level {
        Level::Fail => "1;31",
        Level::Warn | Level::Unknown => "1;33",
        Level::Ok => "32",
        Level::Skip => "2",
    };
    if colour {
        format!("\x1b[{code}m{text}\x1b[0m")
    } else {
        text
    }
}

/// A line of a table, with the cause and the fix below it.
pub fn row(
    group: &str,
    badge: &str,
    message: &str,
    cause: Option<&str>,
    fix: Option<&str>,
) -> String {
    let mut text = format!("{group:9} {badge} {}\n", printable(message));
    for (label, more) in [("cause", cause), ("fix", fix)] {
        more.iter()
            .for_each(|more| _ = writeln!(text, "{:17} {label}: {}", "", printable(more)));
    }
    text
}

pub fn finding_row(group: &str, finding: &Finding, colour: bool) -> String {
    let id = if finding.level.is_problem() {
        format!("{}: ", finding.id)
    } else {
        String::new()
    };
    let message = id + &finding.message;
    row(
        group,
        &badge(finding.level, colour),
        &message,
        finding.cause.as_deref(),
        finding.fix.as_deref(),
    )
}

pub fn table(findings: &[Finding], colour: bool) -> String {
    let mut text = String::new();
    for area in findings.chunk_by(|a, b| a.id.area() == b.id.area()) {
        for (index, finding) in area.iter().enumerate() {
            text += &finding_row(
                if index == 0 { finding.id.area() } else { "" },
                finding,
                colour,
            );
        }
    }
    let problems = || findings.iter().filter(|finding| finding.level.is_problem());
    match problems().rev().max_by_key(|finding| finding.level) {
        None => text + "\nno problems found\n",
        Some(worst) => {
            let tally = tally(problems().map(|finding| finding.level));
            format!(
                "{text}\n{tally}. For details, run `slurm-preflight explain {}`\n",
                worst.id
            )
        }
    }
}

/// `1 FAIL, 2 WARNs`.
pub fn tally(levels: impl Iterator<Item = Level> + Clone) -> String {
    let counts = [Level::Fail, Level::Warn, Level::Unknown]
        .into_iter()
        .filter_map(|level| {
            let number = levels.clone().filter(|other| *other == level).count();
            (number > 0).then(|| count(number, &level.name().to_ascii_uppercase()))
        });
    counts.collect::<Vec<_>>().join(", ")
}

/// Fit to be the reason that a node is drained for, so the worst comes first.
pub fn one_line(problems: &[Finding]) -> String {
    let mut problems: Vec<_> = problems.iter().collect();
    problems.sort_by_key(|finding| std::cmp::Reverse(finding.level));
    let parts = problems.iter().map(|finding| {
        let cause = finding
            .cause
            .as_ref()
            .map_or(String::new(), |cause| format!(" ({cause})"));
        format!(
            "{} {}: {}{cause}",
            finding.level.name().to_ascii_uppercase(),
            finding.id,
            finding.message
        )
    });
    let line = if problems.is_empty() {
        "OK".into()
    } else {
        parts.collect::<Vec<_>>().join("; ")
    };
    format!("preflight: {}\n", printable(&line))
}

pub fn json(findings: &[Finding], when: When) -> Value {
    let findings = findings.iter().map(|Finding { id, level, owner, message, cause, fix, .. }| {
        json!({"id": id, "level": level, "owner": owner, "message": message, "cause": cause, "fix": fix, "when": when})
    });
    json!({"schema": JSON_SCHEMA, "findings": findings.collect::<Vec<_>>()})
}

/// No message becomes a label: its figures would start a new series at every run.
pub fn prometheus(findings: &[Finding]) -> String {
    let mut text = "# HELP slurm_preflight_problems How many findings have this level.\n\
        # TYPE slurm_preflight_problems gauge\n"
        .to_owned();
    for level in [Level::Fail, Level::Warn, Level::Unknown] {
        let number = findings
            .iter()
            .filter(|finding| finding.level == level)
            .count();
        let _ = writeln!(
            text,
            "slurm_preflight_problems{{level=\"{}\"}} {number}",
            level.name()
        );
    }
    text += "# HELP slurm_preflight_finding A problem that is present.\n\
        # TYPE slurm_preflight_finding gauge\n";
    let problems = findings.iter().filter(|finding| finding.level.is_problem());
    let series: BTreeSet<(Id, _, _)> = problems
        .map(|finding| (finding.id, finding.level.name(), finding.owner.name()))
        .collect();
    for (id, level, owner) in series {
        let _ = writeln!(
            text,
            "slurm_preflight_finding{{id=\"{id}\",level=\"{level}\",owner=\"{owner}\"}} 1"
        );
    }
    text
}

/// All that one process has to say about a program that only it would start.
pub fn verdict(
    decision: &Decision,
    host: &str,
    subject: &str,
    skip_option: Option<&str>,
) -> String {
    let mut text: String = decision
        .shown
        .iter()
        .map(|finding| for_user(finding, host))
        .collect();
    if !decision.refuses_for.is_empty() {
        text += &refusal(
            subject,
            Refused::Everywhere,
            &decision.refused_ids(),
            skip_option,
        );
    }
    text
}
