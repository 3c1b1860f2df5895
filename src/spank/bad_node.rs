//! In a node's first task, as the user: asks root to get the job away from a bad node, and tells what came of it.

use super::requeue::not_requeued;
use super::stepd::Prepared;
use crate::finding::{Finding, Id, Level, Owner, Subject};
use crate::gate::wire::Blame;
use crate::policy::{Mode, NoRequeue};
use crate::report;
use crate::watch::questions::{self, Answer, Question, Wish};
use crate::workload::Launch;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

fn fails(findings: &[Finding]) -> impl Iterator<Item = &Finding> + Clone {
    findings.iter().filter(|finding| finding.level == Level::Fail)
}

/// There is a FAIL, and every one is certainly this node's fault.
pub fn is_at_fault(findings: &[Finding]) -> bool {
    fails(findings).next().is_some() && fails(findings).all(|finding| finding.owner == Owner::Node)
}

/// The node has less than the job requires, and nothing of it is broken.
fn is_a_shortage(finding: &Finding) -> bool {
    finding.id == Id::RdmaSlow
        || matches!(finding.id, Id::RdmaMissing | Id::RdmaMixed) && finding.subject == Subject::Whole
}

pub fn trigger_health_check(prepared: &Prepared, findings: &[Finding]) {
    if let Some(watch) = prepared.watch.as_ref().filter(|_| prepared.policy.runs_health_check)
        && fails(findings).any(|finding| finding.owner == Owner::Node)
    {
        watch.node_is_at_fault();
    }
}

pub fn say_why_requeued(prepared: &Prepared, launch: &Launch) {
    if prepared.policy.mode > Mode::Off
        && prepared.step.origin.step.is_batch()
        && launch.env.number("SLURM_RESTART_COUNT") > Some(0)
    {
        ask(prepared, &Question::WhyRequeued);
    }
}

/// What a node can say that has not heard from the others.
pub fn own_blame(prepared: &Prepared, findings: &[Finding]) -> Blame {
    match (is_at_fault(findings), prepared.step.nodes) {
        (false, _) => Blame::NotTheNodes,
        (true, 1) => Blame::Nodes(prepared.step.origin.node.clone()),
        (true, _) => Blame::Unknown,
    }
}

/// Whether the job was requeued.
pub fn requeue(prepared: &Prepared, findings: &[Finding], blame: Blame) -> bool {
    let policy = &prepared.policy;
    let Some((wanted, first)) =
        policy.requeue.zip(fails(findings).next()).filter(|_| policy.mode == Mode::Strict)
    else {
        return false;
    };
    let why = match blame {
        Blame::Nodes(nodes) => {
            let is_a_shortage = fails(findings).all(is_a_shortage);
            return ask(prepared, &Question::Requeue(Wish { id: first.id, nodes, is_a_shortage }))
                .is_requeued;
        }
        Blame::LeftToAnother => return false,
        // A site's setting need not be explained to a user whose own job is at fault.
        Blame::NotTheNodes if !wanted.is_the_users => return false,
        Blame::NotTheNodes => NoRequeue::NotTheNodes,
        Blame::Shared => NoRequeue::Shared,
        Blame::Unknown => NoRequeue::NoGate,
    };
    tell(&not_requeued(prepared.step.origin.step.job, &why));
    false
}

fn ask(prepared: &Prepared, question: &Question) -> Answer {
    let Some(watch) = &prepared.watch else { return Answer::default() };
    let answer = questions::pose(question).and_then(|(own, watchers)| {
        watch.give(crate::watch::Gift::Question, watchers.as_fd());
        drop(watchers);
        questions::await_answer(&own)
    });
    let answer = answer.unwrap_or_else(|error| {
        let is_a_requeue = matches!(question, Question::Requeue(_));
        let why = NoRequeue::Slurm(format!("no answer came in time: {error}"));
        Answer {
            is_requeued: false,
            text: if is_a_requeue {
                not_requeued(prepared.step.origin.step.job, &why)
            } else {
                String::new()
            },
        }
    });
    tell(&answer.text);
    answer
}

fn tell(text: &str) {
    report::tell(io::stderr().as_fd(), text, Duration::from_secs(2));
}
