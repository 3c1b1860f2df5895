//! Totals of the plugin's log lines, or the story of one job.

use super::formats::JSON_SCHEMA;
use super::log_line::{self, Parsed};
use protocol::finding::text::{count, excerpt, printable};
use protocol::report::logfmt::MARKER;
use serde::Serialize;
use serde_json::Value;
use std::collections::BTreeMap;
use std::fmt::{self, Write};

const ROWS_SHOWN: usize = 20;
const WHERE_TO_LOOK: &str =
    "`slurm-preflight doctor` shows whether Slurm keeps the plugin's log lines, and where";

/// A refusal is logged by each node that has the fault, and counted so.
#[derive(Clone, Copy, Default, Serialize)]
struct Counts {
    findings: u64,
    oom_kills: u64,
    refusals: u64,
}

#[derive(Clone, Copy, Serialize)]
struct Lines {
    cut_off: u64,
    foreign: u64,
    ours: u64,
}

/// It borrows, so that JSON takes no more memory than text.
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
        findings: &'a Table,
        lines: Lines,
        nodes: &'a Table,
        owners: &'a Table,
        schema: u32,
        users: &'a Table,
    },
}

type Table = BTreeMap<String, Counts>;

type Fields = BTreeMap<String, String>;

/// A job, a whole array, or one task of an array.
#[derive(Clone, Copy)]
pub struct Job {
    pub id: u32,
    pub task: Option<u32>,
}

