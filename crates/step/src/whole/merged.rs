//! Findings that wait to be printed. Each is kept once, however many nodes have it.

use crate::prelude::*;
use alloc::collections::BTreeMap;
use protocol::finding::{Finding, Id, Level, Owner, Subject};
use protocol::report::{self, StepName, hostlist};

/// Two nodes have the same finding if its key is the same. Keys are ordered so that FAILs are printed first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// It is false for a FAIL, so that FAILs sort first.
    is_lesser: bool,
    id: Id,
    level: Level,
    owner: Owner,
    subject: Subject,
}

impl Key {
    pub fn of(finding: &Finding) -> Self {
        Self {
            is_lesser: finding.level != Level::Fail,
            id: finding.id,
            level: finding.level,
            owner: finding.owner,
            subject: finding.subject.clone(),
        }
    }
}

struct Entry {
    finding: Finding,
    /// The first is the one whose figures `finding` has.
    nodes: Vec<String>,
    figures_differ: bool,
}

impl Entry {
    fn into_text(mut self, step: &StepName) -> String {
        if self.figures_differ {
            self.finding.message += &format!(" (figures from {})", self.nodes[0]);
        }
        let hosts = hostlist::compress(self.nodes.iter().map(String::as_str));
        report::with_fields(&self.finding, step, &hosts)
    }
}

/// Findings, each with the nodes that have it.
#[derive(Default)]
pub struct Merged(BTreeMap<Key, Entry>);

impl Merged {
    /// Adds the finding of `nodes`. Among nodes with a figure named `peak`, the highest speaks for all.
    pub fn add(&mut self, key: Key, finding: Finding, nodes: &[String]) {
        let entry = self.0.entry(key).or_insert_with(|| Entry {
            finding: finding.clone(),
            nodes: Vec::new(),
            figures_differ: false,
        });
        // Findings that differ only in their audience have the same figures.
        let with_the_same_audience = Finding {
            audience: entry.finding.audience,
            ..finding.clone()
        };
        if entry.finding != with_the_same_audience {
            entry.figures_differ = true;
        }
        let first_new = entry.nodes.len();
        entry.nodes.extend_from_slice(nodes);
        if finding.number("peak") > entry.finding.number("peak") && !nodes.is_empty() {
            entry.nodes.swap(0, first_new);
            entry.finding = finding;
        }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Removes all findings, and returns each as the user reads it.
    pub fn take(&mut self, step: &StepName) -> Vec<(Key, String)> {
        core::mem::take(&mut self.0)
            .into_iter()
            .map(|(key, entry)| (key, entry.into_text(step)))
            .collect()
    }

    pub fn take_text(&mut self, step: &StepName) -> String {
        self.take(step).into_iter().map(|(_, text)| text).collect()
    }
}
