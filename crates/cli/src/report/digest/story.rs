//! Tells what the plugin logged about one job, event by event.

use super::fields::{Fields, field, finding_ids};
use protocol::finding::Bytes;
use protocol::finding::text::printable;
use std::fmt::Write;

const PROCESS_KEYS: &[&str] = &["comm", "pid", "rank", "held", "action"];
const MEMORY_KEYS: &[&str] = &[
    "scope", "limit", "anon", "shmem", "cache", "kernel", "leftover",
];
/// The values of all other keys above are numbers of bytes.
const KEYS_WITHOUT_SIZE: &[&str] = &["comm", "pid", "rank", "scope", "action"];

pub fn text(events: &[&Fields]) -> String {
    let mut text = String::new();
    for fields in events {
        let _ = writeln!(text, "{}", printable(headline(fields).trim_start()));
        if field(fields, "event") == "refused" {
            continue;
        }
        for line in details(fields) {
            let _ = writeln!(text, "    {}", printable(&line));
        }
    }
    text + "\n"
}

fn headline(fields: &Fields) -> String {
    let time = field(fields, "time");
    let node = field(fields, "node");
    let job = field(fields, "job");
    let step = field(fields, "step");
    let in_array = match fields.get("array") {
        Some(task) => format!(" (array task {task})"),
        None => String::new(),
    };
    let what = what_happened(fields);
    format!("{time} {node} {job}.{step}{in_array} {what}")
}

fn what_happened(fields: &Fields) -> String {
    let id = field(fields, "id");
    let message = field(fields, "msg");
    let event = field(fields, "event");
    match event {
        "refused" => format!("refused for {}", finding_ids(fields)),
        "usage" => message.into(),
        "ended" | "requeued" => format!("{event} for {id}"),
        _ => {
            let level = field(fields, "level").to_ascii_uppercase();
            format!("{level} {id}: {message}")
        }
    }
}

fn details(fields: &Fields) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(cause) = fields.get("cause") {
        lines.push(format!("cause: {cause}"));
    }
    for keys in [PROCESS_KEYS, MEMORY_KEYS] {
        let line = list_values(fields, keys);
        if !line.is_empty() {
            lines.push(line);
        }
    }
    lines
}

fn list_values(fields: &Fields, keys: &[&str]) -> String {
    let mut parts = Vec::new();
    for key in keys {
        let Some(value) = fields.get(*key) else {
            continue;
        };
        if !KEYS_WITHOUT_SIZE.contains(key)
            && let Ok(bytes) = value.parse()
        {
            parts.push(format!("{key} {}", Bytes(bytes)));
        } else {
            parts.push(format!("{key} {value}"));
        }
    }
    parts.join(", ")
}
