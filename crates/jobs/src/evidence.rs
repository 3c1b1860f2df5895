//! What is known of a job besides Slurm's record, and which lines of an output are that job's.

use crate::errors::{self, Passage, ProgramError, Quote, Scope};
use crate::history::{Cancellation, History};
use crate::marked::{Marked, Writer};
use crate::record::Record;
use crate::runs;
use protocol::finding::Bytes;
use std::path::PathBuf;

/// A host list may have 65,536 names, so only this many are compared with the job's.
const MOST_HOST_LISTS: usize = 8;

/// An output is what was read of one file.
pub struct Output {
    pub path: PathBuf,
    pub lines: Vec<Marked>,
    /// These places have the words of a certain error, and may lie far before the tail.
    pub suspects: Vec<Passage>,
    pub tail: Passage,
    pub unread_bytes: u64,
    /// This is in seconds since 1970.
    pub last_write: u64,
}

/// This says who has named an output file as the job's.
#[derive(Clone, Copy, PartialEq)]
pub enum NamedBy {
    User,
    Slurm,
    /// Other jobs have had the same file.
    SeveralJobs,
}

/// This is what is wrong now with the place of an output.
#[derive(Clone)]
pub enum Obstacle {
    NoDirectory,
    IsADirectory,
    Denied,
    ReadOnly,
    DiskIsFull,
    QuotaIsFull,
    Other(String),
}

/// An output of a job that has failed without a word, and whatever keeps it from being written now.
pub struct Unwritable {
    pub path: PathBuf,
    pub obstacle: Option<Obstacle>,
}

/// Evidence is all that `why` needs besides Slurm's record, so that it has to read nothing itself.
#[derive(Default)]
pub struct Evidence {
    pub(crate) latest_run: History,
    pub(crate) earlier_run: Option<History>,
    pub(crate) path: Option<String>,
    /// All of the output was read, and it is this job's.
    pub(crate) is_whole: bool,
    /// There was no time to look at the output.
    pub(crate) is_unread: bool,
    pub(crate) error: Option<ProgramError>,
    /// These are the last lines that the program has printed in each file.
    pub(crate) endings: Vec<Quote>,
    /// The job wrote to its other file at this time, and not to the one that has the error.
    pub(crate) last_other_write: Option<u64>,
    last_write: u64,
    pub(crate) unwritable: Option<Unwritable>,
    /// This names the user who has cancelled the job, if that was neither its owner nor root.
    pub(crate) canceller_name: Option<String>,
    /// The notes say what is missing or doubtful.
    pub(crate) notes: Vec<String>,
}

impl Evidence {
    /// Takes from `output` what is `job`'s.
    pub fn of(job: &Record, mut output: Output, named_by: NamedBy, looks_for_errors: bool) -> Self {
        let path = output.path.display().to_string();
        let mut job_numbers = Vec::new();
        if !job.is_forgotten {
            job_numbers.extend([job.number.as_str(), job.leaders_number()]);
            // A job may print another job's output, with Slurm's lines in it.
            let is_its_own = |line: &Marked| line.text.split(' ').next() == Some(&job.number);
            output
                .lines
                .retain(|line| line.writer == Writer::Plugin || is_its_own(line));
        }
        let mut runs = runs::from_lines(&output.lines);
        let has_other_jobs = runs.iter().any(|run| has_foreign_findings(job, run));
        let is_own =
            output.is_named_after(job) || (named_by != NamedBy::SeveralJobs && !has_other_jobs);
        let mut latest_run = runs.pop().unwrap_or_default();
        let mut earlier_run = runs.pop();
        for run in earlier_run.iter_mut().chain([&mut latest_run]) {
            keep_own_lines(run, job, is_own);
        }

        let mut evidence = Self::default();
        if !is_own || has_other_jobs {
            evidence.notes.push(format!(
                "other jobs have written to {path} too, so only lines that name this job were used; \
                 give each job its own file, as with --output=%j.out"
            ));
        }
        if output.unread_bytes > 0 {
            let unread = Bytes(output.unread_bytes);
            evidence
                .notes
                .push(format!("{unread} in the middle of {path} were not read"));
        }
        if is_own && looks_for_errors {
            // What follows Slurm's cancel is only its result.
            let end = latest_run
                .cancellation
                .as_ref()
                .map_or(u64::MAX, |cancel| cancel.offset);
            let scope = Scope {
                file: &path,
                run: latest_run.start..end,
                job_numbers,
            };
            let found = errors::find(&output.suspects, &output.tail, &scope);
            evidence.error = found.error;
            evidence.endings.extend(found.ending);
        }
        Self {
            latest_run,
            earlier_run,
            path: Some(path),
            is_whole: evidence.notes.is_empty(),
            last_write: output.last_write,
            ..evidence
        }
    }

