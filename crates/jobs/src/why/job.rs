//! Joins what Slurm and the output say about one job.

use super::explanation::{Explanation, Figures};
use super::from_comment::{self, CommentedCause};
use super::{
    earlier_run, from_findings, from_output_path, from_script, from_state, from_text, pending,
};
use crate::cause::Cause;
use crate::errors::ProgramError;
use crate::evidence::Evidence;
use crate::history::{History, RemarkKind};
use crate::record::{Outcome, Record, Step};
use crate::state::State;
use protocol::finding::text::{excerpt, span};
use protocol::finding::{Area, Id, Level};
use std::time::Duration;

const MOST_WARNINGS: usize = 3;
const MOST_REMARKS: usize = 4;
/// A predicted fault of another area makes a job fail, and not slow.
const AREAS_THAT_CAN_HANG: [Area; 6] = [
    Area::Memlock,
    Area::Gpu,
    Area::Rdma,
    Area::Net,
    Area::Mpi,
    Area::Step,
];

/// `step` is the name of the only step that is asked about.
pub fn explain(job: &Record, step: Option<&str>, mut evidence: Evidence) -> Explanation {
    let outcome = job.outcome_of(step);
    let commented = from_comment::causes(&job.admin_comment, &job.id);
    let mut run = std::mem::take(&mut evidence.latest_run);
    if run.findings.is_empty() {
        run.findings = causes_of_run(&commented, job.restarts);
    }
    let mut warnings = narrow_down(&mut run, job, step, &outcome.state);
    if step.is_some() && !outcome.state.is_bad() {
        // The output's errors may be those of any other step.
        evidence.error = None;
    }

    let mut notes = Vec::new();
    let bad_step = note_on_steps(job, step, &mut notes);
    let telling = most_telling(outcome, bad_step);
    let mut error = from_text::relevant_error(job, telling, &evidence);
    let without_findings = cause_without_findings(job, telling, error, &evidence);
    let mut cause = from_findings::choose(&run, without_findings, &outcome.state, &mut notes);
    let is_ours = run.first_cause().is_some();
    if is_ours {
        error = error.filter(|error| adds_to_our_report(error, cause.as_ref()));
        let named = error.and_then(from_text::named_cause);
        notes.extend(named.map(|named| format!("that error means {}", named.summary_with_fix())));
    } else {
        notes.extend(from_text::note(error, &evidence));
    }
    if let Some(deeper) = cause
        .as_ref()
        .and_then(|cause| from_script::behind(cause, job))
    {
        cause = Some(deeper);
    }

    warnings.append(&mut run.findings);
    add_ignored_directive(&mut warnings, job);
    let warnings = notes_on_warnings(&warnings, cause.as_ref(), is_ours);
    let has_warnings = !warnings.is_empty();
    notes.extend(warnings);
    if step.is_none() {
        notes.extend(earlier_run::note(
            job,
            evidence.earlier_run.as_ref(),
            &commented,
        ));
    }
    notes.extend(remarks_to_show(run));
    if cause.is_some() || job.is_forgotten {
        notes.extend(evidence.notes.iter().cloned());
    }

    let mut endings = Vec::new();
    if !is_ours && lacks_an_explanation(telling, cause.as_ref(), error) {
        endings.clone_from(&evidence.endings);
        if endings.is_empty() && evidence.is_whole && evidence.error.is_none() {
            notes.push("the program has printed nothing".into());
        }
    }
    let mut pending = None;
    if outcome.state == State::Pending {
        pending = Some(pending::of(job));
        cause = None;
    }
    Explanation {
        job: job.id.clone(),
        name: job.name.clone(),
        state: outcome.state.clone(),
        nodes: outcome.nodes.clone(),
        headline: headline(job, step, &evidence),
        ended_badly: cause
            .as_ref()
            .is_some_and(|cause| is_a_bad_end(cause, telling, is_ours)),
        figures: Figures::of(
            job,
            outcome.status,
            cause.as_ref().and_then(|cause| cause.fix.as_ref()),
        ),
        cause,
        error: error.map(|error| error.quote.clone()),
        main_line_of_error: error.map(|error| error.main_line.clone()),
        endings,
        pending,
        notes,
        has_warnings,
        is_unread: evidence.is_unread,
        output: evidence.path.clone(),
    }
}

/// Returns the first bad step, if the whole job is asked about.
fn note_on_steps<'a>(
    job: &'a Record,
    step: Option<&str>,
    notes: &mut Vec<String>,
) -> Option<&'a Step> {
    if let Some(name) = step {
        notes.extend(note_on_an_unknown_step(job, name));
        return None;
    }
    let bad = job.first_bad_step()?;
    // The script is no step to its user, and the cause already says what has happened to it.
    if bad.name != "batch" {
        notes.push(format!(
            "the first step to end badly was {}",
            step_words(job, bad)
        ));
        if job.outcome.state == State::Completed {
            notes.push("the script went on after that step, and exited with 0; `set -e` would have stopped it".into());
        }
    }
    Some(bad)
}

