//! In each task, as the user, just before it execs. The only place that refuses.

use super::leader::lead;
use super::probe::longest_ping;
use crate::os::{TaskFd, cancellable};
use crate::prepared::{PREPARED, Prepared};
use crate::questions;
use crate::shared_page::SharedPage;
use crate::slurm::api::{self, Handle};
use crate::slurm::fault;
use crate::watch::WATCH;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use protocol::finding::{Audience, EXIT_REFUSED, Finding, Id, Limit, Subject};
use protocol::memlock;
use protocol::policy::{Fix, Mode};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;
use step::facts::Step;
use step::node::Verdict;
use sys::child::exit_at_once;
use sys::srun_client::{GRACE, LONG_CONNECT};

pub fn init(handle: &Handle) {
    let Some((prepared, local_id)) = PREPARED.get().zip(handle.local_task_id()) else {
        return;
    };
    // Most tasks of a large step end here, having touched as few pages of ours as can be.
    let may_start = prepared.step.policy.mode != Mode::Strict
        || prepared.page.verdict() == Some(Verdict::Start);
    if local_id == SharedPage::LEADER || !may_start || prepared.step.policy.fix != Fix::Off {
        cancellable(|| start_or_refuse(handle, prepared, local_id));
    }
}

fn start_or_refuse(handle: &Handle, prepared: &Prepared, local_id: u32) {
    let (policy, page) = (&prepared.step.policy, prepared.page);
    let repair = (policy.fix != Fix::Off)
        .then(|| raise_memlock(handle, prepared))
        .flatten();
    if local_id == SharedPage::LEADER {
        if let Some(watch) = WATCH.get().filter(|_| io::stderr().is_terminal()) {
            watch.send_fd(TaskFd::Terminal, io::stderr().as_fd());
        }
        let verdict = catch_unwind(AssertUnwindSafe(|| lead(handle, prepared, repair)));
        page.decide(verdict.unwrap_or(Verdict::Start));
    }
    if policy.mode == Mode::Strict {
        // Longer than the leader can take. slurmstepd wakes us sooner if the leader dies.
        let wait = policy.gate_wait.unwrap_or_default();
        let longest = policy.deadline
            + wait
            + longest_ping(wait)
            + 2 * questions::TIMEOUT
            + 2 * (LONG_CONNECT + GRACE);
        if page.await_verdict(Instant::now() + longest) != Verdict::Start {
            // Our exit makes slurmstepd end the step on all nodes, unless another node has done that by then.
            if local_id == SharedPage::LEADER && page.verdict() == Some(Verdict::RefusedAlone) {
                let nodes = if fault::point("many-nodes") {
                    u32::MAX
                } else {
                    prepared.step.nodes
                };
                std::thread::sleep(
                    Step {
                        nodes,
                        ..prepared.step.clone()
                    }
                    .turn(),
                );
            }
            // An error returned from here is ignored under `optional`, and noisy under `required`.
            exit_at_once(EXIT_REFUSED);
        }
    }
}

/// Returns what to tell the user, if the limit was lower.
fn raise_memlock(handle: &Handle, prepared: &Prepared) -> Option<Finding> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    let highest = Limit::from_rlimit(hard);
    let copied = handle
        .variable(memlock::VARIABLE)
        .filter(|value| {
            !api::is_an_ignored_limit(format!("{}={value}", memlock::VARIABLE).as_bytes())
        })
        .and_then(|value| memlock::copied_limit(&value, highest));
    let before = copied.unwrap_or(Limit::from_rlimit(soft));
    setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard)
        .inspect_err(|error| log::debug!("cannot raise the memlock limit: {error}"))
        .ok()?;
    // Slurm applies propagated limits after this hook.
    handle.spank.unsetenv(memlock::VARIABLE).ok()?;
    let finding = Finding::ok(
        Id::MemlockLow,
        format!("raised the limit on locked memory from {before} to {highest}"),
    )
    .about(Subject::aspect("repair"));
    // A site that repairs every job does not want that said in every job, nor a user in every step.
    let step = prepared.step.origin.step;
    let is_news = prepared.step.policy.fix == Fix::ByUser && (step.is_shell() || step.step == 0);
    (before < highest).then(|| {
        finding.audience(if is_news {
            Audience::Everyone
        } else {
            Audience::ReportOnly
        })
    })
}
