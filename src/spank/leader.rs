//! In a node's first task, as the user: checks for all of the node's tasks, and reports to srun.

use super::api::{self, Handle};
use super::stepd::Prepared;
use super::{bad_node, equip, fault};
use crate::checks::Outcome;
use crate::finding::{Audience, Finding, Id, Level, Owner, When};
use crate::forecast::ping::Target;
use crate::forecast::summary::Summary;
use crate::gate::ping::{self, messages::Offer};
use crate::gate::wire::{Blame, Invitation, NodeReport, Reply};
use crate::gate::{NodeVerdict, client};
use crate::inspect::inspect;
use crate::policy::{Decision, Mode, decide};
use crate::probe::Vantage;
use crate::report::{self, logfmt};
use crate::watch::Gift;
use crate::workload::{Front, Launch};
use nix::sys::resource::Resource;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

const OUTPUT_PATIENCE: Duration = Duration::from_secs(2);

/// `repair` is what `--preflight-fix` has done.
pub fn lead(handle: &Handle, prepared: &Prepared, repair: Option<Finding>) -> NodeVerdict {
    fault::point("leader");
    let launch = describe_launch(handle, prepared);
    debug_to_user(prepared, &launch);
    bad_node::say_why_requeued(prepared, &launch);
    equip::before_the_checks(handle, prepared, &launch);

    let Outcome { mut findings, fabric, gpus, ping } = check(prepared, &launch);
    findings.extend(repair.into_iter().chain(unwatched(prepared, &launch)));
    findings.extend(send_ping(prepared, &launch, &ping));
    equip::after_the_checks(prepared, &launch, &findings, &gpus);
    log_findings(prepared, &findings);
    bad_node::trigger_health_check(prepared, &findings);

    let mut decision = decide(&findings, &prepared.policy, launch.is_shell);
    decision.shown.iter().for_each(|finding| prepared.board.note_told(finding));
    let (verdict, blame) = agree_with_other_nodes(prepared, &launch, &mut decision, fabric);
    log_refusal(prepared, &decision);
    if let Some((blame, first)) = blame.zip(decision.refuses_for.first()) {
        if !bad_node::requeue(prepared, &decision.refuses_for, blame) {
            prepared.board.note_refusal(first);
        }
    } else if prepared.step.origin.step.is_batch() && bad_node::is_at_fault(&findings) {
        // `decide` has spared the script. If the job can move on, that is better still.
        if bad_node::requeue(prepared, &findings, bad_node::own_blame(prepared, &findings)) {
            return NodeVerdict::RefusedEverywhere;
        }
    }
    verdict
}

/// Where srun is, and how long to wait for the other nodes. `None` if there is no gate.
fn find_srun(prepared: &Prepared, launch: &Launch) -> Option<(IpAddr, Invitation, Duration)> {
    let (invitation, wait) = prepared.invitation.zip(prepared.policy.gate_wait)?;
    let srun = launch.env.get("SLURM_LAUNCH_NODE_IPADDR").and_then(|address| address.parse().ok());
    if srun.is_none() {
        log::debug!("SLURM_LAUNCH_NODE_IPADDR does not say where srun is, so this node decides for itself");
    }
    Some((srun?, invitation, wait))
}

fn send_ping(prepared: &Prepared, launch: &Launch, targets: &[Target]) -> Vec<Finding> {
    let step = &prepared.step;
    match find_srun(prepared, launch) {
        _ if targets.is_empty() => Vec::new(),
        // A site that only logs has no gate, and its users hear nothing.
        None if prepared.policy.mode < Mode::Warn => Vec::new(),
        None => {
            vec![ping::node::untried("the nodes cannot be paired, because srun is not listening for them")]
        }
        Some((srun, invitation, wait)) => {
            let (node, local_tasks, step_tasks) = (step.origin.node.clone(), step.local_tasks, step.tasks);
            let offer =
                Offer { node, local_tasks, step_tasks, wait_ms: wait.as_millis() as u64, rails: Vec::new() };
            ping::node::ping(srun, invitation, offer, targets)
        }
    }
}

fn describe_launch(handle: &Handle, prepared: &Prepared) -> Launch {
    let step = &prepared.step;
    // These come from Slurm's private symbols, and only the checks need them.
    let is_checked = prepared.policy.mode > Mode::Off;
    let front = Front::Plugin {
        propagates_memlock: is_checked && api::site_propagates(Resource::RLIMIT_MEMLOCK),
        propagates_files: is_checked && api::site_propagates(Resource::RLIMIT_NOFILE),
    };
    let launch = Launch::new(front, handle.command(), handle.environment());
    let is_shell = step.origin.step.is_shell();
    Launch {
        // A shell is judged for the job that it will launch.
        nodes: if is_shell { launch.env.number("SLURM_JOB_NUM_NODES").unwrap_or(1) } else { step.nodes },
        tasks: step.tasks,
        local_tasks: step.local_tasks,
        is_shell,
        is_heterogeneous: step.is_heterogeneous,
        has_task_prolog: prepared.has_users_task_prolog || (is_checked && api::site_has_task_prolog()),
        ..launch
    }
}

