//! Chooses the cause among the plugin's findings, and adds what followed it.

use crate::cause::Cause;
use crate::history::{History, RemarkKind};
use crate::state::State;
use protocol::finding::Id;

const MOST_LATER_FINDINGS: usize = 3;

/// Returns the run's first cause, or else `by_state`. What else happened is added to `notes`.
pub fn choose(
    run: &History,
    by_state: Option<Cause>,
    state: &State,
    notes: &mut Vec<String>,
) -> Option<Cause> {
    let Some(first) = run.first_cause() else {
        return by_state;
    };
    let mut cause = first.clone();
    if first.id == Some(Id::OomKill) {
        let hang = hang_after_a_kill(was_still(run), state);
        cause.details.extend(hang);
    }
    blame_the_nodes_if_at_fault(&mut cause);

    notes.extend(later_findings(run, first));
    if ends_for_another_reason(run, first, state)
        && let Some(end) = by_state
        && end.id != first.id
    {
        notes.push(format!("in the end, {}", end.message));
    }
    Some(cause)
}

/// Says whether the job showed no sign of life at its time limit.
fn was_still(run: &History) -> bool {
    let mut kinds = run.remarks.iter().map(|remark| &remark.kind);
    kinds.any(|kind| matches!(kind, RemarkKind::StillAtTimeLimit))
}

fn hang_after_a_kill(was_still: bool, state: &State) -> Option<String> {
    let hung = match (was_still, state) {
        (true, _) => "probably hung",
        (false, State::Timeout) => "may have hung",
        (false, _) => return None,
    };
    Some(format!(
        "after that kill it kept running, and {hung}, until its time limit; --oom-kill-step would have ended it"
    ))
}

/// The fix of a fault that was found before the start is for the admins, so the user needs one too.
fn blame_the_nodes_if_at_fault(cause: &mut Cause) {
    if !cause.is_the_nodes_fault || cause.nodes.is_empty() {
        return;
    }
    let nodes = cause.nodes.clone();
    let Some(fix) = &mut cause.fix else {
        return;
    };
    fix.excludes_the_nodes = true;
    // The fixes of these already say that the nodes are to be left out.
    let names_the_nodes = [
        Id::OomKill,
        Id::GpuError,
        Id::NodeDiffers,
        Id::RdmaUnreachable,
    ];
    if cause.id.is_some_and(|id| names_the_nodes.contains(&id)) {
        return;
    }
    fix.text = format!(
        "submit the job again with --exclude={}; {}",
        crate::shell::quote(&nodes),
        fix.text
    );
    cause
        .details
        .push(format!("this is a fault of {nodes}, and not of the job"));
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
fn ends_for_another_reason(run: &History, first: &Cause, state: &State) -> bool {
    match state {
        State::OutOfMemory => run
            .findings
            .iter()
            .all(|finding| finding.id != Some(Id::OomKill)),
        State::Timeout => first.id != Some(Id::OomKill) && !first.is_a_delay(),
        State::Cancelled => !first.was_fatal,
        State::Failed => !first.has_happened() && !first.was_fatal,
        State::Completed | State::Running | State::Completing => false,
        _ => true,
    }
}
