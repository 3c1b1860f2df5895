//! In a node's first task, as the user: has the node checked, and carries out what `NodeStart` makes of that.

use super::{idle_options, probe, restart, to_watcher};
use crate::channel::Message;
use crate::os::TaskFd;
use crate::prepared::Prepared;
use crate::questions::Question;
use crate::slurm::api::{self, Handle};
use crate::slurm::fault;
use crate::watch::WATCH;
use protocol::command::PingRequest;
use protocol::finding::{EXIT_REFUSED, Finding};
use protocol::policy::{Mode, RequeueRequest};
use protocol::probe::Outcome;
use protocol::wire::{Invitation, NodeReport};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;
use step::node::Verdict;
use step::start::{self, Action, Event, Next, NodeStart, Surroundings};
use sys::srun_client;

/// Where srun's gate listens, and how long it waits for the nodes.
#[derive(Clone, Copy)]
struct GateAddress {
    srun: IpAddr,
    invitation: Invitation,
    wait: Duration,
}

/// This is the result of the first task's work.
#[derive(Default)]
pub struct Conclusion {
    pub verdict: Verdict,
    /// The watcher has been sent the task's connection to srun.
    pub has_reached_srun: bool,
}

/// Checks the node, and agrees with srun. `repair` tells what `--preflight-fix` has changed, if anything.
pub fn lead(handle: &Handle, prepared: &Prepared, repair: Option<Finding>) -> Conclusion {
    fault::point("leader");
    debug_to_user(handle, prepared);
    if !restart::may_start(handle, prepared) {
        sys::child::exit_at_once(EXIT_REFUSED);
    }
    let gate = find_gate(handle, prepared);
    let mut event = check(handle, prepared, gate, repair);
    let surroundings = Surroundings {
        has_gate: gate.is_some(),
        has_watcher: WATCH.get().is_some(),
        rank_offset: to_watcher::rank_offset(handle),
    };
    let mut start = NodeStart::new(&prepared.step, surroundings);
    let mut conclusion = Conclusion::default();
    loop {
        let turn = start.on(event);
        for action in turn.actions {
            carry_out(action);
        }
        event = match turn.next {
            Next::AskSrun(report) => ask_srun(gate, &report, &mut conclusion),
            Next::AskToRequeue(request) => ask_to_requeue(request),
            Next::Decide(verdict) => {
                conclusion.verdict = verdict;
                return conclusion;
            }
        };
    }
}

fn find_gate(handle: &Handle, prepared: &Prepared) -> Option<GateAddress> {
    let invitation = prepared.step.invitation?;
    let wait = prepared.step.policy.gate_wait?;
    let address = handle.variable("SLURM_LAUNCH_NODE_IPADDR");
    let Ok(srun) = address.unwrap_or_default().parse() else {
        log::debug!(
            "SLURM_LAUNCH_NODE_IPADDR does not say where srun is, so this node decides for itself"
        );
        return None;
    };
    Some(GateAddress {
        srun,
        invitation,
        wait,
    })
}

fn check(
    handle: &Handle,
    prepared: &Prepared,
    gate: Option<GateAddress>,
    repair: Option<Finding>,
) -> Event {
    let mode = prepared.step.policy.mode;
    to_watcher::before_the_checks(handle, prepared);
    let mut outcome = Outcome::default();
    if mode > Mode::Off {
        outcome = probe::check(handle, prepared);
    }
    to_watcher::after_the_checks(handle, &outcome);

    let mut findings = outcome.findings;
    findings.extend(repair);
    findings.extend(idle_options::of(handle, prepared).finding(&prepared.step));
    // Where a site only logs, its users hear nothing and wait for nothing.
    if let Some(targets) = outcome.ping
        && mode >= Mode::Warn
    {
        findings.extend(ping(prepared, gate, targets));
    }
    Event::Checked {
        findings,
        fabric: outcome.fabric,
    }
}

fn ping(prepared: &Prepared, gate: Option<GateAddress>, targets: String) -> Vec<Finding> {
    let Some(gate) = gate else {
        return vec![start::ping_needs_srun()];
    };
    let request = PingRequest {
        srun: gate.srun,
        invitation: gate.invitation,
        node: prepared.step.origin.node.clone(),
        local_tasks: prepared.step.local_tasks,
        step_tasks: prepared.step.tasks,
        wait: gate.wait,
        targets,
    };
    probe::ping(prepared, &request)
}

fn carry_out(action: Action) {
    match action {
        Action::Print(text) => restart::tell_user(&text),
        Action::Log(line) => api::log(&line),
        Action::NoteTold(id, level) => to_watcher::tell(&Message::Told(id, level)),
        Action::NoteRefusal(id, owner) => to_watcher::tell(&Message::Refused(id, owner)),
        Action::RunHealthCheck => to_watcher::tell(&Message::NodeIsAtFault),
    }
}

fn ask_srun(gate: Option<GateAddress>, report: &NodeReport, conclusion: &mut Conclusion) -> Event {
    let Some(gate) = gate else {
        return Event::SrunIsSilent;
    };
    let Some((reply, connection)) = srun_client::report(gate.srun, gate.invitation, report) else {
        return Event::SrunIsSilent;
    };
    if report.stays
        && let Some(watch) = WATCH.get()
    {
        watch.send_fd(TaskFd::Srun, connection.as_fd());
        conclusion.has_reached_srun = true;
    }
    Event::SrunReplied(reply)
}

fn ask_to_requeue(request: RequeueRequest) -> Event {
    match to_watcher::ask(&Question::Requeue(request)) {
        Some(answer) if answer.must_not_start => Event::Requeued,
        Some(_) => Event::NotRequeued,
        None => Event::WatcherIsSilent,
    }
}

/// Under `srun -vv` the user also gets this task's debug lines. They hold nothing that the user may not read.
fn debug_to_user(handle: &Handle, prepared: &Prepared) {
    const HIGHEST_LEVEL: u32 = 9;
    let sruns_level = handle.number("SRUN_DEBUG").unwrap_or(0).min(HIGHEST_LEVEL);
    let wanted = api::filter_for(sruns_level as i32);
    if wanted == log::LevelFilter::Off || prepared.step.origin.step.is_shell() {
        return;
    }
    let node = prepared.step.origin.node.clone();
    sys::debug::send_to(wanted.max(log::max_level()), move |level, line| {
        api::debug(level, line);
        if level <= wanted {
            restart::tell_user(&format!("preflight: debug on {node}: {line}\n"));
        }
    });
}
