//! The cause if a job could not write its output, and so has failed without a word.

use crate::cause::Cause;
use crate::evidence::{Obstacle, Unwritable};
use crate::record::Record;
use crate::shell::quote;
use protocol::finding::Id;

const ELSEWHERE: &str = "give --output and --error a directory that you can write to";

pub fn cause(job: &Record, unwritable: &Unwritable) -> Option<Cause> {
    let path = unwritable.path.display();
    let (state, fix) = describe(unwritable);
    if job.could_not_open_its_output() {
        let message = format!("Slurm could not create {path}, so the script never ran");
        let cause = Cause {
            details: vec![state],
            ..Cause::with_fix(message, &fix)
        };
        return Some(cause.known_as(Id::OutputUnwritable));
    }
    if !matches!(
        unwritable.obstacle,
        Some(Obstacle::DiskIsFull | Obstacle::QuotaIsFull)
    ) {
        return None;
    }
    let message = format!("{state}, so the job's own error has probably not reached {path}");
    Some(Cause::with_fix(message, &fix).known_as(Id::DiskFull))
}

/// Returns what is wrong with the path now, and the fix.
fn describe(unwritable: &Unwritable) -> (String, String) {
    let directory = unwritable.path.parent().unwrap_or(&unwritable.path);
    let directory = directory.to_string_lossy();
    let Some(obstacle) = &unwritable.obstacle else {
        return (
            format!(
                "it can be written from here now, so this has been mended, or the job's node does not see {directory}"
            ),
            "submit the job again; if it fails again, choose a directory that all nodes share"
                .into(),
        );
    };
    match obstacle {
        Obstacle::NoDirectory => (
            format!("the directory {directory} does not exist"),
            format!(
                "run `mkdir -p {}`, and submit the job again",
                quote(&directory)
            ),
        ),
        Obstacle::IsADirectory => (
            "that is a directory".into(),
            "give --output and --error the name of a file, such as %j.out".into(),
        ),
        Obstacle::Denied => (
            "you have no permission to write there".into(),
            ELSEWHERE.into(),
        ),
        Obstacle::ReadOnly => (
            format!("{directory} is on a read-only file system"),
            ELSEWHERE.into(),
        ),
        Obstacle::DiskIsFull => (
            format!("the file system of {directory} is full"),
            "remove files there, or write to another file system".into(),
        ),
        Obstacle::QuotaIsFull => (
            format!("your quota in {directory} is full"),
            "remove files that you no longer need; a quota also limits the number of files".into(),
        ),
        Obstacle::Other(why) => (format!("it cannot be written now: {why}"), ELSEWHERE.into()),
    }
}
