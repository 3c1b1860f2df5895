//! Findings that wait to be printed. Each is kept once, however many nodes have it.

use crate::prelude::*;
use alloc::collections::BTreeMap;
use protocol::finding::{Finding, Id, Level, Owner, Subject};
use protocol::report::{self, hostlist};

/// When two nodes have the same finding. In this order, FAILs are printed first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    is_lesser: bool,
    id: Id,
    level: Level,
    owner: Owner,
    subject: Subject,
}

impl Key {
    pub fn of(finding: &Finding) -> Self {
        let Finding {
            id, level, owner, ..
        } = *finding;
        Self {
            is_lesser: level != Level::Fail,
            id,
            level,
            owner,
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

#[derive(Default)]
pub struct Merged(BTreeMap<Key, Entry>);

impl Merged {
    /// Of nodes with a figure named `peak`, the highest speaks for all.
    pub fn add(&mut self, key: Key, finding: Finding, nodes: &[String]) {
        let new = || Entry {
            finding: finding.clone(),
            nodes: Vec::new(),
            figures_differ: false,
        };
        let entry = self.0.entry(key).or_insert_with(new);
        entry.figures_differ |= entry.finding
            != Finding {
                audience: entry.finding.audience,
                ..finding.clone()
            };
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

    pub fn take(&mut self) -> Vec<(Key, String)> {
        let text = |Entry {
                        mut finding,
                        nodes,
                        figures_differ,
                    }| {
            if figures_differ {
                finding.message += &format!(" (figures from {})", nodes[0]);
            }
            report::for_user(
                &finding,
                &hostlist::compress(nodes.iter().map(String::as_str)),
            )
        };
        core::mem::take(&mut self.0)
            .into_iter()
            .map(|(key, entry)| (key, text(entry)))
            .collect()
    }

    pub fn take_text(&mut self) -> String {
        self.take().into_iter().map(|(_, text)| text).collect()
    }
}
