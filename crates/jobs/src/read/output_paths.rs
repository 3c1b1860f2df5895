//! Works out where Slurm has put a job's output.

use crate::record::Record;
use protocol::report::hostlist;
use std::path::{Path, PathBuf};

/// Slurm writes this for `%a` if the job is in no array.
const NO_TASK: &str = "4294967294";
/// Slurm pads a number to no more digits than this.
const WIDEST_NUMBER: usize = 10;

/// Standard error comes first, since our lines go there.
pub fn paths(job: &Record) -> Vec<PathBuf> {
    let path_of = |pattern: &str| Path::new(&job.work_dir).join(expand(pattern, job));
    let mut paths = Vec::new();
    if !job.output.stderr.is_empty() {
        paths.push(path_of(&job.output.stderr));
    }
    paths.push(path_of(stdout_pattern(job)));
    paths.dedup();
    paths
}

/// Says whether another task of the job's array would write to `path` too.
pub fn is_shared_by_tasks(job: &Record, path: &Path) -> bool {
    let another_task = Record {
        id: format!("{}_{NO_TASK}", job.family()),
        number: NO_TASK.into(),
        ..job.clone()
    };
    paths(&another_task).iter().any(|other| other == path)
}

fn stdout_pattern(job: &Record) -> &str {
    if !job.output.stdout.is_empty() {
        return &job.output.stdout;
    }
    if job.array().is_some() {
        return "slurm-%A_%a.out";
    }
    "slurm-%j.out"
}

/// Expands a pattern as slurmstepd does it for a batch script.
fn expand(pattern: &str, job: &Record) -> String {
    // Any backslash turns the expansion off.
    if pattern.contains('\\') {
        return without_backslashes(pattern);
    }
    let mut path = String::new();
    let mut rest = pattern;
    while let Some((plain, after_percent)) = rest.split_once('%') {
        let end_of_width = after_percent.find(|c: char| !c.is_ascii_digit());
        let (width, after_width) =
            after_percent.split_at(end_of_width.unwrap_or(after_percent.len()));
        let mut letters = after_width.chars();
        path += plain;
        path += &replacement(letters.next(), width, job);
        rest = letters.as_str();
    }
    path + rest
}

/// Two backslashes stand for one, and a single one is dropped.
fn without_backslashes(pattern: &str) -> String {
    let parts: Vec<_> = pattern
        .split("\\\\")
        .map(|part| part.replace('\\', ""))
        .collect();
    parts.join("\\")
}

/// Returns the text for a specifier such as `%5j`, whose width is `5` and whose letter is `j`.
fn replacement(letter: Option<char>, width: &str, job: &Record) -> String {
    let digits = width.parse().unwrap_or(0).min(WIDEST_NUMBER);
    let padded = |number: &str| format!("{number:0>digits$}");
    let array = job
        .array()
        .map_or(job.number.as_str(), |array| array.number);
    let task = job.array().map_or(NO_TASK, |array| array.tasks);
    match letter {
        Some('%') => "%".into(),
        Some('j' | 'J') => padded(&job.number),
        Some('A') => padded(array),
        Some('a') => padded(task),
        Some('b') => padded(&task[task.len().saturating_sub(1)..]),
        Some('n' | 't') => padded("0"),
        Some('r') => padded(&job.restarts.to_string()),
        Some('s') => "batch".into(),
        Some('S') => job.sluid.clone(),
        Some('u') => job.user.clone(),
        Some('x') => job.name.clone(),
        Some('N') => first_node(job).unwrap_or_default(),
        Some(unknown) => format!("%{width}{unknown}"),
        None => format!("%{width}"),
    }
}

fn first_node(job: &Record) -> Option<String> {
    hostlist::expand(&job.outcome.nodes)?.into_iter().next()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::OutputPatterns;

    fn task(stdout: &str, stderr: &str) -> Record {
        let mut job = Record {
            id: "40_17".into(),
            number: "57".into(),
            work_dir: "/w".into(),
            user: "alice".into(),
            name: "a %j".into(),
            output: OutputPatterns {
                stdout: stdout.into(),
                stderr: stderr.into(),
            },
            ..Record::default()
        };
        job.outcome.nodes = "gpu[07-08]".into();
        job
    }

    #[test]
    fn patterns_are_expanded_as_slurm_does() {
        for (pattern, path) in [
            ("", "/w/slurm-40_17.out"),
            ("logs/%x-%5j.%N", "/w/logs/a %j-00057.gpu07"),
            ("/s/%u/%A_%3a.%b.%%j%q%", "/s/alice/40_017.7.%j%q%"),
            ("a\\%j", "/w/a%j"),
        ] {
            assert_eq!(paths(&task(pattern, "")), [Path::new(path)]);
        }
        let both = paths(&task("o", "e"));
        assert_eq!(both, [Path::new("/w/e"), Path::new("/w/o")]);
    }
}