/// Our report of a kill says all, and so does that of a refusal.
fn adds_to_our_report(error: &ProgramError, cause: Option<&Cause>) -> bool {
    let says_all = cause.is_some_and(|cause| cause.id == Some(Id::OomKill) || cause.was_fatal);
    !says_all && !error.is_a_kill()
}

/// Says whether the user still has to look at the end of the output.
fn lacks_an_explanation(
    outcome: &Outcome,
    cause: Option<&Cause>,
    error: Option<&ProgramError>,
) -> bool {
    let has_a_name = cause.is_some_and(|cause| cause.id.is_some());
    let is_in_doubt = matches!(
        outcome.state,
        State::Failed | State::Timeout | State::Forgotten
    );
    is_in_doubt && !has_a_name && error.is_none_or(ProgramError::is_far_from_the_end)
}

/// A job that has completed in spite of a report of ours has not ended badly, unless harm was seen.
fn is_a_bad_end(cause: &Cause, outcome: &Outcome, is_ours: bool) -> bool {
    let has_wrong_results = cause.id == Some(Id::MpiBootstrap);
    outcome.state.is_bad()
        || !is_ours
        || cause.has_happened()
        || cause.was_fatal
        || has_wrong_results
}

fn add_ignored_directive(warnings: &mut Vec<Cause>, job: &Record) {
    if warnings
        .iter()
        .all(|warning| warning.id != Some(Id::SbatchIgnored))
    {
        warnings.extend(from_script::ignored_directive(job, None));
    }
}

/// Beside a report of ours that is the cause, other warnings would only distract.
fn notes_on_warnings(warnings: &[Cause], cause: Option<&Cause>, is_ours: bool) -> Vec<String> {
    if is_ours {
        return Vec::new();
    }
    let is_the_cause = |warning: &Cause| cause.is_some_and(|cause| cause.id == warning.id);
    let others = warnings.iter().filter(|warning| !is_the_cause(warning));
    let words = |warning: &Cause| {
        if warning.has_happened() {
            return format!("while it was being ended, it had {}", warning.summary());
        }
        format!("it was warned of {}", warning.summary_with_fix())
    };
    others.take(MOST_WARNINGS).map(words).collect()
}

/// Returns the last of the plugin's other lines, as they stand.
fn remarks_to_show(run: History) -> Vec<String> {
    let mut texts = Vec::new();
    for remark in run.remarks {
        if !matches!(remark.kind, RemarkKind::Understood) {
            texts.push(remark.text);
        }
    }
    texts.split_off(texts.len().saturating_sub(MOST_REMARKS))
}

fn headline(job: &Record, step: Option<&str>, evidence: &Evidence) -> String {
    if let Some(step) = step.and_then(|name| job.step(name)) {
        return step_words(job, step);
    }
    let mut subject = format!("job {}", job.id);
    if job.id.is_empty() {
        subject = format!(
            "the job of {}",
            evidence.path.as_deref().unwrap_or("that output")
        );
    } else if !job.name.is_empty() {
        subject += &format!(" ({})", excerpt(&job.name));
    }
    if job.outcome.state == State::Forgotten {
        return format!("{subject}: only its output is known, and not how it has ended");
    }
    let mut line = format!("{subject}: {}", job.outcome.words());
    if job.has_started()
        && let Some(seconds) = job.elapsed
    {
        let word = if job.outcome.state == State::Running {
            "for"
        } else {
            "after"
        };
        line += &format!(", {word} {}", span(Duration::from_secs(seconds)));
    }
    line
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

/// A delay says nothing about a failure, and a fault that was only predicted says nothing about a cancel.
fn may_explain(finding: &Cause, state: &State) -> bool {
    let Some(id) = finding.id else {
        return true;
    };
    // A script's trap may run out of memory after Slurm has told it to end.
    let was_ended_by_slurm = matches!(state, State::Timeout | State::Cancelled);
    if id == Id::OomKill && finding.follows_the_cancel && was_ended_by_slurm {
        return false;
    }
    if finding.was_fatal || finding.has_happened() {
        return true;
    }
    match state {
        State::Failed => !finding.is_a_delay(),
        State::Timeout => finding.is_a_delay() || AREAS_THAT_CAN_HANG.contains(&id.area()),
        State::Forgotten => true,
        State::Completed | State::Completing | State::Running => {
            finding.is_a_delay() || finding.level == Level::Fail
        }
        State::Cancelled => finding.is_a_delay(),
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

fn cause_without_findings(
    job: &Record,
    outcome: &Outcome,
    error: Option<&ProgramError>,
    evidence: &Evidence,
) -> Option<Cause> {
    if !job.was_rejected
        && let Some(unwritable) = &evidence.unwritable
        && let Some(cause) = from_output_path::cause(job, unwritable)
    {
        return Some(cause);
    }
    let by_state = from_state::cause(outcome, job, evidence);
    match error {
        Some(error) if error.is_a_kill() => Some(from_state::out_of_memory(job)),
        Some(error) => Some(from_text::cause(error, outcome, by_state)),
        None => by_state,
    }
}
