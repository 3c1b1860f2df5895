//! Reads all that `why` needs to know of a job besides Slurm's record.

use super::command::ask;
use super::{output_file, output_paths, own_limit};
use crate::evidence::{Evidence, NamedBy, Output};
use crate::record::{Canceller, Record};
use crate::state::State;
use checks::files::Unreadable;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// `step` is the only step that is asked about, and `chosen` takes the place of the paths in Slurm's record.
/// After `until`, only the two ends of a file are read.
pub fn evidence(
    job: &Record,
    step: Option<&str>,
    chosen: Option<&Path>,
    until: Instant,
) -> Evidence {
    let mut evidence = from_output(job, chosen, until);
    evidence.canceller_name = canceller_name(job, step);
    evidence
}

fn from_output(job: &Record, chosen: Option<&Path>, until: Instant) -> Evidence {
    if let Some(path) = chosen {
        return from_files(job, &[path.into()], NamedBy::User, until);
    }
    if job.outcome.nodes.is_empty() {
        return Evidence::default();
    }
    if !job.is_batch {
        return Evidence::missing("it was no batch job, so Slurm has kept no output");
    }
    from_files(job, &output_paths::paths(job), NamedBy::Slurm, until)
}

/// `paths` has one file or two.
fn from_files(job: &Record, paths: &[PathBuf], named_by: NamedBy, until: Instant) -> Evidence {
    let mut outputs: Vec<_> = paths
        .iter()
        .map(|path| output_file::read(path, job, until))
        .collect();
    let first_with_lines = outputs
        .iter()
        .position(|output| output.as_ref().is_ok_and(has_lines));
    let output = match outputs.swap_remove(first_with_lines.unwrap_or(0)) {
        Ok(output) => output,
        Err(error) => return unreadable(paths, &error),
    };
    let mut evidence = Evidence::of(job, output, named_by);
    // After `srun app 2>&1`, both files have lines of ours. But only the error file tells runs apart.
    if job.restarts == 0
        && let Some(other) = outputs.into_iter().flatten().find(has_lines)
    {
        evidence.add(Evidence::of(job, other, NamedBy::Slurm));
    }
    // Each task of a large array would cost a call to Slurm.
    let has_time = Instant::now() < until;
    if has_time && evidence.is_whole {
        evidence.own_limit = own_limit::find(job, paths);
    }
    evidence
}

fn has_lines(output: &Output) -> bool {
    !output.lines.is_empty()
}

fn unreadable(paths: &[PathBuf], error: &Unreadable) -> Evidence {
    let path = error.path.display();
    if paths.iter().all(|path| path == Path::new("/dev/null")) {
        return Evidence::missing(&format!("its output went to {path}"));
    }
    Evidence::missing(&format!(
        "its output cannot be read at {path}: {}",
        error.why
    ))
}

fn canceller_name(job: &Record, step: Option<&str>) -> Option<String> {
    let outcome = job.outcome_of(step);
    if outcome.state != State::Cancelled {
        return None;
    }
    let Canceller::OtherUser { uid } = job.canceller(outcome) else {
        return None;
    };
    let name = ask("id", ["-nu", &uid.to_string()]).ok()?;
    Some(name.trim().into())
}
