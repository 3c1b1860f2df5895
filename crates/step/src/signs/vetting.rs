//! What the watcher accepts of an inspection's answer.

use protocol::finding::{Area, Figure, Finding, Id};
use protocol::inspection::Answer;

const MOST_FINDINGS: usize = 16;
const MOST_LINES: usize = 4;
const LONGEST_FIGURE: usize = 256;
/// Only these figures reach the log. Any other name could pass for one of root's own fields.
const FIGURES: [&str; 10] = [
    "bytes", "packets", "port", "memlock", "size", "free", "cpus", "value", "nodes", "threads",
];

/// Keeps only what is safe for root to print and log.
///
/// The user can take control of an inspection, so its answer is only their word.
pub fn vet(mut answer: Answer) -> Answer {
    answer.findings.truncate(MOST_FINDINGS);
    answer.commands.truncate(MOST_FINDINGS);
    answer.suspicions.truncate(MOST_LINES);
    answer
        .suspicions
        .retain(|suspicion| matches!(suspicion.finding.id, Id::MpiBootstrap | Id::Rendezvous));
    for finding in &mut answer.findings {
        trim(finding);
    }
    for suspicion in &mut answer.suspicions {
        trim(&mut suspicion.finding);
    }
    if let Some(carried) = &mut answer.carried {
        trim(carried);
    }
    // Only the kernel's own word counts for the area `oom`.
    answer
        .findings
        .retain(|finding| finding.id.area() != Area::Oom && finding.level.is_problem());
    if let Some(carried) = &answer.carried
        && carried.level.is_problem()
    {
        answer.carried = None;
    }
    answer
}

fn trim(finding: &mut Finding) {
    finding.details.truncate(MOST_LINES);
    finding
        .figures
        .retain(|(name, figure)| may_be_logged(name, figure));
    finding.figures.truncate(MOST_LINES);
}

fn may_be_logged(name: &str, figure: &Figure) -> bool {
    if !FIGURES.contains(&name) {
        return false;
    }
    match figure {
        Figure::Number(_) => true,
        Figure::Text(text) => text.len() <= LONGEST_FIGURE,
    }
}
