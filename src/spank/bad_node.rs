//! In a node's first task, as the user: asks root to get the job away from a bad node, and tells what came of it.

use crate::prepared::Prepared;
use crate::questions::{self, Answer, Question};
use crate::slurm::api::Handle;
use crate::slurm::requeue::not_requeued;
use crate::watch::WATCH;
use protocol::finding::{Finding, Id, Level, Owner, Subject};
use protocol::policy::{Mode, NoRequeue, RequeueRequest};
use protocol::wire::Blame;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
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
    if let Some(watch) = WATCH.get().filter(|_| prepared.step.policy.runs_health_check)
        && fails(findings).any(|finding| finding.owner == Owner::Node)
    {
        watch.node_is_at_fault();
    }
}

/// Whether the script may run.
pub fn say_why_requeued(handle: &Handle, prepared: &Prepared) -> bool {
    let (policy, is_batch) = (&prepared.step.policy, prepared.step.origin.step.is_batch());
    if !is_batch
        || handle.number("SLURM_RESTART_COUNT") < Some(1)
        || policy.mode == Mode::Off && policy.oom_requeue.is_none()
    {
        return true;
    }
    let answer = ask(prepared, &Question::WhyRequeued);
    if answer.text.is_empty() && has_earlier_report() {
        tell("preflight: this job was restarted. The lines above are from an earlier run\n");
    }
    if let Some(mib) = answer.memory_per_gpu {
        let _ = handle.spank.setenv("SLURM_MEM_PER_GPU", mib.to_string(), true);
    }
    !answer.must_not_start
}

/// With `--open-mode=append`, nothing else would show the user or `why` where the new run begins.
fn has_earlier_report() -> bool {
    const TAIL: u64 = 16 << 20;
    let size = nix::sys::stat::fstat(io::stderr()).map_or(0, |file| file.st_size.unsigned_abs());
    let Some(Ok(file)) = (size > 0).then(|| File::open("/proc/self/fd/2")) else { return false };
    // The pieces overlap, so that no mark is cut in two.
    let mut piece = vec![0; 64 << 10];
    (size.saturating_sub(TAIL)..size).step_by(63 << 10).any(|offset| {
        file.read_at(&mut piece, offset).is_ok() && piece.windows(11).any(|text| text == b"preflight: ")
    })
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
    let policy = &prepared.step.policy;
    let Some((wanted, first)) =
        policy.requeue.zip(fails(findings).next()).filter(|_| policy.mode == Mode::Strict)
    else {
        return false;
    };
    let why = match blame {
        Blame::Nodes(nodes) => {
            let is_a_shortage = fails(findings).all(is_a_shortage);
            return ask(prepared, &Question::Requeue(RequeueRequest { id: first.id, nodes, is_a_shortage }))
                .must_not_start;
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
    let Some(watch) = WATCH.get() else { return Answer::default() };
    let answer = questions::pose(question).and_then(|(own, watchers)| {
        watch.send_fd(crate::os::TaskFd::Question, watchers.as_fd());
        drop(watchers);
        questions::await_answer(&own)
    });
    let answer = answer.unwrap_or_else(|error| {
        let is_a_requeue = matches!(question, Question::Requeue(_));
        let why = NoRequeue::Slurm(format!("no answer came in time: {error}"));
        Answer {
            text: if is_a_requeue {
                not_requeued(prepared.step.origin.step.job, &why)
            } else {
                String::new()
            },
            ..Answer::default()
        }
    });
    tell(&answer.text);
    answer
}

fn tell(text: &str) {
    sys::tell(io::stderr().as_fd(), text, Duration::from_secs(2));
}
