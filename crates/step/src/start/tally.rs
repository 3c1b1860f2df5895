//! Merges the nodes' reports. A finding is kept once, however many nodes have it.

use crate::prelude::*;
use crate::whole::merged::{Key, Merged};
use alloc::collections::{BTreeMap, BTreeSet};
use protocol::finding::{Area, Finding, Id, Level, Owner};
use protocol::report::{self, Refused, StepName, hostlist};
use protocol::wire::{Blame, NodeReport};

/// Compares the nodes' fabrics. Only the checks know what is in the description of one.
pub trait Fabrics {
    fn add(&mut self, component: u32, node: &str, fabric: &str);

    /// Compares the nodes that have been added, and forgets them.
    fn take_differences(&mut self) -> Vec<Difference>;
}

/// How some nodes differ from the rest.
pub struct Difference {
    pub nodes: Vec<String>,
    pub finding: Finding,
}

#[derive(Default)]
pub struct Tally {
    /// Each node is here with its component, since one node can run two components of a heterogeneous step.
    heard: BTreeSet<(u32, String)>,
    tasks_heard: u64,
    step_tasks: u64,
    /// They are taken out as they are printed.
    findings: Merged,
    /// These nodes have a FAIL about their own fabric.
    with_own_fault: BTreeSet<String>,
    refuses_for: BTreeSet<Id>,
    refusing_nodes: BTreeSet<String>,
    /// A refusal is not certain to be a node's fault.
    has_other_blame: bool,
    is_strict: bool,
    shows_differences: bool,
    user_may_skip: bool,
}

impl Tally {
    pub fn add(&mut self, report: NodeReport, fabrics: &mut impl Fabrics) {
        let is_new = self.heard.insert((report.component, report.node.clone()));
        if !is_new {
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
            if finding.level == Level::Fail && finding.id.area() == Area::Rdma {
                self.with_own_fault.insert(report.node.clone());
            }
            let nodes = core::slice::from_ref(&report.node);
            self.findings.add(Key::of(&finding), finding, nodes);
        }
        if let Some(fabric) = &report.fabric {
            fabrics.add(report.component, &report.node, fabric);
        }
    }

    /// Returns what each odd node should log.
    pub fn add_differences(
        &mut self,
        differences: Vec<Difference>,
    ) -> BTreeMap<String, Vec<Finding>> {
        let mut by_node: BTreeMap<String, Vec<Finding>> = BTreeMap::new();
        for Difference { nodes, finding } in differences {
            // That they differ only follows from what has been said about them.
            if nodes.iter().all(|node| self.with_own_fault.contains(node)) {
                continue;
            }
            for node in &nodes {
                let own = by_node.entry(node.clone()).or_default();
                own.push(finding.clone());
            }
            let is_a_fail = finding.level == Level::Fail;
            if self.is_strict && is_a_fail {
                self.refuses_for.insert(finding.id);
                self.refusing_nodes.extend(nodes.iter().cloned());
                self.has_other_blame |= finding.owner != Owner::Node;
            }
            if self.shows_differences || is_a_fail {
                self.findings.add(Key::of(&finding), finding, &nodes);
            }
        }
        by_node
    }

    pub fn tasks_heard(&self) -> u64 {
        self.tasks_heard
    }

    pub fn missing_tasks(&self) -> u64 {
        self.step_tasks.saturating_sub(self.tasks_heard)
    }

    pub fn is_refused(&self) -> bool {
        !self.refuses_for.is_empty()
    }

    /// Returns a host list.
    pub fn refusing_nodes(&self) -> String {
        hostlist::compress(self.refusing_nodes.iter().map(String::as_str))
    }

    /// Returns `None` unless the step is refused. The first of the refusing nodes acts for all.
    pub fn blame_for(&self, node: &str) -> Option<Blame> {
        if self.refusing_nodes.first()? != node {
            return Some(Blame::LeftToAnother);
        }
        if self.has_other_blame {
            return Some(Blame::NotTheNodes);
        }
        let refusing = self.refusing_nodes.len();
        if refusing > 1 && refusing >= self.heard.len() {
            return Some(Blame::Shared);
        }
        Some(Blame::Nodes(self.refusing_nodes()))
    }

    /// Returns the findings that have not been printed yet.
    pub fn take_text(&mut self, step: &StepName) -> String {
        self.findings.take_text(step)
    }

    pub fn refusal(&self, step: &StepName, refused: Refused) -> String {
        let ids: Vec<Id> = self.refuses_for.iter().copied().collect();
        report::refusal_with_fields(step, refused, &ids, skip_option(self.user_may_skip))
    }
}

pub fn skip_option(user_may_skip: bool) -> Option<&'static str> {
    if user_may_skip {
        Some("--preflight-skip")
    } else {
        None
    }
}
