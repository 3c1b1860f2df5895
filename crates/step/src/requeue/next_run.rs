//! What the run after a requeue makes of the note in its job's Comment.

use crate::controller::Record;
use crate::facts::Step;
use crate::prelude::*;
use protocol::finding::text::excerpt;
use protocol::memory::MemoryRequest;
use protocol::report::comment;

#[derive(Debug)]
pub struct NextRun {
    /// The first line of this run's output.
    pub line: String,
    /// The job has not got the memory that it was requeued for, so its script would only be killed again.
    pub must_not_start: bool,
    /// What the job has now, if it was requeued for more memory.
    pub request: Option<MemoryRequest>,
}

/// Whether the job's last run was ended by a requeue of ours, and not by someone else's.
pub fn follows_our_requeue(record: &Record) -> bool {
    let text = String::from_utf8_lossy(&record.comment);
    last_runs_note(&text, record).is_some()
}

/// The highest limit on a node at which an earlier run of the job was killed. It is 0 if none was.
pub fn killed_at(record: &Record) -> u64 {
    let text = String::from_utf8_lossy(&record.comment);
    let notes = comment::requeues(&text, record.restarts);
    notes
        .values()
        .filter_map(|note| note.get("limit")?.parse().ok())
        .max()
        .unwrap_or(0)
}

fn last_runs_note<'a>(text: &'a str, record: &Record) -> Option<comment::Fields<'a>> {
    comment::requeues(text, record.restarts).remove(&record.restarts.checked_sub(1)?)
}

/// Returns `None` unless this run follows a requeue of ours.
pub fn describe(step: &Step, record: &Record) -> Option<NextRun> {
    let text = String::from_utf8_lossy(&record.comment);
    let note = last_runs_note(&text, record)?;
    let reason = comment::reason(&note);
    let field = |key: &str| excerpt(note.get(key).unwrap_or(&"?"));

    let Some((had, planned)) = comment::requests(&note) else {
        let line = format!(
            "this job was requeued (try {}), because {reason}. Its script now starts again from its first line, \
             without {}. For details, run `slurm-preflight explain {}`",
            field("tries"),
            field("node"),
            field("id")
        );
        return Some(NextRun {
            line,
            must_not_start: false,
            request: None,
        });
    };
    let request = record.request.unwrap_or(planned);
    // A site's rules may have given it more CPUs instead, and more memory with those.
    let must_not_start = request.bytes <= had.bytes && step.job_memory <= killed_at(record);
    let outlook = if must_not_start {
        format!(
            "Slurm has not raised that, so its script is not run again. Submit it with {planned}"
        )
    } else {
        format!("Its script now starts again from its first line, with {request}")
    };
    let line = format!("this job was requeued, because {reason}. {outlook}");
    Some(NextRun {
        line,
        must_not_start,
        request: Some(request),
    })
}
