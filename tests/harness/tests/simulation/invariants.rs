//! What must hold in every run. It is judged by what really happened, and not by what a node believed.

use crate::node::overlap;
use crate::scenario::{Fault, Interruption, Link, NEVER, SECOND, Time};
use crate::world::World;
use cli::report::log_line::{self, Parsed};
use jobs::marked::{Marked, Writer};
use jobs::runs;
use protocol::finding::{Id, Level};
use std::collections::BTreeMap;
use std::time::Duration;
use step::history::{Entry, first_cause};
use step::node::Call;

pub type Verdict = Result<(), &'static str>;

pub fn holds(is_true: bool, otherwise: &'static str) -> Verdict {
    if is_true { Ok(()) } else { Err(otherwise) }
}

pub fn check(world: &World) -> Verdict {
    holds(
        world.nodes.iter().all(|node| node.is_finished),
        "a node never let its last task go",
    )?;
    nothing_follows_from_what_is_not_known(world)?;
    what_was_asked_for_happens_in_time(world)?;
    a_healthy_step_hears_nothing(world)?;
    a_kill_is_told(world)?;
    crate::requeues::check(world)?;
    all_agree_on_the_first_cause(world)
}

fn is_a_kill(fault: Fault) -> bool {
    matches!(fault, Fault::Kill { .. })
}

/// When a fault first called for the step's end.
fn first_reason_to_end(world: &World) -> Option<Time> {
    let policy = world.scenario.policy();
    let is_a_reason = |fault| match fault {
        Fault::Kill { .. } => policy.oom_kill_step || policy.ends_for.contains(Id::OomKill),
        Fault::Crash | Fault::Exit => policy.ends_for.contains(Id::TaskFailed),
        Fault::LinkFalls => policy.ends_for.contains(Id::RdmaLinkLost),
        Fault::NodeDies | Fault::BadNode => false,
    };
    world
        .seen
        .faults
        .iter()
        .find(|(.., fault)| is_a_reason(*fault))
        .map(|(time, ..)| *time)
}

/// Whether, up to `now`, nothing had moved on any node for `length`. A node that has ended is still.
fn has_been_still(world: &World, length: Time, now: Time) -> bool {
    let still = |node: &crate::node::Node| {
        let (pause, ended) = (node.plan.still.clone(), node.ended.unwrap_or(NEVER));
        if pause.contains(&ended) {
            [pause.start..NEVER, 0..0]
        } else {
            [pause, ended..NEVER]
        }
    };
    let starts: std::collections::BTreeSet<_> = world
        .nodes
        .iter()
        .flat_map(still)
        .map(|period| period.start)
        .collect();
    starts
        .into_iter()
        .filter(|start| start + length <= now)
        .any(|start| {
            let window = start..start + length;
            world.nodes.iter().all(|node| {
                still(node)
                    .iter()
                    .any(|period| overlap(period, &window) == length)
            })
        })
}

/// A slow message makes a node's stillness seem later than it was.
fn has_stalled(world: &World, now: Time) -> bool {
    let delay = |link| {
        if let Link::Slow(longest) = link {
            longest
        } else {
            0
        }
    };
    let leeway = 100
        + world
            .nodes
            .iter()
            .map(|node| delay(node.plan.link))
            .max()
            .unwrap_or(0);
    world
        .scenario
        .policy()
        .stall
        .is_some_and(|limit| has_been_still(world, limit.as_millis() as Time - leeway, now))
}

fn nothing_follows_from_what_is_not_known(world: &World) -> Verdict {
    if let Some(&ended) = world.seen.endings.first() {
        let for_a_stall = || {
            world.scenario.policy().ends_for.contains(Id::StepStalled) && has_stalled(world, ended)
        };
        let for_a_fault = first_reason_to_end(world).is_some_and(|reason| reason <= ended);
        holds(
            for_a_fault || for_a_stall(),
            "the step was ended for no known reason",
        )?;
    }
    let is_blamed = world
        .seen
        .log
        .iter()
        .any(|(_, line)| line.contains("owner=node"))
        || world
            .seen
            .calls
            .iter()
            .any(|(_, call)| *call == Call::HealthCheck);
    let is_at_fault = world
        .seen
        .faults
        .iter()
        .any(|(.., fault)| matches!(fault, Fault::LinkFalls | Fault::BadNode));
    holds(is_at_fault || !is_blamed, "a node was blamed")
}

fn all_reach_srun(world: &World) -> bool {
    world
        .nodes
        .iter()
        .all(|node| node.plan.link == Link::Good && !node.is_dead)
        && world.scenario.interruption.1 != Interruption::SrunIsKilled
}

fn what_was_asked_for_happens_in_time(world: &World) -> Verdict {
    let (scenario, policy) = (&world.scenario, world.scenario.policy());
    let last_end = world
        .nodes
        .iter()
        .filter_map(|node| node.ended)
        .max()
        .unwrap_or(0);
    // Once a kill has explained the step's failures, or Slurm has begun to end it, they are no news.
    let is_news = |reason: &Time| {
        let earlier_kill = world
            .seen
            .faults
            .iter()
            .any(|(time, _, fault)| time < reason && is_a_kill(*fault));
        !earlier_kill
            && world
                .seen
                .faults
                .iter()
                .all(|(.., fault)| *fault != Fault::NodeDies)
    };
    if let Some(reason) = first_reason_to_end(world).filter(is_news) {
        let away = &scenario.controller_is_away;
        let deadline = match all_reach_srun(world) {
            true => reason + 3 * SECOND,
            false if overlap(away, &(reason..reason + 15 * SECOND)) > 0 => away.end + 75 * SECOND,
            false => reason + 15 * SECOND,
        };
        holds(
            last_end <= deadline,
            "the step was not ended in time after a fault",
        )?;
    }
    let hang = scenario
        .nodes
        .iter()
        .map(|plan| {
            if plan.still.end == NEVER {
                plan.still.start
            } else {
                NEVER
            }
        })
        .max();
    if policy.ends_for.contains(Id::StepStalled)
        && let Some(limit) = policy.stall
        && let Some(hang) = hang
        && all_reach_srun(world)
    {
        // A node's exit is progress too.
        let exits = world
            .nodes
            .iter()
            .filter_map(|node| node.ended)
            .filter(|end| end + 3 * SECOND < last_end);
        let allowed = limit.as_millis() as Time * 3 / 2
            + 10 * SECOND
            + overlap(&scenario.suspended, &(0..NEVER));
        holds(
            last_end <= exits.max().unwrap_or(0).max(hang) + allowed,
            "a stalled step was not ended in time",
        )?;
    }
    Ok(())
}

