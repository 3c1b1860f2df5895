//! Chooses the cause among the plugin's findings, and adds what followed it.

use crate::cause::{Cause, Fix};
use crate::history::History;
use crate::remark::{Aftermath, Remark, RemarkKind};
use crate::sentences;
use crate::state::State;
use protocol::finding::Id;

const MOST_LATER_FINDINGS: usize = 3;
const HUNG_OR_COMPUTING: &str = "it may have hung, or only computed. Run it again with --preflight-stall=20m, and use gdb or py-spy when the warning appears. If it was computing, raise --time";
/// Only these findings can be the fault of a single node.
const FAULTS_OF_A_NODE: [Id; 8] = [
    Id::ShmMissing,
    Id::ShmUnwritable,
    Id::ShmSmall,
    Id::GpuMissing,
    Id::GpuDriver,
    Id::RdmaMissing,
    Id::RdmaDenied,
    Id::RdmaPortDown,
];

/// This says whether a step hung after its first fault.
#[derive(Clone, Copy, PartialEq)]
enum Hang {
    NoSign,
    /// The step kept running.
    Possible,
    /// The step showed no sign of life at the time limit.
    Probable,
}

/// Returns the run's first cause, or else `by_state`. What else happened is added to `notes`.
pub fn choose(
    run: &History,
    by_state: Option<Cause>,
    state: &State,
    notes: &mut Vec<String>,
) -> Option<Cause> {
    let stillness = stillness(run, state);
    let Some(first) = run.first_cause() else {
        return stillness.or(by_state);
    };
    let sequels = sequels(run, first);
    let hang = if stillness.is_some() {
        Hang::Probable
    } else if sequels.iter().any(|sequel| sequel.aftermath.kept_running) {
        Hang::Possible
    } else {
        Hang::NoSign
    };

    let mut cause = first.clone();
    for sequel in &sequels {
        add_sequel(&mut cause, sequel);
    }
    if first.id == Some(Id::OomKill) {
        cause.details.extend(hang_after_a_kill(hang, state));
    }
    blame_the_nodes_if_at_fault(&mut cause);

    notes.extend(later_findings(run, first));
    if ends_for_another_reason(run, first, state, hang)
        && let Some(end) = by_state
    {
        notes.push(format!("in the end, {}", end.message));
    }
    Some(cause)
}

/// Returns a cause if the job showed no sign of life at its time limit.
fn stillness(run: &History, state: &State) -> Option<Cause> {
    if !matches!(state, State::Timeout | State::Forgotten) {
        return None;
    }
    for remark in run.remarks.iter().rev() {
        if let RemarkKind::StillAtTimeLimit { observation } = &remark.kind {
            return Some(Cause {
                step: remark.step.clone(),
                ..Cause::plain(observation, Some(Fix::plain(HUNG_OR_COMPUTING)))
            });
        }
    }
    None
}

/// A sequel is a line that tells what the step did after the first cause.
struct Sequel<'a> {
    text: &'a str,
    aftermath: &'a Aftermath,
}

fn sequels<'a>(run: &'a History, first: &Cause) -> Vec<Sequel<'a>> {
    let mut sequels = Vec::new();
    for Remark {
        step, text, kind, ..
    } in &run.remarks
    {
        let RemarkKind::Aftermath(aftermath) = kind else {
            continue;
        };
        if *step == first.step && (first.id == Some(Id::TaskFailed) || aftermath.follows_a_kill) {
            sequels.push(Sequel { text, aftermath });
        }
    }
    sequels
}

fn add_sequel(cause: &mut Cause, sequel: &Sequel) {
    let text = sequel.text;
    if cause.id != Some(Id::TaskFailed) && !sequel.aftermath.results_may_be_incomplete {
        return;
    }
    if sequel.aftermath.lacks_advice {
        cause.details.push(format!(
            "{text}; srun --kill-on-bad-exit would have ended it"
        ));
    } else {
        cause.details.push(text.into());
    }
}

fn hang_after_a_kill(hang: Hang, state: &State) -> Option<String> {
    let hung = match (hang, state) {
        (Hang::Probable, _) => "probably hung",
        (Hang::Possible, State::Timeout) => "may have hung",
        _ => return None,
    };
    Some(format!(
        "after that kill it kept running, and {hung}, until its time limit; --oom-kill-step would have ended it"
    ))
}

/// The output does not name a finding's owner, but the fix of a node's fault is the admins'.
fn blame_the_nodes_if_at_fault(cause: &mut Cause) {
    let Some(fix) = &cause.fix else {
        return;
    };
    let can_be_a_nodes = cause.id.is_some_and(|id| FAULTS_OF_A_NODE.contains(&id));
    let nodes = &cause.nodes;
    if !can_be_a_nodes || nodes.is_empty() || !fix.is_for_admins {
        return;
    }
    let advice = format!(
        "submit the job again with --exclude='{nodes}'; {}",
        fix.text
    );
    cause
        .details
        .push(format!("this is a fault of {nodes}, and not of the job"));
    cause.fix = Some(sentences::fix(&advice));
}

fn later_findings(run: &History, first: &Cause) -> Vec<String> {
    let is_a_repeat = |other: &Cause| other.id == first.id && other.step == first.step;
    let later = run
        .findings
        .iter()
        .filter(|other| other.has_happened() && !is_a_repeat(other));
    later
        .take(MOST_LATER_FINDINGS)
        .map(|other| format!("it also had {}", other.summary_with_fix()))
        .collect()
}

/// Says whether Slurm's state tells of something that the findings do not account for.
fn ends_for_another_reason(run: &History, first: &Cause, state: &State, hang: Hang) -> bool {
    match state {
        State::OutOfMemory => run
            .findings
            .iter()
            .all(|finding| finding.id != Some(Id::OomKill)),
        State::Timeout => hang == Hang::NoSign && !first.is_a_delay(),
        State::Cancelled => !first.was_fatal,
        State::Failed => !first.has_happened() && !first.was_fatal,
        State::Completed | State::Running | State::Completing => false,
        _ => true,
    }
}
