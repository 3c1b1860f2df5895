//! In each task, as the user, just before it execs. The only place that refuses.

use super::api::{self, Handle};
use super::leader::lead;
use super::stepd::{PREPARED, Prepared};
use crate::finding::{Audience, EXIT_REFUSED, Finding, Id, Subject};
use crate::gate::{Board, NodeVerdict, client, ping};
use crate::policy::{Fix, Mode};
use crate::probe::memlock::{self, Memlock};
use crate::sys::{cancellable, exit_at_once};
use crate::watch::{Gift, questions};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

pub fn init(handle: &Handle) {
    let Some((prepared, local_id)) = PREPARED.get().zip(handle.local_task_id()) else { return };
    // Most tasks of a large step end here, having touched as few pages of ours as can be.
    let is_settled = prepared.board.verdict() == Some(NodeVerdict::Start) && prepared.policy.fix == Fix::Off;
    if local_id == Board::LEADER || !is_settled {
        cancellable(|| start_or_refuse(handle, prepared, local_id));
    }
}

fn start_or_refuse(handle: &Handle, prepared: &Prepared, local_id: u32) {
    let (policy, board) = (&prepared.policy, prepared.board);
    let repair = (policy.fix != Fix::Off).then(|| raise_memlock(handle, prepared)).flatten();
    if local_id == Board::LEADER {
        if let Some(watch) = prepared.watch.as_ref().filter(|_| io::stderr().is_terminal()) {
            watch.give(Gift::Terminal, io::stderr().as_fd());
        }
        let verdict = catch_unwind(AssertUnwindSafe(|| lead(handle, prepared, repair)));
        board.decide(verdict.unwrap_or(NodeVerdict::Start));
    }
    if policy.mode == Mode::Strict {
        // Longer than the leader can take. slurmstepd wakes us sooner if the leader dies.
        let wait = policy.gate_wait.unwrap_or_default();
        let longest = policy.deadline
            + wait
            + ping::node::longest(wait)
            + 2 * questions::PATIENCE
            + 2 * (client::PATIENT_CONNECT + client::GRACE);
        if board.await_verdict(Instant::now() + longest) != NodeVerdict::Start {
            prepared.await_turn_to_end(local_id);
            // An error returned from here is ignored under `optional`, and noisy under `required`.
            exit_at_once(EXIT_REFUSED);
        }
    } else {
        // A sibling that has started could already be filling /dev/shm.
        board.await_verdict(Instant::now() + policy.deadline);
    }
}

/// Returns what to tell the user, if the limit was lower.
fn raise_memlock(handle: &Handle, prepared: &Prepared) -> Option<Finding> {
    let before = Memlock::of_this_process().ok()?.after_slurm(
        handle.variable(memlock::VARIABLE).as_deref(),
        api::site_propagates(Resource::RLIMIT_MEMLOCK),
    );
    let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard)
        .inspect_err(|error| log::debug!("cannot raise the memlock limit: {error}"))
        .ok()?;
    // Slurm applies propagated limits after this hook.
    handle.spank.unsetenv(memlock::VARIABLE).ok()?;
    let finding = Finding::ok(
        Id::MemlockLow,
        format!("raised the limit on locked memory from {} to {}", before.soft, before.hard),
    )
    .about(Subject::aspect("repair"));
    // A site that repairs every job does not want that said in every job, nor a user in every step.
    let step = prepared.step.origin.step;
    let is_news = prepared.policy.fix == Fix::ByUser && (step.is_shell() || step.step == 0);
    (before.soft < before.hard)
        .then(|| finding.audience(if is_news { Audience::Everyone } else { Audience::ReportOnly }))
}
