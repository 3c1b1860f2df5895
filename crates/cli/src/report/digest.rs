//! Totals of the plugin's log lines, or the story of one job.

mod by_job;
mod fields;
mod ledger;
mod memory;
mod requeues;
mod story;
mod table;
mod totals;

use super::formats::JSON_SCHEMA;
use super::log_line::{self, Parsed};
use super::log_time;
use by_job::ByJob;
use fields::{Fields, field};
use jiff::{Timestamp, Zoned};
use ledger::Ledger;
use protocol::finding::text::count;
use protocol::report::logfmt::MARKER;
use serde::Serialize;
use serde_json::Value;
use std::fmt::{self, Write};
use totals::{NodeFaults, Table, Totals};

const WHERE_TO_LOOK: &str =
    "`slurm-preflight doctor` shows whether Slurm keeps the plugin's log lines, and where";

/// How many lines of each kind were read.
#[derive(Clone, Copy, Default, Serialize)]
struct Lines {
    cut_off: u64,
    foreign: u64,
    ours: u64,
    #[serde(flatten)]
    left_out: Option<LeftOut>,
}

/// How many of our own lines `--since` has left out.
#[derive(Clone, Copy, Default, Serialize)]
struct LeftOut {
    too_old: u64,
    without_time: u64,
}

/// This borrows from the digest, so that JSON takes no more memory than text.
#[derive(Serialize)]
#[serde(untagged)]
enum Json<'a> {
    Story {
        events: Vec<&'a Fields>,
        job: u32,
        lines: Lines,
        schema: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        task: Option<u32>,
    },
    Totals {
        #[serde(flatten)]
        by_job: ByJob,
        findings: &'a Table,
        lines: Lines,
        node_faults: &'a NodeFaults,
        nodes: &'a Table,
        owners: &'a Table,
        schema: u32,
        users: &'a Table,
    },
}

/// A job, a whole array, or one task of an array.
#[derive(Clone, Copy)]
pub struct Job {
    pub id: u32,
    pub task: Option<u32>,
}

impl Job {
    fn has_line(self, fields: &Fields) -> bool {
        let array = field(fields, "array");
        if self.task.is_some() {
            return array == self.to_string();
        }
        let array_id = array.split('_').next().unwrap_or_default();
        field(fields, "job").parse() == Ok(self.id) || array_id.parse() == Ok(self.id)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.task {
            Some(task) => write!(f, "{}_{task}", self.id),
            None => write!(f, "{}", self.id),
        }
    }
}

/// Collects log lines. With a job it keeps that job's events, and without one it keeps totals.
#[derive(Default)]
pub struct Digest {
    job: Option<Job>,
    since: Option<Timestamp>,
    /// This gives the zone and the year to times that lack them.
    now: Zoned,
    job_history: Vec<Fields>,
    totals: Totals,
    ledger: Ledger,
    lines: Lines,
    /// This counts the foreign lines that have our marker all the same.
    not_understood: u64,
    /// This counts the foreign lines that name the job.
    naming_the_job: u64,
}

impl Digest {
    pub fn new(job: Option<Job>) -> Self {
        Self {
            job,
            now: Zoned::now(),
            ..Self::default()
        }
    }

    /// Leaves out the lines that are older than `since`, and those whose age is not known.
    pub fn start_at(&mut self, since: Timestamp) {
        self.since = Some(since);
        self.lines.left_out = Some(LeftOut::default());
    }

    /// Tells whether no line at all was read.
    pub fn is_blank(&self) -> bool {
        self.lines.ours + self.lines.foreign + self.lines.cut_off == 0
    }

    pub fn add(&mut self, line: &str) {
        let line = line.trim_start_matches('\u{feff}');
        let entry = JournalEntry::parse(line);
        let message = entry.as_ref().map_or(line, |entry| &entry.message);
        match log_line::parse(message) {
            Parsed::Foreign => self.add_foreign(line),
            Parsed::CutOff => self.lines.cut_off += 1,
            Parsed::Ours { prefix, fields } => {
                let mut fields: Fields = fields
                    .into_iter()
                    .map(|(key, value)| (key.into(), value))
                    .collect();
                let time = match entry.as_ref().and_then(|entry| entry.time) {
                    Some(time) => self.as_slurm_writes(time),
                    None => log_line::time_of(prefix).into(),
                };
                fields.insert("time".into(), time);
                self.add_ours(fields);
            }
        }
    }

    fn as_slurm_writes(&self, time: Timestamp) -> String {
        format!("{:.3}", self.now.time_zone().to_datetime(time))
    }

    fn add_foreign(&mut self, line: &str) {
        self.lines.foreign += 1;
        if line.contains(MARKER) {
            self.not_understood += 1;
        }
        if self.job.is_some_and(|job| names_job(line, job.id)) {
            self.naming_the_job += 1;
        }
    }

