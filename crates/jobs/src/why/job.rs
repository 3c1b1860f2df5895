//! Joins what Slurm and the output say about one job.

use super::explanation::Explanation;
use super::from_comment::{self, CommentedCause};
use super::{earlier_run, from_findings, from_own_limit, from_state};
use crate::cause::Cause;
use crate::evidence::Evidence;
use crate::history::{History, RemarkKind};
use crate::record::{Outcome, Record, Step};
use crate::state::State;

const MOST_WARNINGS: usize = 3;
const MOST_REMARKS: usize = 4;
/// A predicted fault of another area makes a job fail, and not slow.
const AREAS_THAT_CAN_HANG: [&str; 4] = ["rdma", "net", "mpi", "step"];

/// `step` is the name of the only step that is asked about.
pub fn explain(job: &Record, step: Option<&str>, mut evidence: Evidence) -> Explanation {
    let outcome = job.outcome_of(step);
    let commented = from_comment::causes(&job.admin_comment, &job.id);
    let mut run = std::mem::take(&mut evidence.latest_run);
    if run.findings.is_empty() {
        run.findings = causes_of_run(&commented, job.restarts);
    }
    let set_aside = narrow_down(&mut run, job, step, &outcome.state);

    let mut notes = Vec::new();
    let mut bad_step = None;
    match step {
        Some(name) => notes.extend(note_on_an_unknown_step(job, name)),
        None => bad_step = job.first_bad_step(),
    }
    // If the script itself has ended as the job has, a note would only repeat the headline.
    if let Some(bad) = bad_step
        && (bad.name != "batch" || bad.outcome.state != outcome.state)
    {
        notes.push(format!(
            "the first step to end badly was {}",
            step_words(job, bad)
        ));
    }

    let by_state = cause_without_findings(job, most_telling(outcome, bad_step), &evidence);
    let cause = from_findings::choose(&run, by_state, &outcome.state, &mut notes);
    let is_vague = cause.as_ref().is_some_and(|cause| cause.id.is_none());
    if is_vague && matches!(outcome.state, State::Failed | State::Timeout) {
        for warning in set_aside.iter().chain(&run.findings).take(MOST_WARNINGS) {
            notes.push(format!("it was warned of {}", warning.summary_with_fix()));
        }
    }
    if step.is_none() {
        notes.extend(earlier_run::note(
            job,
            evidence.earlier_run.as_ref(),
            &commented,
        ));
    }
    notes.extend(remarks_to_show(run, cause.as_ref()));
    if cause.is_some() || outcome.state == State::Forgotten {
        notes.extend(evidence.notes);
    }
    Explanation {
        job: job.id.clone(),
        state: outcome.state.clone(),
        nodes: outcome.nodes.clone(),
        headline: headline(job, step),
        ended_badly: cause.is_some(),
        cause,
        notes,
        output: evidence.path,
    }
}

/// Returns the last of the plugin's other lines, as they stand.
fn remarks_to_show(run: History, cause: Option<&Cause>) -> Vec<String> {
    let mut texts = Vec::new();
    for remark in run.remarks {
        let is_the_cause = cause.is_some_and(|cause| cause.message == remark.text);
        if !is_the_cause && !matches!(remark.kind, RemarkKind::Understood) {
            texts.push(remark.text);
        }
    }
    texts.split_off(texts.len().saturating_sub(MOST_REMARKS))
}

fn headline(job: &Record, step: Option<&str>) -> String {
    match step.and_then(|name| job.step(name)) {
        Some(step) => step_words(job, step),
        None => format!("job {}: {}", job.id, job.outcome.words()),
    }
}

fn step_words(job: &Record, step: &Step) -> String {
    format!("step {}.{}: {}", job.id, step.name, step.outcome.words())
}

fn note_on_an_unknown_step(job: &Record, name: &str) -> Option<String> {
    if job.step(name).is_some() {
        return None;
    }
    Some(format!(
        "sacct has no record of step {name}, so this is the state of its job"
    ))
}

fn causes_of_run(commented: &[CommentedCause], run: u32) -> Vec<Cause> {
    let of_run = commented.iter().filter(|line| line.run == run);
    of_run.map(|line| line.cause.clone()).collect()
}

/// Leaves in `run` only the lines about `step`, and the findings that may explain `state`.
/// Returns the other findings, except for those of other steps.
fn narrow_down(run: &mut History, job: &Record, step: Option<&str>, state: &State) -> Vec<Cause> {
    let is_asked_about =
        |named: Option<&str>| step.is_none() || named.and_then(|named| job.own_step(named)) == step;
    run.remarks
        .retain(|remark| is_asked_about(remark.step.as_deref()));
    let mut set_aside = Vec::new();
    for finding in std::mem::take(&mut run.findings) {
        let is_wanted = is_asked_about(finding.step.as_deref());
        if is_wanted && may_explain(&finding, state) {
            run.findings.push(finding);
        } else if is_wanted || finding.step.is_none() {
            set_aside.push(finding);
        }
    }
    set_aside
}

/// A fault that was only predicted says nothing about a job that has not failed, and a delay nothing about a failure.
fn may_explain(finding: &Cause, state: &State) -> bool {
    let Some(id) = finding.id else {
        return true;
    };
    if finding.was_fatal || finding.has_happened() {
        return true;
    }
    match state {
        State::Failed => !finding.is_a_delay(),
        State::Timeout => finding.is_a_delay() || AREAS_THAT_CAN_HANG.contains(&id.area()),
        State::Forgotten => true,
        State::Running | State::Cancelled => finding.is_a_delay(),
        _ => false,
    }
}

/// Chooses between the outcome that was asked about and that of the first bad step.
fn most_telling<'a>(outcome: &'a Outcome, bad_step: Option<&'a Step>) -> &'a Outcome {
    // A script that goes on after a bad step may end in any of these ways.
    let says_little = matches!(
        outcome.state,
        State::Completed | State::Running | State::Failed
    );
    if says_little && let Some(step) = bad_step {
        return &step.outcome;
    }
    outcome
}

fn cause_without_findings(job: &Record, outcome: &Outcome, evidence: &Evidence) -> Option<Cause> {
    if let Some(limit) = &evidence.own_limit {
        return Some(from_own_limit::cause(limit));
    }
    from_state::cause(outcome, job, evidence)
}
