//! What must hold in every run. It is judged by what really happened, and not by what a node believed.

use crate::node::overlap;
use crate::scenario::{Fault, Interruption, Link, NEVER, SECOND, Time};
use crate::world::World;
use cli::report::log_line::{self, Parsed};
use jobs::history::History;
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

fn entries_in_the_log(world: &World) -> Vec<Entry> {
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
    world.seen.log.iter().filter_map(entry).collect()
}

fn cause_among(entries: &[Entry]) -> Option<Id> {
    first_cause(entries).map(|place| entries[place].id)
}

/// Returns the last run in the output, as `why` reads it.
fn run_in_the_output(world: &World) -> History {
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
    runs::from_lines(&lines).pop().unwrap_or_default()
}

pub fn cause_in_the_output(world: &World) -> Option<Id> {
    run_in_the_output(world).first_cause()?.id
}

/// Says whether srun or a node died while a report was on its way.
///
/// A node logs first and tells afterwards, and srun waits a moment for the other nodes. Whichever
/// of them dies in between takes the report with it, and no order of the two writes prevents that.
fn has_lost_a_report(world: &World) -> bool {
    /// A node waits 3 s for srun, and srun gathers for 1 s. The rest is leeway.
    const LONGEST_WAY: Time = 5 * SECOND;
    let seen = &world.seen;
    let mut deaths = Vec::new();
    if let Some((time, Interruption::SrunIsKilled)) = seen.interruption {
        deaths.push(time);
    }
    for (time, _, fault) in &seen.faults {
        if *fault == Fault::NodeDies {
            deaths.push(*time);
        }
    }
    let is_near_a_death = |time: Time| {
        deaths
            .iter()
            .any(|death| death.abs_diff(time) <= LONGEST_WAY)
    };
    let mut lines = seen.log.iter().chain(&seen.output);
    lines.any(|(time, _)| is_near_a_death(*time))
}

/// Says whether srun has printed a stall, and a bad link has lost each of its confirmations.
///
/// Only srun knows that all nodes are still. A node that logged without its answer would log the
/// pauses of healthy steps. If srun waited for a node's receipt, the user would hear of no stall.
fn is_an_unconfirmed_stall(world: &World, output: Option<Id>, log: Option<Id>) -> bool {
    output == Some(Id::StepStalled)
        && log.is_none()
        && !world.seen.is_stall_confirmed
        && world.nodes.iter().any(|node| node.plan.link != Link::Good)
}

/// Says whether the output and the log differ in nothing but a task's exit code.
///
/// A node logs such an exit once its other tasks outlive it. srun tells of it only if the step's
/// end shows that others have suffered, and by then no node is left to log. To print all that is
/// logged would disturb task farms, and to log every exit would log each `srun false`.
fn differ_only_in_a_plain_exit(world: &World) -> bool {
    let mut faults = world.seen.faults.iter();
    if !faults.any(|(.., fault)| *fault == Fault::Exit) {
        return false;
    }
    let mut run = run_in_the_output(world);
    run.findings
        .retain(|finding| finding.id != Some(Id::TaskFailed));
    let mut entries = entries_in_the_log(world);
    entries.retain(|entry| entry.id != Id::TaskFailed);

    let output = run.first_cause().and_then(|cause| cause.id);
    let log = cause_among(&entries);
    output == log || is_an_unconfirmed_stall(world, output, log)
}

/// Says whether srun has kept quiet about a logged crash, because the job's end may have caused it.
///
/// Only srun asks slurmctld about the job, since a cancel can crash the tasks of a thousand nodes
/// at once. It also keeps quiet about a crash in the second before the end: slurmctld gives that
/// time by its own clock, and for a requeue gives none.
fn is_a_crash_at_the_jobs_end(world: &World, output: Option<Id>, log: Option<Id>) -> bool {
    let Some((job_ended, _)) = world.seen.interruption else {
        return false;
    };
    if output.is_some() || log != Some(Id::TaskFailed) {
        return false;
    }
    let mut faults = world.seen.faults.iter();
    faults.any(|(time, _, fault)| *fault == Fault::Crash && job_ended <= time + SECOND)
}

fn all_agree_on_the_first_cause(world: &World) -> Verdict {
    let output = cause_in_the_output(world);
    let log = cause_among(&entries_in_the_log(world));
    let is_about_a_failure = output == Some(Id::TaskFailed) || log == Some(Id::TaskFailed);
    holds(
        output == log
            || has_lost_a_report(world)
            || is_an_unconfirmed_stall(world, output, log)
            || (is_about_a_failure && differ_only_in_a_plain_exit(world))
            || is_a_crash_at_the_jobs_end(world, output, log),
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
