//! In a node's first task, as the user: asks root to get the job away from a bad node, and tells what came of it.

use crate::prepared::Prepared;
use crate::questions::{self, Answer, Question};
use crate::slurm::api::Handle;
use crate::watch::WATCH;
use protocol::finding::{Finding, Id, Level, Owner, Subject};
use protocol::policy::{Mode, RequeueRequest};
use protocol::wire::Blame;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;
use step::requeue::NoRequeue;

fn fails(findings: &[Finding]) -> impl Iterator<Item = &Finding> + Clone {
    findings
        .iter()
        .filter(|finding| finding.level == Level::Fail)
}

/// There is a FAIL, and every one is certainly this node's fault.
pub fn is_at_fault(findings: &[Finding]) -> bool {
    fails(findings).next().is_some() && fails(findings).all(|finding| finding.owner == Owner::Node)
}

/// The node has less than the job requires, and nothing of it is broken.
fn is_a_shortage(finding: &Finding) -> bool {
    finding.id == Id::RdmaSlow
        || matches!(finding.id, Id::RdmaMissing | Id::RdmaMixed)
            && finding.subject == Subject::Whole
}

pub fn trigger_health_check(prepared: &Prepared, findings: &[Finding]) {
    if let Some(watch) = WATCH
        .get()
        .filter(|_| prepared.step.policy.runs_health_check)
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
    let answer = ask(&Question::WhyRequeued).unwrap_or_default();
    tell(&answer.text);
    if answer.text.is_empty() && has_earlier_report() {
        tell("preflight: this job was restarted. The lines above are from an earlier run\n");
    }
    if !answer.text.is_empty() {
        // The files of the script's sruns are kept too. Slurm has set this already if the user chose an open mode.
        let _ = handle.spank.setenv("SLURM_OPEN_MODE", "a", false);
    }
    if let Some(mib) = answer.memory_per_gpu {
        let _ = handle
            .spank
            .setenv("SLURM_MEM_PER_GPU", mib.to_string(), true);
    }
    !answer.must_not_start
}

/// With `--open-mode=append`, nothing else would show the user or `why` where the new run begins.
fn has_earlier_report() -> bool {
    const TAIL: u64 = 16 << 20;
    let size = nix::sys::stat::fstat(io::stderr()).map_or(0, |file| file.st_size.unsigned_abs());
    let Some(Ok(file)) = (size > 0).then(|| File::open("/proc/self/fd/2")) else {
        return false;
    };
    // The pieces overlap, so that no mark is cut in two.
    let mut piece = vec![0; 64 << 10];
    (size.saturating_sub(TAIL)..size)
        .step_by(63 << 10)
        .any(|offset| {
            file.read_at(&mut piece, offset).is_ok()
                && piece.windows(11).any(|text| text == b"preflight: ")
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

/// Outside `strict` no step is refused, so the user's `--preflight-requeue` has nothing to act on.
pub fn say_that_strict_is_needed(prepared: &Prepared, findings: &[Finding]) {
    let is_asked_for = prepared
        .step
        .policy
        .requeue
        .is_some_and(|requeue| requeue.is_the_users);
    if is_asked_for && is_at_fault(findings) {
        say_not_requeued(prepared, &NoRequeue::NotStrict);
    }
}

/// Returns whether the job was requeued. The watcher tells the user what it does, or why it does not.
pub fn requeue(prepared: &Prepared, findings: &[Finding], blame: Blame) -> bool {
    let (Some(wanted), Some(first)) = (prepared.step.policy.requeue, fails(findings).next()) else {
        return false;
    };
    let why = match blame {
        Blame::Nodes(nodes) => {
            let is_a_shortage = fails(findings).all(is_a_shortage);
            match ask(&Question::Requeue(RequeueRequest {
                id: first.id,
                nodes,
                is_a_shortage,
            })) {
                Some(answer) => return answer.must_not_start,
                None => NoRequeue::NoAnswer,
            }
        }
        Blame::LeftToAnother => return false,
        // A site's setting need not be explained to a user whose own job is at fault.
        Blame::NotTheNodes if !wanted.is_the_users => return false,
        Blame::NotTheNodes => NoRequeue::NotTheNodes,
        Blame::Shared => NoRequeue::Shared,
        Blame::Unknown => NoRequeue::NoGate,
    };
    say_not_requeued(prepared, &why);
    false
}

fn say_not_requeued(prepared: &Prepared, why: &NoRequeue) {
    tell(&format!(
        "preflight: {}\n",
        why.line(&prepared.step.origin.job_name())
    ));
}

fn ask(question: &Question) -> Option<Answer> {
    let (own, watchers) = questions::pose(question).ok()?;
    WATCH
        .get()?
        .send_fd(crate::os::TaskFd::Question, watchers.as_fd());
    drop(watchers);
    questions::await_answer(&own)
        .inspect_err(|error| log::debug!("the watcher has not answered: {error}"))
        .ok()
}

fn tell(text: &str) {
    sys::tell(io::stderr().as_fd(), text, Duration::from_secs(2));
}
