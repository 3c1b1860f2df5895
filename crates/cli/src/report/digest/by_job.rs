//! The answers that count jobs and not lines: who leaves memory unused, who is killed, and what requeues did.

use super::ledger::{Event, Ledger};
use super::memory::{Memory, Sums};
use super::requeues::Requeues;
use super::table::{self, Row, user_name};
use super::totals::Table;
use protocol::finding::Bytes;
use protocol::finding::text::count;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The keys of both maps are uids.
#[derive(Default, Serialize)]
pub struct ByJob {
    killed_jobs: BTreeMap<String, u64>,
    memory: BTreeMap<String, Memory>,
    requeues: Requeues,
}

impl ByJob {
    pub fn of(ledger: &mut Ledger) -> Self {
        let mut answers = Self::default();
        let mut sums: BTreeMap<u32, Sums> = BTreeMap::new();
        for entries in ledger.jobs() {
            let uid = entries[0].uid;
            sums.entry(uid).or_default().add_job(entries);
            answers.requeues.add_job(entries);
            if entries
                .iter()
                .any(|entry| matches!(entry.event, Event::Killed))
            {
                *answers.killed_jobs.entry(uid.to_string()).or_default() += 1;
            }
        }
        for (uid, sums) in sums {
            if let Some(memory) = sums.memory() {
                answers.memory.insert(uid.to_string(), memory);
            }
        }
        answers
    }

    /// `by_user` has the number of kills, of which one job can have hundreds.
    pub fn text(&self, by_user: &Table, passwd: &str) -> String {
        self.kills_table(by_user, passwd) + &self.requeues.text() + &self.memory_table(passwd)
    }

    fn kills_table(&self, by_user: &Table, passwd: &str) -> String {
        let mut users: Vec<_> = self.killed_jobs.iter().collect();
        users.sort_by_key(|(_, jobs)| Reverse(**jobs));
        let mut rows = Vec::new();
        for (key, jobs) in users {
            let kills = by_user.get(key).map_or(0, |counts| counts.oom_kills);
            let cells = vec![jobs.to_string(), kills.to_string()];
            rows.push(Row { key, cells });
        }
        let name = |uid: &str| user_name(passwd, uid);
        table::text("killed most", &["jobs", "OOM kills"], &rows, name)
    }

    fn memory_table(&self, passwd: &str) -> String {
        let mut users: Vec<_> = self.memory.iter().collect();
        users.sort_by(|(_, one), (_, other)| {
            other.unused_gib_hours.total_cmp(&one.unused_gib_hours)
        });
        let mut rows = Vec::new();
        let mut without_length = 0;
        for (key, memory) in users {
            without_length += memory.jobs_without_length;
            let cells = memory_cells(memory);
            rows.push(Row { key, cells });
        }
        let columns = [
            "jobs",
            "mean request",
            "mean need",
            "reserved GiB-h",
            "unused GiB-h",
        ];
        let name = |uid: &str| user_name(passwd, uid);
        let mut text = table::text("most unused memory", &columns, &rows, name);
        if without_length > 0 {
            text += &format!(
                "the hours leave out {}, for which an earlier release logged no length\n",
                count(without_length, "job")
            );
        }
        text
    }
}

fn memory_cells(memory: &Memory) -> Vec<String> {
    let hours = |hours: f64| {
        if memory.jobs_without_length == memory.jobs {
            return "?".into();
        }
        format!("{hours:.1}")
    };
    vec![
        memory.jobs.to_string(),
        Bytes(memory.mean_requested).to_string(),
        Bytes(memory.mean_needed).to_string(),
        hours(memory.reserved_gib_hours),
        hours(memory.unused_gib_hours),
    ]
}
