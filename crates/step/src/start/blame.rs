//! Whose fault a node's FAILs are, as far as that node can tell alone.

use crate::facts::Step;
use protocol::finding::{Finding, Id, Level, Owner, Subject};
use protocol::wire::Blame;

pub fn fails(findings: &[Finding]) -> impl Iterator<Item = &Finding> {
    findings
        .iter()
        .filter(|finding| finding.level == Level::Fail)
}

/// Returns whether there is a FAIL, and every one is certainly this node's fault.
pub fn is_at_fault(findings: &[Finding]) -> bool {
    let has_a_fail = fails(findings).next().is_some();
    has_a_fail && fails(findings).all(|finding| finding.owner == Owner::Node)
}

/// Returns whether the node only has less than the job requires, so that nothing of it is broken.
pub fn is_a_shortage(finding: &Finding) -> bool {
    match finding.id {
        Id::RdmaSlow => true,
        Id::RdmaMissing | Id::RdmaMixed => finding.subject == Subject::Whole,
        _ => false,
    }
}

/// Returns what a node can say that has not heard from the others.
pub fn own_blame(step: &Step, findings: &[Finding]) -> Blame {
    if !is_at_fault(findings) {
        return Blame::NotTheNodes;
    }
    if step.nodes > 1 {
        return Blame::Unknown;
    }
    Blame::Nodes(step.origin.node.clone())
}