    fn add_ours(&mut self, fields: Fields) {
        self.lines.ours += 1;
        let time = log_time::parse(field(&fields, "time"), &self.now);
        if time < self.since {
            let left_out = self.lines.left_out.get_or_insert_default();
            match time {
                Some(_) => left_out.too_old += 1,
                None => left_out.without_time += 1,
            }
            return;
        }
        let Some(job) = self.job else {
            self.totals.add(&fields);
            self.ledger.add(&fields, time);
            return;
        };
        if job.has_line(&fields) {
            self.job_history.push(fields);
        }
    }

    /// `passwd` is the text of /etc/passwd, from which the users get their names.
    pub fn text(&mut self, passwd: &str) -> String {
        let left_out = self.lines.left_out.unwrap_or_default();
        let all_left_out = left_out.too_old + left_out.without_time;
        let mut text = match self.job {
            Some(job) if self.job_history.is_empty() && all_left_out > 0 => {
                format!("the plugin logged nothing about job {job} since that time\n")
            }
            Some(job) if self.job_history.is_empty() => self.why_nothing_about(job),
            Some(_) => story::text(&self.events_in_order()),
            None if self.lines.ours == 0 => {
                format!("no line from the plugin was found; {WHERE_TO_LOOK}\n")
            }
            None if self.lines.ours == all_left_out => {
                "no line from the plugin was found since that time\n".into()
            }
            None => {
                let by_job = ByJob::of(&mut self.ledger);
                self.totals.text(passwd) + &by_job.text(&self.totals.by_user, passwd)
            }
        };
        let ours = count(self.lines.ours, "line");
        let foreign = count(self.lines.foreign, "other line");
        let _ = writeln!(
            text,
            "read {ours} from the plugin; skipped {foreign} and {} cut off",
            self.lines.cut_off
        );
        if self.since.is_some() {
            let _ = writeln!(
                text,
                "--since left out {} and {} with no usable time",
                count(left_out.too_old, "older line"),
                left_out.without_time
            );
        }
        if self.not_understood > 0 {
            let lines = count(self.not_understood, "skipped line");
            let _ = writeln!(
                text,
                "{lines} had `{MARKER}` after a prefix in an unknown format, so the summary may be incomplete"
            );
        }
        text
    }

    /// Slurm's own times sort as text. Other kinds keep the order in which they were read.
    fn events_in_order(&self) -> Vec<&Fields> {
        let has_slurms_time =
            |fields: &Fields| field(fields, "time").starts_with(|c: char| c.is_ascii_digit());
        let mut events: Vec<_> = self.job_history.iter().collect();
        if self.job_history.iter().all(has_slurms_time) {
            events.sort_by_key(|fields| field(fields, "time"));
        }
        events
    }

    fn why_nothing_about(&self, job: Job) -> String {
        // Slurm's own lines have the task's job id, which we do not know.
        if job.task.is_some() {
            return format!(
                "the plugin logged nothing about job {job} in these logs; it may have run on other nodes, or be in an older log. \
                 Also try the task's own job id, which `sacct -j {job} -o JobIDRaw` shows\n"
            );
        }
        if self.naming_the_job == 0 {
            return format!(
                "these logs have nothing about job {job}, not even from Slurm; it may have run on other nodes, or be in an older log. \
                 {WHERE_TO_LOOK}\n"
            );
        }
        format!("the plugin logged nothing about job {job} in these logs; {WHERE_TO_LOOK}\n")
    }

    pub fn json(&mut self) -> impl Serialize {
        match self.job {
            Some(job) => Json::Story {
                events: self.events_in_order(),
                job: job.id,
                lines: self.lines,
                schema: JSON_SCHEMA,
                task: job.task,
            },
            None => Json::Totals {
                by_job: ByJob::of(&mut self.ledger),
                findings: &self.totals.by_finding,
                lines: self.lines,
                node_faults: &self.totals.node_faults,
                nodes: &self.totals.by_node,
                owners: &self.totals.by_owner,
                schema: JSON_SCHEMA,
                users: &self.totals.by_user,
            },
        }
    }
}

/// A line from `journalctl -o json`.
struct JournalEntry {
    message: String,
    time: Option<Timestamp>,
}

impl JournalEntry {
    /// Only a line that may be ours is worth reading.
    fn parse(line: &str) -> Option<Self> {
        if !line.starts_with('{') || !line.contains(MARKER) {
            return None;
        }
        let entry: Value = serde_json::from_str(line).ok()?;
        let microseconds = entry["__REALTIME_TIMESTAMP"].as_str().unwrap_or_default();
        let time = match microseconds.parse() {
            Ok(microseconds) => Timestamp::from_microsecond(microseconds).ok(),
            Err(_) => None,
        };
        Some(Self {
            message: entry["MESSAGE"].as_str()?.to_owned(),
            time,
        })
    }
}

/// Slurm names a job as in `[4182.0]`, `JobId=4182` or `StepId=4182.batch`.
fn names_job(line: &str, job: u32) -> bool {
    let id = job.to_string();
    for mark in ["[", "Id="] {
        for after_mark in line.split(mark).skip(1) {
            if let Some(after_id) = after_mark.strip_prefix(&id)
                && after_id.starts_with(['.', ' ', '\n'])
            {
                return true;
            }
        }
    }
    false
}
