//! Counts the plugin's log lines by finding, owner, node and user.

use super::fields::{Fields, field, finding_ids};
use super::table::{self, Row, user_name};
use protocol::finding::text::{excerpt, list};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A refusal is logged by each node that has the fault, and counted so.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    findings: u64,
    pub oom_kills: u64,
    refusals: u64,
}

impl Counts {
    /// A kill is a finding too. So is the reason for a refusal, even if its own line was not read.
    fn times_found(&self) -> u64 {
        (self.findings + self.oom_kills).max(self.refusals)
    }
}

pub type Table = BTreeMap<String, Counts>;

/// For each node, how often each of its own faults was found.
pub type NodeFaults = BTreeMap<String, BTreeMap<String, u64>>;

#[derive(Default)]
pub struct Totals {
    pub by_finding: Table,
    pub by_owner: Table,
    pub by_node: Table,
    pub by_user: Table,
    pub node_faults: NodeFaults,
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
        if is_a_fault_of_the_node(fields) {
            let node = field(fields, "node").into();
            let faults = self.node_faults.entry(node).or_default();
            *faults.entry(field(fields, "id").into()).or_default() += 1;
        }
    }

    pub fn text(&self, passwd: &str) -> String {
        let mut text = counts_table("finding", &self.by_finding, str::to_owned);
        text += &counts_table("owner", &self.by_owner, str::to_owned);
        text += &self.nodes_table();
        text += &counts_table("user", &self.by_user, |uid| user_name(passwd, uid));
        text
    }

    fn nodes_table(&self) -> String {
        if self.node_faults.is_empty() {
            return "no node has a fault of its own in these lines\n\n".into();
        }
        let mut nodes: Vec<_> = self.node_faults.iter().collect();
        nodes.sort_by_key(|(_, faults)| Reverse(faults.values().sum::<u64>()));
        let mut rows = Vec::new();
        for (key, faults) in nodes {
            let mut faults: Vec<_> = faults.iter().collect();
            faults.sort_by_key(|(_, times)| Reverse(**times));
            let named = faults
                .iter()
                .map(|(id, times)| format!("{} ({times})", excerpt(id)));
            let cells = vec![list(named)];
            rows.push(Row { key, cells });
        }
        table::text("node", &["its own faults"], &rows, str::to_owned)
    }
}

/// Other events only repeat a finding, and a requeue is logged by a node that may be healthy.
fn is_a_fault_of_the_node(fields: &Fields) -> bool {
    field(fields, "owner") == "node"
        && matches!(field(fields, "event"), "finding" | "oom")
        && matches!(field(fields, "level"), "warn" | "fail")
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

/// The rows that have cost most steps come first.
fn counts_table(heading: &str, table: &Table, name: impl Fn(&str) -> String) -> String {
    let mut entries: Vec<_> = table.iter().collect();
    entries.retain(|(_, counts)| counts.times_found() > 0);
    entries
        .sort_by_key(|(_, counts)| Reverse((counts.refusals + counts.oom_kills, counts.findings)));
    let mut rows = Vec::new();
    for (key, counts) in entries {
        let cells = vec![
            counts.times_found().to_string(),
            counts.refusals.to_string(),
        ];
        rows.push(Row { key, cells });
    }
    table::text(heading, &["findings", "refusals"], &rows, name)
}
