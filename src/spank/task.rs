//! In each task, as the user, just before it execs. This is the only place that refuses.

use super::leader::lead;
use crate::os::{TaskFd, cancellable};
use crate::prepared::{PREPARED, Prepared};
use crate::shared_page::SharedPage;
use crate::slurm::api::{self, Handle};
use crate::slurm::fault;
use crate::watch::WATCH;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use protocol::finding::{EXIT_REFUSED, Finding, Limit};
use protocol::memlock;
use protocol::policy::Fix;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;
use step::node::Verdict;
use step::start;

pub fn init(handle: &Handle) {
    let (Some(prepared), Some(local_id)) = (PREPARED.get(), handle.local_task_id()) else {
        return;
    };
    let policy = &prepared.step.policy;
    let is_leader = local_id == SharedPage::LEADER;
    let may_start = !start::tasks_wait(policy) || prepared.page.verdict() == Some(Verdict::Start);
    // Most tasks of a large step end here, having touched as few pages of ours as can be.
    if may_start && !is_leader && policy.fix == Fix::Off {
        return;
    }
    cancellable(|| start_or_refuse(handle, prepared, is_leader));
}

fn start_or_refuse(handle: &Handle, prepared: &Prepared, is_leader: bool) {
    let policy = &prepared.step.policy;
    let mut repair = None;
    if policy.fix != Fix::Off {
        repair = raise_memlock(handle, prepared);
    }
    if is_leader {
        if let Some(watch) = WATCH.get()
            && io::stderr().is_terminal()
        {
            watch.send_fd(TaskFd::Terminal, io::stderr().as_fd());
        }
        let conclusion = catch_unwind(AssertUnwindSafe(|| lead(handle, prepared, repair)));
        // After a panic, the tasks start.
        let conclusion = conclusion.unwrap_or_default();
        prepared.page.decide(conclusion.verdict);
        // The watcher may hold reports for an srun that it will now never get.
        if prepared.step.invitation.is_some()
            && !conclusion.has_reached_srun
            && let Some(watch) = WATCH.get()
        {
            watch.wake();
        }
    }
    if !start::tasks_wait(policy) {
        return;
    }
    // slurmstepd wakes us sooner if the leader dies.
    let deadline = Instant::now() + start::longest_wait(policy);
    let verdict = prepared.page.await_verdict(deadline);
    if verdict == Verdict::Start {
        return;
    }
    if is_leader {
        let mut step = prepared.step.clone();
        if fault::point("many-nodes") {
            step.nodes = u32::MAX;
        }
        std::thread::sleep(start::delay_before_refusing(&step, verdict));
    }
    // An error returned from this hook is ignored under `optional`, and noisy under `required`.
    sys::child::exit_at_once(EXIT_REFUSED);
}

/// Returns what to tell the user, if the limit was lower.
fn raise_memlock(handle: &Handle, prepared: &Prepared) -> Option<Finding> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    let highest = Limit::from_rlimit(hard);
    let before = copied_memlock(handle, highest).unwrap_or(Limit::from_rlimit(soft));
    if let Err(error) = setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard) {
        log::debug!("cannot raise the memlock limit: {error}");
        return None;
    }
    // Slurm applies propagated limits after this hook.
    handle.spank.unsetenv(memlock::VARIABLE).ok()?;
    start::memlock_was_raised(&prepared.step, before, highest)
}

/// Returns the limit that Slurm would copy from the shell that submitted the step.
fn copied_memlock(handle: &Handle, highest: Limit) -> Option<Limit> {
    let value = handle.variable(memlock::VARIABLE)?;
    let entry = format!("{}={value}", memlock::VARIABLE);
    if api::is_an_ignored_limit(entry.as_bytes()) {
        return None;
    }
    memlock::copied_limit(&value, highest)
}
