//! The command's formats for a list of findings.

use protocol::finding::text::{count, printable};
use protocol::finding::{Finding, Id, Level, When};
use protocol::policy::Decision;
use protocol::report::{Refused, for_user, refusal};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fmt::Write;

/// Scripts depend on this number. It rises only if a field changes its meaning.
pub const JSON_SCHEMA: u32 = 1;

/// The levels that are counted, with the worst first.
const PROBLEM_LEVELS: [Level; 3] = [Level::Fail, Level::Warn, Level::Unknown];

const BOLD_RED: &str = "1;31";
const BOLD_YELLOW: &str = "1;33";
const GREEN: &str = "32";
const DIM: &str = "2";

/// Formats the level for a column of its own.
pub fn badge(level: Level, colour: bool) -> String {
    let text = format!("{:7}", level.name().to_ascii_uppercase());
    if !colour {
        return text;
    }
    let style = match level {
        Level::Fail => BOLD_RED,
        Level::Warn | Level::Unknown => BOLD_YELLOW,
        Level::Ok => GREEN,
        Level::Skip => DIM,
    };
    format!("\x1b[{style}m{text}\x1b[0m")
}

/// Formats a line of a table, with the cause and the fix below it.
pub fn row(
    group: &str,
    badge: &str,
    message: &str,
    cause: Option<&str>,
    fix: Option<&str>,
) -> String {
    let mut text = format!("{group:9} {badge} {}\n", printable(message));
    if let Some(cause) = cause {
        let _ = writeln!(text, "{:17} cause: {}", "", printable(cause));
    }
    if let Some(fix) = fix {
        let _ = writeln!(text, "{:17} fix: {}", "", printable(fix));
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

/// Formats the findings by area, and sums up the problems in a last line.
pub fn table(findings: &[Finding], colour: bool) -> String {
    let mut text = String::new();
    for area in findings.chunk_by(|a, b| a.id.area() == b.id.area()) {
        for (index, finding) in area.iter().enumerate() {
            let group = if index == 0 {
                finding.id.area().name()
            } else {
                ""
            };
            text += &finding_row(group, finding, colour);
        }
    }
    let problems = findings.iter().filter(|finding| finding.level.is_problem());
    // Of equal ones, `max_by_key` takes the last, and we want the first.
    let Some(worst) = problems.clone().rev().max_by_key(|finding| finding.level) else {
        return text + "\nno problems found\n";
    };
    let tally = tally(problems.map(|finding| finding.level));
    format!(
        "{text}\n{tally}. For details, run `slurm-preflight explain {}`\n",
        worst.id
    )
}

/// Counts the problems, as in `1 FAIL, 2 WARNs`.
pub fn tally(levels: impl Iterator<Item = Level> + Clone) -> String {
    let mut counts = Vec::new();
    for level in PROBLEM_LEVELS {
        let number = levels.clone().filter(|other| *other == level).count();
        if number > 0 {
            counts.push(count(number, &level.name().to_ascii_uppercase()));
        }
    }
    counts.join(", ")
}

/// This line may become the reason that a node is drained for, so the worst problem comes first.
pub fn one_line(problems: &[Finding]) -> String {
    if problems.is_empty() {
        return "preflight: OK\n".into();
    }
    let mut problems: Vec<_> = problems.iter().collect();
    problems.sort_by_key(|finding| std::cmp::Reverse(finding.level));
    let parts: Vec<_> = problems.into_iter().map(in_brief).collect();
    format!("preflight: {}\n", printable(&parts.join("; ")))
}

fn in_brief(finding: &Finding) -> String {
    let level = finding.level.name().to_ascii_uppercase();
    let text = format!("{level} {}: {}", finding.id, finding.message);
    match &finding.cause {
        Some(cause) => format!("{text} ({cause})"),
        None => text,
    }
}

pub fn json(findings: &[Finding], when: When) -> Value {
    let mut entries = Vec::new();
    for finding in findings {
        entries.push(json!({
            "id": finding.id,
            "level": finding.level,
            "owner": finding.owner,
            "message": finding.message,
            "cause": finding.cause,
            "fix": finding.fix,
            "when": when,
        }));
    }
    json!({"schema": JSON_SCHEMA, "findings": entries})
}

/// No message becomes a label: its figures would start a new series at every run.
pub fn prometheus(findings: &[Finding]) -> String {
    let mut text = "# HELP slurm_preflight_problems How many findings have this level.\n\
        # TYPE slurm_preflight_problems gauge\n"
        .to_owned();
    for level in PROBLEM_LEVELS {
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

/// Formats all that one process has to say about a program that only it would start.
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
