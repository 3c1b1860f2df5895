//! The note on how the run before the latest has ended.

use super::from_comment::CommentedCause;
use crate::history::History;
use crate::record::Record;
use protocol::report::comment;

/// `in_output` is what the output still has of that run.
pub fn note(
    job: &Record,
    in_output: Option<&History>,
    commented: &[CommentedCause],
) -> Option<String> {
    // The comments count the runs from 0, and people from 1.
    let Some(run) = job.restarts.checked_sub(1) else {
        // Without Slurm's record, only the output tells that there was an earlier run.
        let cause = in_output?.first_cause()?;
        return Some(format!("an earlier run had {}", cause.summary()));
    };
    let end = reason_for_requeue(job, run)
        .or_else(|| first_cause(in_output, commented, run))
        .or_else(|| end_in_slurms_record(job))
        .unwrap_or("it ended in a way that is no longer known".into());
    Some(format!(
        "this is run {}. In run {}, {end}",
        job.restarts + 1,
        job.restarts
    ))
}

fn reason_for_requeue(job: &Record, run: u32) -> Option<String> {
    for text in [&job.comment, &job.admin_comment] {
        if let Some(line) = comment::requeues(text, job.restarts).get(&run) {
            return Some(format!(
                "it was requeued, because {}",
                comment::reason(line)
            ));
        }
    }
    None
}

fn first_cause(
    in_output: Option<&History>,
    commented: &[CommentedCause],
    run: u32,
) -> Option<String> {
    let cause = match in_output.and_then(History::first_cause) {
        Some(cause) => cause,
        None => &commented.iter().find(|line| line.run == run)?.cause,
    };
    Some(format!("it had {}", cause.summary()))
}

fn end_in_slurms_record(job: &Record) -> Option<String> {
    let run = job.earlier_run.as_ref()?;
    let outcome = match run.first_bad_step() {
        Some(step) => &step.outcome,
        None => &run.outcome,
    };
    Some(format!("it ended as {}", outcome.words()))
}
