//! A step's OOM kills: one report for the first, and a total for those that follow it.

use super::ending::host_list;
use crate::history::Moment;
use crate::prelude::*;
use alloc::collections::BTreeSet;
use protocol::finding::Finding;
use protocol::finding::text::{count, printable};
use protocol::report::{self, StepName};
use protocol::wire::Kills;

/// After so long without another kill, the step has survived.
/// Tasks that fight for memory die slowly, and they slow down the watcher that tells of it.
const RUNS_ON: Duration = Duration::from_secs(20);
/// A batch script may run one program after another, so a much later kill gets a report of its own.
const NEW_STORM: Duration = Duration::from_secs(600);

/// The report of a storm's first kill, and the node that it is about.
struct FirstKill {
    report: Finding,
    node: String,
}

/// What to say if the step survives.
struct Outlook {
    words: String,
    last_kill: Moment,
}

/// The step's OOM kills.
#[derive(Default)]
pub struct Storm {
    /// The first kill is kept only until it is printed.
    unprinted: Option<FirstKill>,
    started: Option<Moment>,
    nodes: BTreeSet<String>,
    kills: u64,
    reported: u64,
    outlook: Option<Outlook>,
}

impl Storm {
    pub fn add(&mut self, node: &str, kills: Kills, now: Moment) {
        self.kills = self.kills.saturating_add(kills.count);
        self.nodes.insert(node.into());
        if let Some(report) = kills.report
            && self.started.is_none_or(|started| now > started + NEW_STORM)
        {
            self.unprinted = Some(FirstKill {
                report,
                node: node.into(),
            });
            self.started = Some(now);
            self.reported += 1;
            self.outlook = kills.outlook.map(|words| Outlook {
                words,
                last_kill: now,
            });
        }
        if let Some(outlook) = &mut self.outlook {
            outlook.last_kill = now;
        }
    }

    pub fn take_report(&mut self, step: &StepName) -> String {
        let Some(FirstKill { mut report, node }) = self.unprinted.take() else {
            return String::new();
        };
        if self.nodes.len() > 1
            && let Some(first_line) = report.details.first_mut()
        {
            *first_line += &format!("; this was the first, on {node}");
        }
        report::with_fields(&report, step, &host_list(&self.nodes))
    }

    /// Returns when to say that the step has survived.
    pub fn outlook_due(&self) -> Option<Moment> {
        let outlook = self.outlook.as_ref()?;
        Some(outlook.last_kill + RUNS_ON)
    }

    pub fn take_outlook(&mut self) -> String {
        match self.outlook.take() {
            Some(outlook) => format!("preflight: {}\n", printable(&outlook.words)),
            None => String::new(),
        }
    }

    /// Returns a line with the number of all kills, if some were reported and others were not.
    pub fn total(&self, step: &StepName) -> Option<String> {
        if self.reported == 0 || self.kills <= self.reported {
            return None;
        }
        let kills = count(self.kills, "OOM kill");
        let nodes = host_list(&self.nodes);
        Some(format!(
            "preflight: {kills} in step {step} in total, on {nodes}\n"
        ))
    }
}