    /// Stands for an output that is not to be had, for the reason `why`.
    pub(crate) fn missing(why: &str) -> Self {
        Self::with_note(format!("{why}; if you have the output, add --output FILE"))
    }

    pub(crate) fn with_note(note: String) -> Self {
        Self {
            notes: vec![note],
            ..Self::default()
        }
    }

    pub(crate) fn unread() -> Self {
        Self {
            is_unread: true,
            notes: vec!["there was no time to read its output".into()],
            ..Self::default()
        }
    }

    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    pub fn has_an_output(&self) -> bool {
        self.path.is_some()
    }

    /// Returns Slurm's line that ends the latest run.
    pub fn cancellation(&self) -> Option<&Cancellation> {
        self.latest_run.cancellation.as_ref()
    }

    /// Adds what the job's output file has to what its error file has.
    pub(crate) fn add(&mut self, other: Self, job: &Record) {
        self.notes.extend(other.notes);
        self.is_whole &= other.is_whole;
        // Only the error file tells runs apart, so what is wrong in the other may be an earlier run's.
        if self.earlier_run.is_some() && !job.has_gone_badly() {
            return;
        }
        let is_first_with_findings =
            self.latest_run.findings.is_empty() && !other.latest_run.findings.is_empty();
        if is_first_with_findings {
            self.path = other.path;
        }
        self.latest_run.findings.extend(other.latest_run.findings);
        self.latest_run.remarks.extend(other.latest_run.remarks);
        self.endings.extend(other.endings);
        let weight = |error: &Option<ProgramError>| error.as_ref().map(ProgramError::weight);
        if weight(&other.error) > weight(&self.error) {
            self.error = other.error;
        } else {
            self.last_other_write = Some(other.last_write);
        }
    }

    /// Returns the path of the output, if all of it was read and it is this job's.
    pub(crate) fn whole_output(&self) -> Option<&str> {
        if !self.is_whole {
            return None;
        }
        self.path.as_deref()
    }
}

fn keep_own_lines(run: &mut History, job: &Record, is_own_file: bool) {
    let mut host_lists = 0;
    run.findings.retain(|finding| match &finding.step {
        Some(step) => job.own_step(step).is_some(),
        None => {
            host_lists += 1;
            is_own_file && (host_lists > MOST_HOST_LISTS || job.has_one_of(&finding.nodes))
        }
    });
    run.remarks.retain(|remark| match &remark.step {
        Some(step) => job.own_step(step).is_some(),
        None => is_own_file,
    });
}

fn has_foreign_findings(job: &Record, run: &History) -> bool {
    let mut steps = run
        .findings
        .iter()
        .filter_map(|finding| finding.step.as_ref());
    steps.any(|step| job.own_step(step).is_none())
}

impl Output {
    /// Says whether the numbers in the path single out this job.
    pub(crate) fn is_named_after(&self, job: &Record) -> bool {
        // The working directory is the same for many jobs, whatever numbers it has.
        let own_part = self.path.strip_prefix(&job.work_dir).unwrap_or(&self.path);
        let path = own_part.to_string_lossy();
        if !job.sluid.is_empty() && path.contains(&job.sluid) {
            return true;
        }
        let numbers: Vec<u32> = path
            .split(|c: char| !c.is_ascii_digit())
            .filter_map(|digits| digits.parse().ok())
            .collect();
        let is_in_path =
            |number: &str| number.parse().is_ok_and(|number| numbers.contains(&number));
        let Some(array) = job.array() else {
            return is_in_path(&job.number);
        };
        if is_in_path(array.number) && is_in_path(array.tasks) {
            return true;
        }
        // One task has the number of the whole array, which does not single it out.
        job.number != array.number && is_in_path(&job.number)
    }
}
