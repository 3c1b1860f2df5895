//! Counts the plugin's log lines by finding, owner, node and user.

use super::fields::{Fields, field, finding_ids};
use protocol::finding::text::excerpt;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;

const ROWS_SHOWN: usize = 20;
const NARROWEST_NAME_COLUMN: usize = 20;

/// A refusal is logged by each node that has the fault, and counted so.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    findings: u64,
    oom_kills: u64,
    refusals: u64,
}

pub type Table = BTreeMap<String, Counts>;

#[derive(Default)]
pub struct Totals {
    pub by_finding: Table,
    pub by_owner: Table,
    pub by_node: Table,
    pub by_user: Table,
}

impl Totals {
    pub fn add(&mut self, fields: &Fields) {
        if field(fields, "event") == "usage" {
            return;
        }
        let mut ids: Vec<_> = finding_ids(fields).split(',').collect();
        ids.dedup();
        for id in ids {
            count_in(&mut self.by_finding, id, fields);
        }
        count_in(&mut self.by_owner, field(fields, "owner"), fields);
        count_in(&mut self.by_node, field(fields, "node"), fields);
        count_in(&mut self.by_user, field(fields, "uid"), fields);
    }

    pub fn text(&self, passwd: &str) -> String {
        let mut text = table("finding", &self.by_finding, str::to_owned);
        text += &table("owner", &self.by_owner, str::to_owned);
        text += &table("node", &self.by_node, str::to_owned);
        text += &table("user", &self.by_user, |uid| user_name(passwd, uid));
        text
    }
}

fn count_in(table: &mut Table, key: &str, fields: &Fields) {
    let counts = table.entry(key.into()).or_default();
    match field(fields, "event") {
        "refused" => counts.refusals += 1,
        "oom" => {
            let kills: u32 = field(fields, "kills").parse().unwrap_or(1);
            counts.oom_kills += u64::from(kills);
        }
        // The finding that caused such an event has a line of its own.
        "ended" | "requeued" => {}
        _ => counts.findings += 1,
    }
}

fn user_name(passwd: &str, uid: &str) -> String {
    for line in passwd.lines() {
        let mut columns = line.split(':');
        let name = columns.next().unwrap_or_default();
        let _password = columns.next();
        if columns.next() == Some(uid) {
            return format!("{name} ({uid})");
        }
    }
    uid.into()
}

/// Formats the worst rows. `name` turns a row's key into what is shown.
fn table(heading: &str, rows: &Table, name: impl Fn(&str) -> String) -> String {
    let mut rows: Vec<_> = rows.iter().collect();
    rows.sort_by_key(|(_, counts)| Reverse((counts.refusals + counts.oom_kills, counts.findings)));
    let shown: Vec<_> = rows
        .iter()
        .take(ROWS_SHOWN)
        .map(|(key, counts)| (excerpt(&name(key)), counts))
        .collect();
    let longest_name = shown.iter().map(|(name, _)| name.len()).max();
    let width = longest_name.unwrap_or(0).max(NARROWEST_NAME_COLUMN);

    let mut text = format!("{heading:width$}  findings  refusals  OOM kills\n");
    for (name, counts) in shown {
        let _ = writeln!(
            text,
            "{name:width$}  {:8}  {:8}  {:9}",
            counts.findings, counts.refusals, counts.oom_kills
        );
    }
    if rows.len() > ROWS_SHOWN {
        let hidden = rows.len() - ROWS_SHOWN;
        let _ = writeln!(text, "and {hidden} more, which --format json lists");
    }
    text + "\n"
}