impl Job {
    fn has_line(self, fields: &Fields) -> bool {
        let array = field(fields, "array");
        match self.task {
            Some(_) => array == self.to_string(),
            None => [
                field(fields, "job"),
                array.split('_').next().unwrap_or_default(),
            ]
            .iter()
            .any(|id| id.parse() == Ok(self.id)),
        }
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

#[derive(Default)]
pub struct Digest {
    job: Option<Job>,
    job_history: Vec<Fields>,
    by_finding: Table,
    by_owner: Table,
    by_node: Table,
    by_user: Table,
    /// Of the foreign lines: those that have our marker all the same, and those that name the job.
    not_understood: u64,
    naming_the_job: u64,
    ours: u64,
    foreign: u64,
    cut_off: u64,
}

impl Digest {
    pub fn new(job: Option<Job>) -> Self {
        Self {
            job,
            ..Self::default()
        }
    }

    pub fn is_blank(&self) -> bool {
        self.ours + self.foreign + self.cut_off == 0
    }

    pub fn add(&mut self, line: &str) {
        let line = line.trim_start_matches('\u{feff}');
        // As from `journalctl -o json`.
        let entry = (line.starts_with('{') && line.contains(MARKER))
            .then(|| serde_json::from_str::<Value>(line).ok())
            .flatten();
        match log_line::parse(
            entry
                .as_ref()
                .and_then(|entry| entry["MESSAGE"].as_str())
                .unwrap_or(line),
        ) {
            Parsed::Foreign => {
                self.foreign += 1;
                self.not_understood += u64::from(line.contains(MARKER));
                self.naming_the_job +=
                    u64::from(self.job.is_some_and(|job| names_job(line, job.id)));
            }
            Parsed::CutOff => self.cut_off += 1,
            Parsed::Ours { prefix, fields } => {
                let mut fields: Fields = fields
                    .into_iter()
                    .map(|(key, value)| (key.into(), value))
                    .collect();
                fields.insert("time".into(), log_line::time_of(prefix).into());
                self.ours += 1;
                match self.job {
                    None => self.total(&fields),
                    Some(job) if job.has_line(&fields) => self.job_history.push(fields),
                    Some(_) => {}
                }
            }
        }
    }

    fn total(&mut self, fields: &Fields) {
        if field(fields, "event") == "usage" {
            return;
        }
        let ids = fields
            .get("ids")
            .map_or(field(fields, "id"), String::as_str);
        let mut ids: Vec<_> = ids.split(',').collect();
        ids.dedup();
        for (table, keys) in [
            (&mut self.by_finding, ids),
            (&mut self.by_owner, vec![field(fields, "owner")]),
            (&mut self.by_node, vec![field(fields, "node")]),
            (&mut self.by_user, vec![field(fields, "uid")]),
        ] {
            for key in keys {
                let counts = table.entry(key.into()).or_default();
                match field(fields, "event") {
                    "refused" => counts.refusals += 1,
                    "oom" => {
                        counts.oom_kills +=
                            field(fields, "kills").parse::<u32>().map_or(1, u64::from)
                    }
                    // The finding that it was for has a line of its own.
                    "ended" | "requeued" => {}
                    _ => counts.findings += 1,
                }
            }
        }
    }

    /// `passwd` names the users that it knows.
    pub fn text(&self, passwd: &str) -> String {
        let user = |uid: &str| {
            let name = passwd
                .lines()
                .find(|line| line.split(':').nth(2) == Some(uid))
                .and_then(|line| line.split(':').next());
            name.map_or(uid.into(), |name| format!("{name} ({uid})"))
        };
        let mut text = match self.job {
            Some(job) => self.tell(job),
            None if self.ours == 0 => {
                format!("no line from the plugin was found; {WHERE_TO_LOOK}\n")
            }
            None => [
                table("finding", &self.by_finding, str::to_owned),
                table("owner", &self.by_owner, str::to_owned),
                table("node", &self.by_node, str::to_owned),
                table("user", &self.by_user, user),
            ]
            .concat(),
        };
        let (ours, foreign) = (count(self.ours, "line"), count(self.foreign, "other line"));
        let _ = writeln!(
            text,
            "read {ours} from the plugin; skipped {foreign} and {} cut off",
            self.cut_off
        );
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
    fn in_order(&self) -> Vec<&Fields> {
        let mut job_history: Vec<_> = self.job_history.iter().collect();
        if job_history
            .iter()
            .all(|fields| field(fields, "time").starts_with(|c: char| c.is_ascii_digit()))
        {
            job_history.sort_by_key(|fields| field(fields, "time"));
        }
        job_history
    }

    fn tell(&self, job: Job) -> String {
        let mut text = String::new();
        for fields in self.in_order() {
            let [time, node, step, id, message] =
                ["time", "node", "step", "id", "msg"].map(|key| field(fields, key));
            let what = match field(fields, "event") {
                "refused" => format!(
                    "refused for {}",
                    fields.get("ids").map_or(id, String::as_str)
                ),
                "usage" => message.into(),
                "ended" | "requeued" => format!("{} for {id}", field(fields, "event")),
                _ => format!(
                    "{} {id}: {message}",
                    field(fields, "level").to_ascii_uppercase()
                ),
            };
            let in_array = fields
                .get("array")
                .map_or(String::new(), |task| format!(" (array task {task})"));
            let line = format!(
                "{time} {node} {}.{step}{in_array} {what}",
                field(fields, "job")
            );
            let _ = writeln!(text, "{}", printable(line.trim_start()));
            if field(fields, "event") != "refused" {
                details(fields)
                    .iter()
                    .for_each(|line| _ = writeln!(text, "    {}", printable(line)));
            }
        }
        match (text.is_empty(), self.naming_the_job) {
            (false, _) => text + "\n",
            // Slurm's own lines have the task's job id, which we do not know.
            (true, 0) if job.task.is_none() => format!(
                "these logs have nothing about job {job}, not even from Slurm; it may have run on other nodes, or be in an older log\n"
            ),
            (true, _) if job.task.is_some() => format!(
                "the plugin logged nothing about job {job} in these logs; it may have run on other nodes, or be in an older log. \
                 Also try the task's own job id, which `sacct -j {job} -o JobIDRaw` shows\n"
            ),
            (true, _) => {
                format!(
                    "the plugin logged nothing about job {job} in these logs; {WHERE_TO_LOOK}\n"
                )
            }
        }
    }

    pub fn json(&self) -> impl Serialize {
        let (lines, schema) = (
            Lines {
                cut_off: self.cut_off,
                foreign: self.foreign,
                ours: self.ours,
            },
            JSON_SCHEMA,
        );
        let Self {
            by_finding: findings,
            by_node: nodes,
            by_owner: owners,
            by_user: users,
            ..
        } = self;
        match self.job {
            Some(Job { id, task }) => Json::Story {
                events: self.in_order(),
                job: id,
                lines,
                schema,
                task,
            },
            None => Json::Totals {
                findings,
                lines,
                nodes,
                owners,
                schema,
                users,
            },
        }
    }
}

/// As in `[4182.0]`, `JobId=4182` or `StepId=4182.batch`.
fn names_job(line: &str, job: u32) -> bool {
    let after_marks = ["[", "Id="]
        .into_iter()
        .flat_map(|mark| line.split(mark).skip(1));
    after_marks
        .filter_map(|rest| rest.strip_prefix(&job.to_string()))
        .any(|rest| rest.starts_with(['.', ' ', '\n']))
}

fn field<'a>(fields: &'a Fields, key: &str) -> &'a str {
    fields.get(key).map_or("?", String::as_str)
}

fn details(fields: &Fields) -> Vec<String> {
    let show = |keys: &[&str]| {
        let parts = keys.iter().filter_map(|key| {
            let value = fields.get(*key)?;
            let is_size = !["comm", "pid", "rank", "scope", "action"].contains(key);
            Some(match value.parse().ok().filter(|_| is_size) {
                Some(bytes) => format!("{key} {}", protocol::finding::Bytes(bytes)),
                None => format!("{key} {value}"),
            })
        });
        parts.collect::<Vec<_>>().join(", ")
    };
    let cause = fields.get("cause").map(|cause| format!("cause: {cause}"));
    let lines = [
        show(&["comm", "pid", "rank", "held", "action"]),
        show(&[
            "scope", "limit", "anon", "shmem", "cache", "kernel", "leftover",
        ]),
    ];
    cause
        .into_iter()
        .chain(lines)
        .filter(|line| !line.is_empty())
        .collect()
}

fn table(heading: &str, rows: &Table, name: impl Fn(&str) -> String) -> String {
    let mut rows: Vec<_> = rows.iter().collect();
    rows.sort_by_key(|(_, counts)| {
        std::cmp::Reverse((counts.refusals + counts.oom_kills, counts.findings))
    });
    let shown: Vec<_> = rows
        .iter()
        .take(ROWS_SHOWN)
        .map(|(key, counts)| (excerpt(&name(key)), counts))
        .collect();
    let width = shown
        .iter()
        .map(|(name, _)| name.len())
        .fold(20, usize::max);
    let mut text = format!("{heading:width$}  findings  refusals  OOM kills\n");
    for (
        name,
        Counts {
            findings,
            refusals,
            oom_kills,
        },
    ) in shown
    {
        let _ = writeln!(
            text,
            "{name:width$}  {findings:8}  {refusals:8}  {oom_kills:9}"
        );
    }
    if rows.len() > ROWS_SHOWN {
        let _ = writeln!(
            text,
            "and {} more, which --format json lists",
            rows.len() - ROWS_SHOWN
        );
    }
    text + "\n"
}