/// Under `srun -vv` the user also gets this task's debug lines. They hold nothing that the user may not read.
fn debug_to_user(prepared: &Prepared, launch: &Launch) {
    let wanted = api::filter_for(launch.env.number("SRUN_DEBUG").map_or(0, |level| level.min(9) as i32));
    if wanted > log::LevelFilter::Off && !launch.is_shell {
        let node = prepared.step.origin.node.clone();
        crate::debug::send_to(wanted.max(log::max_level()), move |level, line| {
            api::debug(level, line);
            if level <= wanted {
                report::tell(
                    io::stderr().as_fd(),
                    &format!("preflight: debug on {node}: {line}\n"),
                    OUTPUT_PATIENCE,
                );
            }
        });
    }
}

fn check(prepared: &Prepared, launch: &Launch) -> Outcome {
    if prepared.policy.mode == Mode::Off {
        log::debug!("nothing is checked, since the mode is off");
        return Outcome::default();
    }
    let vantage = Vantage {
        step_cgroup: prepared.cgroup.try_lock().ok().and_then(|mut cgroup| cgroup.take()),
        node_mounts: Some(prepared.node_mounts),
        ..Vantage::default()
    };
    inspect(&vantage, launch, &prepared.policy, |_| _ = fault::point("probe"))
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
            format!("the plugin cannot watch for OOM kills here, so --oom-kill-step {consequence}"),
        )
        .cause("that needs Linux 5.2, cgroup v2 with the memory controller, and Slurm's task/cgroup")
        .audience(Audience::Everyone)
    })
}

fn log_findings(prepared: &Prepared, findings: &[Finding]) {
    for finding in findings {
        if finding.level.is_problem() && finding.audience != Audience::ReportOnly {
            api::log(&logfmt::line("finding", When::Start, &prepared.step.origin, finding));
        }
    }
}

fn log_refusal(prepared: &Prepared, decision: &Decision) {
    if let Some(first) = decision.refuses_for.first() {
        let ids: Vec<_> = decision.refused_ids().iter().map(|id| id.name()).collect();
        let refusal = Finding { figures: Vec::new(), ..first.clone() }.figure("ids", ids.join(",").as_str());
        api::log(&logfmt::line("refused", When::Start, &prepared.step.origin, &refusal));
    }
}

/// Adds to `decision` what srun refuses this node for. Without an answer, the node speaks for itself.
/// Only the node that acts on a refusal gets the blame.
fn agree_with_other_nodes(
    prepared: &Prepared,
    launch: &Launch,
    decision: &mut Decision,
    fabric: Option<Summary>,
) -> (NodeVerdict, Option<Blame>) {
    let own = if decision.refuses_for.is_empty() { NodeVerdict::Start } else { NodeVerdict::RefusedAlone };
    match ask_srun(prepared, launch, decision, fabric) {
        Some(Reply::Verdict { refused, is_unanimous, differences, blame }) => {
            log_findings(prepared, &differences);
            bad_node::trigger_health_check(prepared, &differences);
            if !refused {
                return (own, None);
            }
            decision
                .refuses_for
                .extend(differences.into_iter().filter(|finding| finding.level == Level::Fail));
            let blame = blame.unwrap_or_else(|| bad_node::own_blame(prepared, &decision.refuses_for));
            (
                if is_unanimous { NodeVerdict::RefusedEverywhere } else { NodeVerdict::RefusedAlone },
                Some(blame).filter(|blame| *blame != Blame::LeftToAnother),
            )
        }
        reply => {
            if reply.is_none() {
                tell_user(prepared, decision);
            }
            (own, Some(bad_node::own_blame(prepared, &decision.refuses_for)))
        }
    }
}

/// Also with nothing to say, since srun keeps its port until it has heard every node.
fn ask_srun(
    prepared: &Prepared,
    launch: &Launch,
    decision: &Decision,
    fabric: Option<Summary>,
) -> Option<Reply> {
    let (policy, step) = (&prepared.policy, &prepared.step);
    let (srun, invitation, wait) = find_srun(prepared, launch)?;
    let watch =
        prepared.watch.as_ref().filter(|_| policy.mode >= Mode::Warn && !prepared.board.is_unwatched());
    let report = NodeReport {
        node: step.origin.node.clone(),
        component: prepared.board.rank_offset(),
        local_tasks: step.local_tasks,
        step_tasks: step.tasks,
        wait_ms: (policy.mode == Mode::Strict).then_some(wait.as_millis() as u64),
        shows_differences: policy.mode >= Mode::Report,
        user_may_skip: policy.user_may_skip,
        findings: decision.shown.clone(),
        refuses_for: decision.refused_ids(),
        fabric: fabric.filter(|_| policy.mode >= Mode::Warn),
        stays: watch.is_some(),
        is_at_fault: bad_node::is_at_fault(&decision.refuses_for),
    };
    let (reply, connection) = client::report(srun, invitation, &report)?;
    if let Some(watch) = watch {
        watch.give(Gift::Srun, connection.as_fd());
    }
    Some(reply)
}

fn tell_user(prepared: &Prepared, decision: &Decision) {
    let mut text: String =
        decision.shown.iter().map(|finding| report::for_user(finding, &prepared.step.origin.node)).collect();
    if !decision.refuses_for.is_empty() {
        text += &prepared.own_refusal(
            &decision.refused_ids(),
            prepared.policy.user_may_skip.then_some("--preflight-skip"),
        );
    }
    report::tell(io::stderr().as_fd(), &text, OUTPUT_PATIENCE);
}
