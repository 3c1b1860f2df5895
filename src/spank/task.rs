//! In each task, as the user, just before it execs. The only place that refuses.

use super::api::{self, Handle};
use super::fault;
use super::stepd::{PREPARED, Prepared};
use crate::checks::Outcome;
use crate::finding::{Audience, EXIT_REFUSED, Finding, Id, Level, Owner};
use crate::gate::wire::{NodeReport, Reply};
use crate::gate::{Board, NodeVerdict, client};
use crate::inspect::inspect;
use crate::oom::{self, Gift};
use crate::policy::{Fix, Mode};
use crate::probe::memlock::{self, Memlock};
use crate::probe::{Front, Launch, Root, shm};
use crate::report::{self, logfmt};
use crate::sys::{Dir, cancellable, exit_at_once};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

const OUTPUT_PATIENCE: Duration = Duration::from_secs(2);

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
    let repair = (policy.fix != Fix::Off).then(|| raise_memlock(handle, policy.fix)).flatten();
    if local_id == Board::LEADER {
        if let Some(watch) = prepared.watch.as_ref().filter(|_| io::stderr().is_terminal()) {
            watch.give(Gift::Terminal, io::stderr().as_fd());
        }
        let verdict = catch_unwind(AssertUnwindSafe(|| lead(handle, prepared, repair)));
        board.decide(verdict.unwrap_or(NodeVerdict::Start));
    }
    if policy.mode == Mode::Strict {
        // Longer than the leader can take. slurmstepd wakes us sooner if the leader dies.
        let longest = policy.deadline
            + policy.gate_wait.unwrap_or_default()
            + 2 * (client::PATIENT_CONNECT + client::GRACE);
        if board.await_verdict(Instant::now() + longest) != NodeVerdict::Start {
            prepared.await_turn_to_end(handle, local_id);
            // An error returned from here is ignored under `optional`, and noisy under `required`.
            exit_at_once(EXIT_REFUSED);
        }
    } else {
        // A sibling that has started could already be filling /dev/shm.
        board.await_verdict(Instant::now() + policy.deadline);
    }
}

/// Returns what to tell the user, if the limit was lower.
fn raise_memlock(handle: &Handle, asked: Fix) -> Option<Finding> {
    let before = Memlock::of_this_process()
        .ok()?
        .after_slurm(handle.variable(memlock::VARIABLE).as_deref(), api::site_propagates_memlock());
    let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard).ok()?;
    // Slurm applies propagated limits after this hook.
    handle.spank.unsetenv(memlock::VARIABLE).ok()?;
    let finding = Finding::ok(
        Id::MemlockLow,
        format!("raised the limit on locked memory from {} to {}", before.soft, before.hard),
    );
    // A site that repairs every job does not want that said in every job.
    (before.soft < before.hard).then(|| {
        finding.audience(if asked == Fix::ByUser { Audience::Everyone } else { Audience::ReportOnly })
    })
}

