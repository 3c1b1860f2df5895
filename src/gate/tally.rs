//! Merges the nodes' reports. A finding is kept once, however many nodes have it.

use super::compare;
use super::wire::NodeReport;
use crate::checks::Summary;
use crate::finding::{Finding, Id, Level};
use crate::report::{self, hostlist};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

struct Merged {
    finding: Finding,
    /// The first is the one whose figures `finding` has.
    nodes: Vec<String>,
    figures_differ: bool,
}

#[derive(Default)]
pub struct Tally {
    heard: HashSet<(u32, String)>,
    tasks_heard: u64,
    step_tasks: u64,
    /// By id, level and wording. Taken out as they are printed.
    findings: BTreeMap<(Id, Level, String), Merged>,
    fabrics: BTreeMap<u32, BTreeMap<Summary, Vec<String>>>,
    refuses_for: BTreeSet<Id>,
    is_strict: bool,
    shows_differences: bool,
    user_may_skip: bool,
}

/// The text without its figures, so that "1 MiB free" and "900 KiB free" are one fault.
/// A number that is part of a name, as in `mlx5_3:1`, stays.
fn wording(finding: &Finding) -> String {
    let texts = [Some(&finding.message), finding.cause.as_ref()].into_iter().flatten();
    let is_figure = |word: &&str| {
        let word = word.trim_matches([',', ';', '(', ')']);
        word.bytes().all(|byte| b"0123456789.,-".contains(&byte))
            || word == "B"
            || word.len() == 3 && word.ends_with("iB")
    };
    texts.flat_map(|text| text.split(' ')).filter(|word| !is_figure(word)).collect()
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
        self.refuses_for.extend(report.refuses_for);
        for finding in report.findings {
            self.merge(finding, std::slice::from_ref(&report.node));
        }
        if let Some(fabric) = report.fabric {
            self.fabrics.entry(report.component).or_default().entry(fabric).or_default().push(report.node);
        }
    }

    fn merge(&mut self, finding: Finding, nodes: &[String]) {
        let key = (finding.id, finding.level, wording(&finding));
        let merged = self.findings.entry(key).or_insert_with(|| Merged {
            finding: finding.clone(),
            nodes: Vec::new(),
            figures_differ: false,
        });
        merged.figures_differ |= merged.finding != finding;
        merged.nodes.extend_from_slice(nodes);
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
        for groups in std::mem::take(&mut self.fabrics).values() {
            for (nodes, finding) in compare::differences(groups) {
                nodes.iter().for_each(|node| by_node.entry(node.clone()).or_default().push(finding.clone()));
                if self.is_strict && finding.level == Level::Fail {
                    self.refuses_for.insert(finding.id);
                }
                if self.shows_differences || finding.level == Level::Fail {
                    self.merge(finding, nodes);
                }
            }
        }
        by_node
    }

    /// The findings that have not been printed yet.
    pub fn take_text(&mut self) -> String {
        let texts = std::mem::take(&mut self.findings).into_values().map(
            |Merged { mut finding, nodes, figures_differ }| {
                if figures_differ {
                    finding.message += &format!(" (figures from {})", nodes[0]);
                }
                report::for_user(&finding, &hostlist::compress(nodes.iter().map(String::as_str)), &[])
            },
        );
        texts.collect()
    }

    pub fn refusal(&self, subject: &str, refused: report::Refused) -> String {
        let ids: Vec<_> = self.refuses_for.iter().copied().collect();
        report::refusal(subject, refused, &ids, self.user_may_skip.then_some("--preflight-skip"))
    }
}
