//! Merges the nodes' reports. A finding is kept once, however many nodes have it.

use super::compare;
use checks::forecast::summary::Summary;
use protocol::finding::{Finding, Id, Level, Owner};
use protocol::report::{self, hostlist};
use protocol::wire::{Blame, NodeReport};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use step::whole::merged::{Key, Merged};

#[derive(Default)]
pub struct Tally {
    heard: HashSet<(u32, String)>,
    tasks_heard: u64,
    step_tasks: u64,
    /// Taken out as they are printed.
    findings: Merged,
    fabrics: BTreeMap<u32, BTreeMap<Summary, Vec<String>>>,
    /// Nodes whose fabric has a FAIL of its own.
    with_own_fault: HashSet<String>,
    refuses_for: BTreeSet<Id>,
    refusing_nodes: BTreeSet<String>,
    /// A refusal is not certain to be a node's fault.
    has_other_blame: bool,
    is_strict: bool,
    shows_differences: bool,
    user_may_skip: bool,
}

impl Tally {
    pub fn add(&mut self, report: NodeReport) {
        if !self.heard.insert((report.component, report.node.clone())) {
            return;
        }
        self.tasks_heard += u64::from(report.local_tasks);
        self.step_tasks = self.step_tasks.max(report.step_tasks.into());
        self.is_strict |= report.wait_ms.is_some();
        self.shows_differences |= report.shows_differences;
        self.user_may_skip = report.user_may_skip;
        if !report.refuses_for.is_empty() {
            self.refusing_nodes.insert(report.node.clone());
            self.has_other_blame |= !report.is_at_fault;
        }
        self.refuses_for.extend(report.refuses_for);
        for finding in report.findings {
            if finding.level == Level::Fail && finding.id.area() == "rdma" {
                self.with_own_fault.insert(report.node.clone());
            }
            self.findings.add(
                Key::of(&finding),
                finding,
                std::slice::from_ref(&report.node),
            );
        }
        if let Some(fabric) = report
            .fabric
            .and_then(|text| serde_json::from_str(&text).ok())
        {
            self.fabrics
                .entry(report.component)
                .or_default()
                .entry(fabric)
                .or_default()
                .push(report.node);
        }
    }

    pub fn tasks_heard(&self) -> u64 {
        self.tasks_heard
    }

    pub fn refusing_nodes(&self) -> String {
        hostlist::compress(self.refusing_nodes.iter().map(String::as_str))
    }

    pub fn blame_for(&self, node: &str) -> Option<Blame> {
        let first = self.refusing_nodes.first()?;
        Some(match self.refusing_nodes.len() {
            _ if first != node => Blame::LeftToAnother,
            _ if self.has_other_blame => Blame::NotTheNodes,
            refusing if refusing > 1 && refusing >= self.heard.len() => Blame::Shared,
            _ => Blame::Nodes(self.refusing_nodes()),
        })
    }

    pub fn missing_tasks(&self) -> u64 {
        self.step_tasks.saturating_sub(self.tasks_heard)
    }

    pub fn is_refused(&self) -> bool {
        !self.refuses_for.is_empty()
    }

    /// Compares the nodes that have reported, and returns what each odd one should log.
    pub fn compare_nodes(&mut self) -> HashMap<String, Vec<Finding>> {
        let mut by_node = HashMap::<_, Vec<_>>::new();
        let fabrics = std::mem::take(&mut self.fabrics);
        for (nodes, finding) in compare::differences(fabrics.values()) {
            // That it differs only follows from what has been said about it.
            if nodes.iter().all(|node| self.with_own_fault.contains(node)) {
                continue;
            }
            nodes.iter().for_each(|node| {
                by_node
                    .entry(node.clone())
                    .or_default()
                    .push(finding.clone())
            });
            if self.is_strict && finding.level == Level::Fail {
                self.refuses_for.insert(finding.id);
                self.refusing_nodes.extend(nodes.iter().cloned());
                self.has_other_blame |= finding.owner != Owner::Node;
            }
            if self.shows_differences || finding.level == Level::Fail {
                self.findings.add(Key::of(&finding), finding, nodes);
            }
        }
        by_node
    }

    /// The findings that have not been printed yet.
    pub fn take_text(&mut self) -> String {
        self.findings.take_text()
    }

    pub fn refusal(&self, subject: &str, refused: report::Refused) -> String {
        let ids: Vec<_> = self.refuses_for.iter().copied().collect();
        report::refusal(
            subject,
            refused,
            &ids,
            self.user_may_skip.then_some("--preflight-skip"),
        )
    }
}
