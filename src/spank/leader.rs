//! In a node's first task, as the user: checks for all of the node's tasks, and reports to srun.

use super::{bad_node, idle_options, probe, send_fds};
use crate::os::TaskFd;
use crate::prepared::Prepared;
use crate::slurm::api::{self, Handle};
use crate::slurm::fault;
use crate::watch::WATCH;
use protocol::command::{PingRequest, no_ping};
use protocol::finding::{Audience, EXIT_REFUSED, Finding, Level, When};
use protocol::policy::{Decision, Mode, decide};
use protocol::probe::Outcome;
use protocol::report::{self, Refused, logfmt};
use protocol::wire::{Blame, Invitation, NodeReport, Reply};
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;
use step::node::Verdict;
use sys::srun_client;

const OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);

/// `repair` is what `--preflight-fix` has done.
pub fn lead(handle: &Handle, prepared: &Prepared, repair: Option<Finding>) -> Verdict {
    fault::point("leader");
    debug_to_user(handle, prepared);
    if !bad_node::say_why_requeued(handle, prepared) {
        sys::child::exit_at_once(EXIT_REFUSED);
    }
    send_fds::before_the_checks(handle, prepared);
    let outcome = if prepared.step.policy.mode > Mode::Off {
        probe::check(handle, prepared)
    } else {
        Outcome::default()
    };
    send_fds::after_the_checks(handle, prepared, &outcome);

    let Outcome {
        mut findings,
        fabric,
        ping,
        ..
    } = outcome;
    findings.extend(
        repair
            .into_iter()
            .chain(idle_options::finding(handle, prepared)),
    );
    findings.extend(
        ping.into_iter()
            .flat_map(|targets| send_ping(handle, prepared, targets)),
    );
    log_findings(prepared, &findings);
    bad_node::trigger_health_check(prepared, &findings);

    let mut decision = decide(
        &findings,
        &prepared.step.policy,
        prepared.step.origin.step.is_shell(),
    );
    decision
        .shown
        .iter()
        .for_each(|finding| prepared.page.note_told(finding));
    let (verdict, blame) = agree_with_other_nodes(handle, prepared, &mut decision, fabric);
    log_refusal(prepared, &decision);
    if let Some((blame, first)) = blame.zip(decision.refuses_for.first()) {
        if !bad_node::requeue(prepared, &decision.refuses_for, blame) {
            prepared.page.note_refusal(first);
        }
    } else if prepared.step.policy.mode != Mode::Strict {
        bad_node::say_that_strict_is_needed(prepared, &findings);
    } else if prepared.step.origin.step.is_batch() && bad_node::is_at_fault(&findings) {
        // `decide` has spared the script. If the job can move on, that is better still.
        if bad_node::requeue(
            prepared,
            &findings,
            bad_node::own_blame(prepared, &findings),
        ) {
            return Verdict::RefusedEverywhere;
        }
    }
    verdict
}

/// Where srun is, and how long to wait for the other nodes. `None` if there is no gate.
fn find_srun(handle: &Handle, prepared: &Prepared) -> Option<(IpAddr, Invitation, Duration)> {
    let (invitation, wait) = prepared.invitation.zip(prepared.step.policy.gate_wait)?;
    let srun = handle
        .variable("SLURM_LAUNCH_NODE_IPADDR")
        .and_then(|address| address.parse().ok());
    if srun.is_none() {
        log::debug!(
            "SLURM_LAUNCH_NODE_IPADDR does not say where srun is, so this node decides for itself"
        );
    }
    Some((srun?, invitation, wait))
}

fn send_ping(handle: &Handle, prepared: &Prepared, targets: String) -> Vec<Finding> {
    let step = &prepared.step;
    match find_srun(handle, prepared) {
        // Where a site only logs, its users hear nothing and wait for nothing.
        _ if prepared.step.policy.mode < Mode::Warn => Vec::new(),
        None => vec![no_ping(
            "the nodes cannot be paired, because srun is not listening for them",
        )],
        Some((srun, invitation, wait)) => {
            let (node, local_tasks, step_tasks) =
                (step.origin.node.clone(), step.local_tasks, step.tasks);
            probe::ping(
                prepared,
                &PingRequest {
                    srun,
                    invitation,
                    node,
                    local_tasks,
                    step_tasks,
                    wait,
                    targets,
                },
            )
        }
    }
}

