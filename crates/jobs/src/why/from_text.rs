//! What the program's own error says, and whether it bears on how the job has ended.

use super::from_time_limit::{Activity, activity};
use crate::cause::{Cause, Fix};
use crate::errors::ProgramError;
use crate::evidence::Evidence;
use crate::record::{Outcome, Record};
use crate::state::State;

const STOP_AT_AN_ERROR: &str = "put `set -e` before the script's first command, so that the job stops and fails at such an error";
/// A job that has written within this many seconds of its end was not stuck.
const LATELY: u64 = 30;

/// Returns the error that explains `outcome`. Healthy programs print errors too, so the proof that is needed differs.
pub fn relevant_error<'a>(
    job: &Record,
    outcome: &Outcome,
    evidence: &'a Evidence,
) -> Option<&'a ProgramError> {
    let error = evidence.error.as_ref()?;
    let certain = error.certain.as_deref();
    match outcome.state {
        State::Failed if error.may_explain_a_failure() && !error.is_far_from_the_end() => {
            Some(error)
        }
        State::Failed if error.may_explain_a_failure() => certain.or(Some(error)),
        State::Forgotten if error.is_a_kill() => Some(error),
        State::Forgotten if error.is_plain_to_see() && error.is_at_the_end() => Some(error),
        State::Completed if error.is_a_kill() => Some(error),
        State::Failed
        | State::Forgotten
        | State::Completed
        | State::Completing
        | State::Running => certain,
        State::Timeout if has_hung_after(error, job, evidence) => Some(error),
        _ => None,
    }
}

fn has_hung_after(error: &ProgramError, job: &Record, evidence: &Evidence) -> bool {
    let has_written_lately = match (evidence.last_other_write, job.end) {
        (Some(write), Some(end)) => write + LATELY >= end && job.elapsed > Some(2 * LATELY),
        _ => false,
    };
    error.is_an_exception()
        && error.is_at_the_end()
        && !has_written_lately
        && activity(job) != Activity::Busy
}

/// `by_state` is what Slurm's state alone tells.
pub fn cause(error: &ProgramError, outcome: &Outcome, by_state: Option<Cause>) -> Cause {
    let named = named_cause(error);
    match outcome.state {
        State::Completed | State::Completing => {
            went_on("it exited with 0, but its output has this error", named)
        }
        State::Running => went_on("it is still running, but its output has this error", named),
        State::Timeout => then_hung(named),
        _ => {
            // The kernel's word for a crash or a kill ranks above any text.
            let has_crashed = outcome.status.is_some_and(|status| {
                status.is_one_of(&["SEGV", "BUS", "ILL", "FPE", "XCPU", "XFSZ", "KILL"])
            });
            let first_choice = if has_crashed {
                by_state.or(named)
            } else {
                named.or(by_state)
            };
            first_choice.unwrap_or(Cause::plain("its output has this error", None))
        }
    }
}

pub fn named_cause(error: &ProgramError) -> Option<Cause> {
    let kind = error.kind.as_ref()?;
    if kind.meaning.is_empty() {
        return None;
    }
    Some(Cause {
        id: kind.id,
        ..Cause::with_fix(&kind.meaning, &kind.fix)
    })
}

fn went_on(message: &str, named: Option<Cause>) -> Cause {
    let mut cause = Cause::with_fix(message, STOP_AT_AN_ERROR);
    if let Some(named) = named {
        cause.id = named.id;
        cause.message += &format!(": {}", named.message);
        let own_fix = named
            .fix
            .map(|fix| format!("to mend the error itself: {}", fix.text));
        cause.details.extend(own_fix);
    }
    cause
}

fn then_hung(named: Option<Cause>) -> Cause {
    let fix = Fix::plain(
        "mend that error; with `srun --kill-on-bad-exit`, one failed task ends the others",
    );
    let mut cause = named.unwrap_or(Cause::plain("a process has failed", Some(fix)));
    let detail =
        "after this error the job printed nothing more, and probably hung until its time limit";
    cause.details.push(detail.into());
    cause
}

/// Returns a note on an error that is not the one that is shown, and that the user should still see.
pub fn note(shown: Option<&ProgramError>, evidence: &Evidence) -> Option<String> {
    let error = evidence.error.as_ref()?;
    let is_shown = |other: &ProgramError| {
        shown.is_some_and(|shown| {
            shown
                .quote
                .lines
                .iter()
                .any(|line| line.text == other.main_line)
        })
    };
    if let Some(certain) = &error.certain
        && !is_shown(certain)
        && !shown.is_some_and(|shown| shown.is_an_exception() && !certain.is_an_exception())
    {
        return Some(format!(
            "its output also has this error: {}",
            certain.quote.text_lines().first()?
        ));
    }
    if shown.is_none() && error.is_an_exception() && error.is_at_the_end() && !error.is_a_kill() {
        return Some(format!(
            "its output ends with this error, which the program may have caught; `set -e` would tell: {}",
            error.quote.text_lines().first()?
        ));
    }
    None
}