fn a_healthy_step_hears_nothing(world: &World) -> Verdict {
    let seen = &world.seen;
    let has_timed_out = seen
        .interruption
        .is_some_and(|(_, kind)| kind == Interruption::TimeLimit);
    let is_healthy = seen
        .faults
        .iter()
        .all(|(.., fault)| *fault == Fault::NodeDies)
        && !has_timed_out
        && !has_stalled(world, NEVER);
    holds(
        !is_healthy || seen.output.is_empty() && seen.log.is_empty() && seen.calls.is_empty(),
        "a healthy step was not left alone",
    )
}

fn a_kill_is_told(world: &World) -> Verdict {
    let kills: Vec<_> = world
        .seen
        .faults
        .iter()
        .filter(|(.., fault)| is_a_kill(*fault))
        .collect();
    let logged = world
        .seen
        .log
        .iter()
        .filter(|(_, line)| line.contains("event=oom"))
        .count();
    holds(
        logged == kills.len(),
        "the log does not have each kill once",
    )?;
    let reports = world.output().matches("FAIL oom-kill").count();
    let can_be_heard = world.scenario.interruption.1 != Interruption::SrunIsKilled
        && kills.iter().any(|(_, node, _)| !world.nodes[*node].is_dead);
    holds(reports > 0 || !can_be_heard, "a kill was not told")?;
    let reach_srun = kills
        .iter()
        .all(|(_, node, _)| world.nodes[*node].plan.link == Link::Good)
        && world.scenario.interruption.1 != Interruption::SrunIsKilled;
    holds(reports <= 1 || !reach_srun, "a kill was told twice")
}

fn cause_in_the_log(world: &World) -> Option<Id> {
    let entry = |(time, line): &(Time, String)| {
        let Parsed::Ours { fields, .. } = log_line::parse(line) else {
            return None;
        };
        let fields: BTreeMap<_, _> = fields.into_iter().collect();
        // The line of a requeue repeats a cause, and the checks before the start are not played here.
        if fields["event"] == "requeued" {
            return None;
        }
        let level = if fields["level"] == "fail" {
            Level::Fail
        } else {
            Level::Warn
        };
        let has_crashed = fields.get("signal").is_some_and(|signal| signal != "9");
        Some(Entry {
            id: Id::from_name(&fields["id"])?,
            level,
            at: Duration::from_millis(*time),
            has_crashed,
        })
    };
    let entries: Vec<_> = world.seen.log.iter().filter_map(entry).collect();
    first_cause(&entries).map(|place| entries[place].id)
}

/// As `why` reads it.
pub fn cause_in_the_output(world: &World) -> Option<Id> {
    let lines: Vec<_> = world
        .output()
        .lines()
        .filter_map(|line| line.strip_prefix("preflight:"))
        .map(|text| Marked {
            offset: 0,
            writer: Writer::Plugin,
            text: text.into(),
        })
        .collect();
    runs::from_lines(&lines).pop()?.first_cause()?.id
}

fn all_agree_on_the_first_cause(world: &World) -> Verdict {
    let has_lost_lines = world.scenario.interruption.1 == Interruption::SrunIsKilled
        || world.nodes.iter().any(|node| node.is_dead);
    let (output, log) = (cause_in_the_output(world), cause_in_the_log(world));
    // The log and the output each tell of a plain exit only if they see that it did harm.
    let has_a_plain_exit = world
        .seen
        .faults
        .iter()
        .any(|(.., fault)| *fault == Fault::Exit);
    let is_about_that = has_a_plain_exit && [output, log].contains(&Some(Id::TaskFailed));
    // No node can know what srun has printed, if a bad link has lost each of its answers.
    let is_unconfirmed = output == Some(Id::StepStalled)
        && !world.seen.is_stall_confirmed
        && world.nodes.iter().any(|node| node.plan.link != Link::Good);
    // Slurm gives the time of a cancel in whole seconds, so a crash just before it may be its result.
    let is_just_before_the_end = |(time, _, fault): &(Time, usize, Fault)| {
        *fault == Fault::Crash
            && world
                .seen
                .interruption
                .is_some_and(|(at, _)| at <= time + SECOND)
    };
    let may_follow_a_cancel = (output, log) == (None, Some(Id::TaskFailed))
        && world.seen.faults.iter().any(is_just_before_the_end);
    holds(
        output == log || has_lost_lines || is_about_that || is_unconfirmed || may_follow_a_cancel,
        "the output and the log name different first causes",
    )?;
    let starts_with_a_kill = world
        .seen
        .faults
        .first()
        .is_some_and(|(.., fault)| is_a_kill(*fault));
    holds(
        !starts_with_a_kill || log == Some(Id::OomKill),
        "a kill came first, and is not the first cause",
    )
}