fn lead(handle: &Handle, prepared: &Prepared, repair: Option<Finding>) -> NodeVerdict {
    fault::point("leader");
    let (policy, step) = (&prepared.policy, &prepared.step);
    let launch = describe_launch(handle, prepared);
    let rank_offset = launch
        .env
        .number("SLURM_PROCID")
        .zip(handle.spank.task_global_id().ok())
        .and_then(|(whole, own)| whole.checked_sub(own));
    prepared.board.set_rank_offset(rank_offset.unwrap_or(0));
    // Looking up a mount point asks nothing of the file system that is mounted there.
    if let Some((watch, shm)) = prepared
        .watch
        .as_ref()
        .filter(|_| !launch.env.has("SLURM_CONTAINER"))
        .zip(Dir::open(shm::PATH.as_ref()).ok())
    {
        watch.give(Gift::Shm, shm.as_fd());
    }

    let mut outcome = match policy.mode {
        Mode::Off => Outcome::default(),
        _ => inspect(&Root::host(), &launch, policy, || _ = fault::point("probe")),
    };
    // Only where room is short, so that a healthy step's watcher stays asleep.
    if outcome
        .findings
        .iter()
        .any(|finding| finding.id == Id::ShmSmall && matches!(finding.level, Level::Warn | Level::Fail))
        && let Some((watch, closes)) = prepared.watch.as_ref().zip(oom::listen_for_closes())
    {
        watch.give(Gift::ShmCloses, closes.as_fd());
    }
    outcome.findings.extend(repair.into_iter().chain(unwatched(prepared, &launch)));
    log_findings(prepared, &outcome.findings);
    let mut refuses_for: Vec<_> =
        outcome.findings.iter().filter(|finding| policy.refuses(finding, launch.is_shell)).cloned().collect();
    let mut ids: Vec<_> = refuses_for.iter().map(|finding| finding.id).collect();
    ids.dedup();
    outcome.findings.retain(|finding| policy.mode.shows(finding));

    let report = NodeReport {
        node: step.origin.node.clone(),
        component: prepared.board.rank_offset(),
        local_tasks: step.local_tasks,
        step_tasks: step.tasks,
        wait_ms: policy.gate_wait.filter(|_| policy.mode == Mode::Strict).map(|wait| wait.as_millis() as u64),
        shows_differences: policy.mode >= Mode::Report,
        user_may_skip: policy.user_may_skip,
        findings: outcome.findings,
        refuses_for: ids,
        fabric: outcome.fabric.filter(|_| policy.mode >= Mode::Warn),
    };
    let own = if refuses_for.is_empty() { NodeVerdict::Start } else { NodeVerdict::RefusedAlone };
    let verdict = match ask_srun(prepared, &launch, &report) {
        Some(Reply::Verdict { refused, is_unanimous, differences }) => {
            log_findings(prepared, &differences);
            refuses_for
                .extend(differences.into_iter().filter(|finding| refused && finding.level == Level::Fail));
            match (refused, is_unanimous) {
                (false, _) => own,
                (true, true) => NodeVerdict::RefusedEverywhere,
                (true, false) => NodeVerdict::RefusedAlone,
            }
        }
        Some(Reply::Noted) => own,
        None => {
            tell_user(prepared, &report);
            own
        }
    };
    if let Some(first) = refuses_for.first() {
        let ids = refuses_for.iter().map(|finding| finding.id.name()).collect::<Vec<_>>().join(",");
        api::log(&logfmt::line("refused", &step.origin, first, &[("ids", ids)]));
    }
    verdict
}

fn describe_launch(handle: &Handle, prepared: &Prepared) -> Launch {
    let step = &prepared.step;
    let front = Front::Plugin { propagates_memlock: api::site_propagates_memlock() };
    let launch = Launch::new(front, handle.command(), handle.environment());
    let is_shell = step.origin.step.is_shell();
    Launch {
        // A shell is judged for the job that it will launch.
        nodes: if is_shell { launch.env.number("SLURM_JOB_NUM_NODES").unwrap_or(1) } else { step.nodes },
        tasks: step.tasks,
        local_tasks: step.local_tasks,
        is_shell,
        has_task_prolog: prepared.has_task_prolog,
        step_cgroup: prepared.cgroup.try_lock().ok().and_then(|mut cgroup| cgroup.take()).map(Into::into),
        ..launch
    }
}

fn unwatched(prepared: &Prepared, launch: &Launch) -> Option<Finding> {
    let is_asked = prepared.policy.oom_kill_step || launch.env.get("SLURM_OOM_KILL_STEP") == Some("1");
    let consequence = if api::HAS_OOM_KILL_STEP { "acts only when a task exits" } else { "has no effect" };
    (is_asked
        && (prepared.watch.is_none() || prepared.board.is_unwatched())
        && !prepared.policy.skips.contains(Id::OomUnwatched))
    .then(|| {
        Finding::warn(
            Id::OomUnwatched,
            Owner::Site,
            format!("OOM kills cannot be watched for here, so --oom-kill-step {consequence}"),
        )
        .cause("that needs cgroup v2 with the memory controller, and Slurm's task/cgroup")
        .audience(Audience::Everyone)
    })
}

fn log_findings(prepared: &Prepared, findings: &[Finding]) {
    for finding in findings
        .iter()
        .filter(|finding| finding.level.is_problem() && finding.audience != Audience::ReportOnly)
    {
        api::log(&logfmt::line("finding", &prepared.step.origin, finding, &[]));
    }
}

fn ask_srun(prepared: &Prepared, launch: &Launch, report: &NodeReport) -> Option<Reply> {
    // Also with nothing to say, since srun keeps its port until it has heard every node.
    let invitation = prepared.invitation.filter(|_| prepared.policy.gate_wait.is_some())?;
    client::report(launch.env.get("SLURM_LAUNCH_NODE_IPADDR")?.parse().ok()?, invitation, report)
}

fn tell_user(prepared: &Prepared, report: &NodeReport) {
    let mut text: String =
        report.findings.iter().map(|finding| report::for_user(finding, &report.node, &[])).collect();
    if !report.refuses_for.is_empty() {
        let skip = report.user_may_skip.then_some("--preflight-skip");
        text += &prepared.own_refusal(&report.refuses_for, skip);
    }
    report::tell(io::stderr().as_fd(), &text, OUTPUT_PATIENCE);
}
