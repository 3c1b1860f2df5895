//! What is known of a job besides Slurm's record, and which lines of an output are that job's.

use crate::history::History;
use crate::marked::Marked;
use crate::record::Record;
use crate::runs;
use protocol::finding::Bytes;
use std::path::PathBuf;

/// A host list may have 65,536 names, so only this many are compared with the job's.
const MOST_HOST_LISTS: usize = 8;

/// An output has our lines from one file.
pub struct Output {
    pub path: PathBuf,
    pub lines: Vec<Marked>,
    pub unread_bytes: u64,
    /// Nothing has written to the file since the job.
    pub is_untouched: bool,
}

/// This says who has named an output file as the job's.
#[derive(Clone, Copy, PartialEq)]
pub enum NamedBy {
    User,
    Slurm,
}

/// The job's own script has limited its memory, and an allocation has failed.
pub struct OwnLimit {
    /// This is the script's `ulimit` command.
    pub command: String,
    /// This is the program's own error message.
    pub error: String,
}

/// Evidence is all that `why` needs besides Slurm's record, so that it has to read nothing itself.
#[derive(Default)]
pub struct Evidence {
    pub(crate) latest_run: History,
    pub(crate) earlier_run: Option<History>,
    pub(crate) path: Option<String>,
    /// All of the output was read, and it is this job's.
    pub(crate) is_whole: bool,
    pub(crate) own_limit: Option<OwnLimit>,
    /// This names the user who has cancelled the job, if that was neither its owner nor root.
    pub(crate) canceller_name: Option<String>,
    /// The notes say what is missing or doubtful.
    pub(crate) notes: Vec<String>,
}

impl Evidence {
    /// Takes from `output` the lines that are `job`'s.
    pub fn of(job: &Record, output: Output, named_by: NamedBy) -> Self {
        let path = output.path.display().to_string();
        let mut runs = runs::from_lines(&output.lines);
        let has_other_jobs = runs.iter().any(|run| has_foreign_findings(job, run));
        // Several jobs may share a file, and a later job may have taken it over.
        let seems_own = named_by == NamedBy::User || (output.is_untouched && job.array().is_none());
        let is_own = is_named_after(job, &path) || (seems_own && !has_other_jobs);
        for run in runs.iter_mut().rev().take(2) {
            let mut host_lists = 0;
            run.findings.retain(|finding| match &finding.step {
                Some(step) => job.own_step(step).is_some(),
                None => {
                    host_lists += 1;
                    is_own && (host_lists > MOST_HOST_LISTS || job.has_one_of(&finding.nodes))
                }
            });
            run.remarks.retain(|remark| match &remark.step {
                Some(step) => job.own_step(step).is_some(),
                None => is_own,
            });
        }

        let mut notes = Vec::new();
        if !is_own || has_other_jobs {
            notes.push(format!(
                "other jobs may have written to {path}, so only lines that name this job were used"
            ));
        }
        if output.unread_bytes > 0 {
            let unread = Bytes(output.unread_bytes);
            notes.push(format!("{unread} in the middle of {path} were not read"));
        }
        let latest_run = runs.pop().unwrap_or_default();
        let earlier_run = runs.pop();
        Self {
            latest_run,
            earlier_run,
            path: Some(path),
            is_whole: notes.is_empty(),
            notes,
            ..Self::default()
        }
    }

    /// Stands for an output that is not to be had, for the reason `why`.
    pub(crate) fn missing(why: &str) -> Self {
        Self {
            notes: vec![format!("{why}; if you have the output, add --output FILE")],
            ..Self::default()
        }
    }

    /// Adds what the job's other output file has.
    pub(crate) fn add(&mut self, other: Self) {
        if self.latest_run.findings.is_empty() && !other.latest_run.findings.is_empty() {
            self.path = other.path;
        }
        self.latest_run.findings.extend(other.latest_run.findings);
        self.latest_run.remarks.extend(other.latest_run.remarks);
        self.notes.extend(other.notes);
        self.is_whole &= other.is_whole;
    }

    /// Returns the path of the output, if all of it was read and it is this job's.
    pub(crate) fn whole_output(&self) -> Option<&str> {
        if !self.is_whole {
            return None;
        }
        self.path.as_deref()
    }
}

fn has_foreign_findings(job: &Record, run: &History) -> bool {
    let mut steps = run
        .findings
        .iter()
        .filter_map(|finding| finding.step.as_ref());
    steps.any(|step| job.own_step(step).is_none())
}

/// Says whether the numbers in `path` single out this job.
fn is_named_after(job: &Record, path: &str) -> bool {
    let numbers: Vec<u32> = path
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok())
        .collect();
    let is_in_path = |number: &str| number.parse().is_ok_and(|number| numbers.contains(&number));
    let Some(array) = job.array() else {
        return is_in_path(&job.number);
    };
    if is_in_path(array.number) && is_in_path(array.tasks) {
        return true;
    }
    // One task has the number of the whole array, which does not single it out.
    job.number != array.number && is_in_path(&job.number)
}
