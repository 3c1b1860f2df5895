//! Totals of the plugin's log lines, or the story of one job.

use super::formats::JSON_SCHEMA;
use super::logfmt::{self, MARKER, Parsed};
use crate::finding::text::{count, excerpt, printable};
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt::Write;

const ROWS_SHOWN: usize = 20;

/// A refusal is logged by each node that has the fault, and counted so.
#[derive(Clone, Copy, Default, Serialize)]
struct Counts {
    findings: u64,
    refusals: u64,
    oom_kills: u64,
}

type Fields = BTreeMap<String, String>;

#[derive(Default)]
pub struct Digest {
    job: Option<u32>,
    story: Vec<Fields>,
    by_finding: BTreeMap<String, Counts>,
    by_node: BTreeMap<String, Counts>,
    by_user: BTreeMap<String, Counts>,
    ours: u64,
    foreign: u64,
    cut_off: u64,
}

impl Digest {
    pub fn new(job: Option<u32>) -> Self {
        Self { job, ..Self::default() }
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
        match logfmt::parse(entry.as_ref().and_then(|entry| entry["MESSAGE"].as_str()).unwrap_or(line)) {
            Parsed::Foreign => self.foreign += 1,
            Parsed::CutOff => self.cut_off += 1,
            Parsed::Ours { prefix, fields } => {
                let mut fields: Fields = fields.into_iter().map(|(key, value)| (key.into(), value)).collect();
                fields.insert("time".into(), logfmt::time_of(prefix).into());
                self.ours += 1;
                match self.job {
                    None => self.total(&fields),
                    Some(job) if field(&fields, "job").parse() == Ok(job) => self.story.push(fields),
                    Some(_) => {}
                }
            }
        }
    }

    fn total(&mut self, fields: &Fields) {
        let ids = fields.get("ids").map_or(field(fields, "id"), String::as_str);
        let mut ids: Vec<_> = ids.split(',').collect();
        ids.dedup();
        for (table, keys) in [
            (&mut self.by_finding, ids),
            (&mut self.by_node, vec![field(fields, "node")]),
            (&mut self.by_user, vec![field(fields, "uid")]),
        ] {
            for key in keys {
                let counts = table.entry(key.into()).or_default();
                match field(fields, "event") {
                    "refused" => counts.refusals += 1,
                    "oom" => counts.oom_kills += field(fields, "kills").parse::<u32>().map_or(1, u64::from),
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
            None if self.ours == 0 => String::new(),
            None => [
                table("finding", &self.by_finding, str::to_owned),
                table("node", &self.by_node, str::to_owned),
                table("user", &self.by_user, user),
            ]
            .concat(),
        };
        let (ours, foreign) = (count(self.ours, "line"), count(self.foreign, "other line"));
        let _ = writeln!(text, "read {ours} of the plugin's; skipped {foreign} and {} cut off", self.cut_off);
        text
    }

    /// Slurm's own times sort as text. Other kinds keep the order in which they were read.
    fn in_order(&self) -> Vec<&Fields> {
        let mut story: Vec<_> = self.story.iter().collect();
        if story.iter().all(|fields| field(fields, "time").starts_with(|c: char| c.is_ascii_digit())) {
            story.sort_by_key(|fields| field(fields, "time"));
        }
        story
    }

    fn tell(&self, job: u32) -> String {
        let mut text = String::new();
        for fields in self.in_order() {
            let [time, node, step, id, message] =
                ["time", "node", "step", "id", "msg"].map(|key| field(fields, key));
            let what = match field(fields, "event") {
                "refused" => format!("refused for {}", fields.get("ids").map_or(id, String::as_str)),
                _ => format!("{} {id}: {message}", field(fields, "level").to_ascii_uppercase()),
            };
            let _ =
                writeln!(text, "{}", printable(format!("{time} {node} {job}.{step} {what}").trim_start()));
            if field(fields, "event") != "refused" {
                details(fields).iter().for_each(|line| _ = writeln!(text, "    {}", printable(line)));
            }
        }
        if text.is_empty() { format!("the plugin logged nothing about job {job}\n") } else { text + "\n" }
    }

    pub fn json(&self) -> Value {
        let lines = json!({"ours": self.ours, "foreign": self.foreign, "cut_off": self.cut_off});
        match self.job {
            Some(job) => {
                json!({"schema": JSON_SCHEMA, "lines": lines, "job": job, "events": self.in_order()})
            }
            None => json!({"schema": JSON_SCHEMA, "lines": lines,
                "findings": self.by_finding, "nodes": self.by_node, "users": self.by_user}),
        }
    }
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
                Some(bytes) => format!("{key} {}", crate::finding::Bytes(bytes)),
                None => format!("{key} {value}"),
            })
        });
        parts.collect::<Vec<_>>().join(", ")
    };
    let cause = fields.get("cause").map(|cause| format!("cause: {cause}"));
    let lines = [
        show(&["comm", "pid", "rank", "held", "action"]),
        show(&["scope", "limit", "anon", "shmem", "cache", "kernel", "leftover"]),
    ];
    cause.into_iter().chain(lines).filter(|line| !line.is_empty()).collect()
}

fn table(heading: &str, rows: &BTreeMap<String, Counts>, name: impl Fn(&str) -> String) -> String {
    let mut rows: Vec<_> = rows.iter().collect();
    rows.sort_by_key(|(_, counts)| std::cmp::Reverse((counts.refusals + counts.oom_kills, counts.findings)));
    let shown: Vec<_> =
        rows.iter().take(ROWS_SHOWN).map(|(key, counts)| (excerpt(&name(key)), counts)).collect();
    let width = shown.iter().map(|(name, _)| name.len()).fold(20, usize::max);
    let mut text = format!("{heading:width$}  findings  refusals  OOM kills\n");
    for (name, Counts { findings, refusals, oom_kills }) in shown {
        let _ = writeln!(text, "{name:width$}  {findings:8}  {refusals:8}  {oom_kills:9}");
    }
    if rows.len() > ROWS_SHOWN {
        let _ = writeln!(text, "and {} more, which --format json lists", rows.len() - ROWS_SHOWN);
    }
    text + "\n"
}