/// Under `srun -vv` the user also gets this task's debug lines. They hold nothing that the user may not read.
fn debug_to_user(handle: &Handle, prepared: &Prepared) {
    let wanted = api::filter_for(
        handle
            .number("SRUN_DEBUG")
            .map_or(0, |level| level.min(9) as i32),
    );
    if wanted > log::LevelFilter::Off && !prepared.step.origin.step.is_shell() {
        let node = prepared.step.origin.node.clone();
        sys::debug::send_to(wanted.max(log::max_level()), move |level, line| {
            api::debug(level, line);
            if level <= wanted {
                sys::tell(
                    io::stderr().as_fd(),
                    &format!("preflight: debug on {node}: {line}\n"),
                    OUTPUT_TIMEOUT,
                );
            }
        });
    }
}

fn log_findings(prepared: &Prepared, findings: &[Finding]) {
    for finding in findings {
        if finding.level.is_problem() && finding.audience != Audience::ReportOnly {
            api::log(&logfmt::line(
                "finding",
                When::Start,
                &prepared.step.origin,
                finding,
            ));
        }
    }
}

fn log_refusal(prepared: &Prepared, decision: &Decision) {
    if let Some(first) = decision.refuses_for.first() {
        let ids: Vec<_> = decision.refused_ids().iter().map(|id| id.name()).collect();
        let refusal = Finding {
            figures: Vec::new(),
            ..first.clone()
        }
        .figure("ids", ids.join(",").as_str());
        api::log(&logfmt::line(
            "refused",
            When::Start,
            &prepared.step.origin,
            &refusal,
        ));
    }
}

/// Adds to `decision` what srun refuses this node for. Without an answer, the node speaks for itself.
/// Only the node that acts on a refusal gets the blame.
fn agree_with_other_nodes(
    handle: &Handle,
    prepared: &Prepared,
    decision: &mut Decision,
    fabric: Option<String>,
) -> (Verdict, Option<Blame>) {
    let own = if decision.refuses_for.is_empty() {
        Verdict::Start
    } else {
        Verdict::RefusedAlone
    };
    match ask_srun(handle, prepared, decision, fabric) {
        Some(Reply::Verdict {
            refused,
            is_unanimous,
            differences,
            blame,
        }) => {
            log_findings(prepared, &differences);
            bad_node::trigger_health_check(prepared, &differences);
            if !refused {
                return (own, None);
            }
            decision.refuses_for.extend(
                differences
                    .into_iter()
                    .filter(|finding| finding.level == Level::Fail),
            );
            (
                if is_unanimous {
                    Verdict::RefusedEverywhere
                } else {
                    Verdict::RefusedAlone
                },
                blame.filter(|blame| *blame != Blame::LeftToAnother),
            )
        }
        reply => {
            if reply.is_none() {
                tell_user(prepared, decision);
            }
            (
                own,
                Some(bad_node::own_blame(prepared, &decision.refuses_for)),
            )
        }
    }
}

/// Also with nothing to say, since srun keeps its port until it has heard every node.
fn ask_srun(
    handle: &Handle,
    prepared: &Prepared,
    decision: &Decision,
    fabric: Option<String>,
) -> Option<Reply> {
    let (policy, step) = (&prepared.step.policy, &prepared.step);
    let (srun, invitation, wait) = find_srun(handle, prepared)?;
    let watch = WATCH.get().filter(|_| policy.reports_to_srun());
    let report = NodeReport {
        node: step.origin.node.clone(),
        component: prepared.page.rank_offset(),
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
    let (reply, connection) = srun_client::report(srun, invitation, &report)?;
    if let Some(watch) = watch {
        watch.send_fd(TaskFd::Srun, connection.as_fd());
    }
    Some(reply)
}

fn tell_user(prepared: &Prepared, decision: &Decision) {
    let mut text: String = decision
        .shown
        .iter()
        .map(|finding| report::for_user(finding, &prepared.step.origin.node))
        .collect();
    if !decision.refuses_for.is_empty() {
        let (step, skip) = (
            &prepared.step,
            prepared
                .step
                .policy
                .user_may_skip
                .then_some("--preflight-skip"),
        );
        let refused = if step.nodes > 1 {
            Refused::On(&step.origin.node)
        } else {
            Refused::Everywhere
        };
        text += &report::refusal(
            &format!("step {}", step.origin),
            refused,
            &decision.refused_ids(),
            skip,
        );
    }
    sys::tell(io::stderr().as_fd(), &text, OUTPUT_TIMEOUT);
}
