//! What must hold at every start. It is judged by what really happened, and not by what a node believed.

use super::scenario::{Health, Leader, Link, Plan};
use super::world::{Node, World, millis};
use crate::invariants::{Verdict as Judgement, holds};
use crate::node::name;
use crate::scenario::{NEVER, SECOND};
use protocol::policy::Mode;
use protocol::report::hostlist;
use protocol::timeouts::{RECEIPT, SHORT_CONNECT};
use step::node::Verdict;
use step::start::QUESTION_TO_ROOT;

pub fn check(world: &World) -> Judgement {
    nothing_is_refused_for_what_is_unknown(world)?;
    a_known_fault_is_refused(world)?;
    all_start_or_none_does(world)?;
    a_step_that_is_split_is_ended(world)?;
    no_task_waits_past_its_deadline(world)?;
    only_bad_nodes_are_blamed(world)?;
    a_healthy_step_hears_nothing(world)
}

fn nodes(world: &World) -> impl Iterator<Item = (&Plan, &Node)> {
    world.scenario.nodes.iter().zip(&world.nodes)
}

fn is_strict(world: &World) -> bool {
    world.scenario.policy().mode == Mode::Strict
}

fn is_a_bad_node(health: Health) -> bool {
    matches!(health, Health::Broken | Health::LacksAPort)
}

fn is_any_refused(world: &World) -> bool {
    world.nodes.iter().any(|node| !node.has_started())
}

/// Returns whether every node gets through to srun in good time, and back.
fn all_reach_srun(world: &World) -> bool {
    let is_prompt = |plan: &Plan| {
        let has_a_good_link = matches!(plan.link, Link::Takes(delay) if delay < 50);
        has_a_good_link && plan.launch < SECOND && plan.leader == Leader::Lives
    };
    let scenario = &world.scenario;
    let srun_is_well = scenario.srun_dies == NEVER && scenario.room == scenario.nodes.len();
    scenario.has_gate() && srun_is_well && scenario.nodes.iter().all(is_prompt)
}

fn nothing_is_refused_for_what_is_unknown(world: &World) -> Judgement {
    let has_a_fault =
        nodes(world).any(|(plan, _)| is_a_bad_node(plan.health) || plan.health == Health::WrongJob);
    let has_logged_a_refusal = world
        .nodes
        .iter()
        .any(|node| node.log.iter().any(|line| line.contains("event=refused")));
    let is_refused = is_any_refused(world) || has_logged_a_refusal || !world.requeues.is_empty();
    holds(
        !is_refused || has_a_fault && is_strict(world),
        "the step was refused for no known fault",
    )
}

fn a_known_fault_is_refused(world: &World) -> Judgement {
    let policy = world.scenario.policy();
    // One bad node must not fail script after script under a site's default.
    let spares_a_bad_node = world.scenario.is_batch && !policy.user_chose_mode;
    for (plan, node) in nodes(world) {
        let must_refuse =
            plan.health == Health::WrongJob || plan.health == Health::Broken && !spares_a_bad_node;
        if must_refuse && policy.mode == Mode::Strict && plan.leader == Leader::Lives {
            holds(!node.has_started(), "a node with a FAIL has started")?;
        }
    }
    Ok(())
}

fn all_start_or_none_does(world: &World) -> Judgement {
    if !all_reach_srun(world) || !is_any_refused(world) {
        return Ok(());
    }
    holds(
        world.nodes.iter().all(|node| !node.has_started()),
        "some tasks started and others did not",
    )?;
    holds(
        world.output.matches("was not started").count() == 1,
        "the refusal was not told once",
    )
}

fn a_step_that_is_split_is_ended(world: &World) -> Judgement {
    // srun cannot know that its reply is lost, however many messages it sends. Such a node
    // starts, while the others believe that none has.
    let has_started_knowingly =
        |node: &Node| node.has_started() && !(node.heard.is_some() && node.missed_the_reply);
    if !is_any_refused(world) || !world.nodes.iter().any(has_started_knowingly) {
        return Ok(());
    }
    let ends_the_step = |node: &Node| matches!(node.verdict, Some((_, Verdict::RefusedAlone)));
    holds(
        world.nodes.iter().any(ends_the_step),
        "nobody ends the step on the nodes that have started",
    )?;
    holds(
        !world.output.contains("was not started"),
        "the user was told that nothing started",
    )
}

fn no_task_waits_past_its_deadline(world: &World) -> Judgement {
    let policy = world.scenario.policy();
    let first_report = world.nodes.iter().filter_map(|node| node.heard).min();
    for (plan, node) in nodes(world) {
        let Some((decided, _)) = node.verdict else {
            return Err("a node never came to a verdict");
        };
        if plan.leader != Leader::Lives {
            continue;
        }
        holds(!node.has_timed_out, "tasks gave up on a leader that worked")?;
        if policy.mode != Mode::Strict {
            let longest = millis(policy.deadline + SHORT_CONNECT + RECEIPT);
            holds(
                decided <= plan.launch + longest,
                "a task waited for srun outside strict",
            )?;
        }
        if let (Some(first), Some(heard), Link::Takes(delay), Some(wait)) =
            (first_report, node.heard, plan.link, policy.gate_wait)
            && world.scenario.srun_dies == NEVER
        {
            let mut latest = heard.max(first + millis(wait)) + delay;
            if !world.requeues.is_empty() {
                latest += millis(QUESTION_TO_ROOT);
            }
            holds(decided <= latest, "a task waited longer than gate_wait")?;
        }
    }
    Ok(())
}

fn only_bad_nodes_are_blamed(world: &World) -> Judgement {
    holds(
        world.requeues.len() <= 1,
        "more than one node asked for a requeue",
    )?;
    let excluded = match world.requeues.first() {
        Some(request) => hostlist::expand(&request.nodes).unwrap(),
        None => Vec::new(),
    };
    for (index, (plan, node)) in nodes(world).enumerate() {
        let is_blamed = node.has_run_health_check
            || node
                .log
                .iter()
                .any(|line| line.contains("level=fail") && line.contains("owner=node"))
            || excluded.contains(&name(index));
        holds(
            is_a_bad_node(plan.health) || !is_blamed,
            "a good node was blamed",
        )?;
    }
    Ok(())
}

fn a_healthy_step_hears_nothing(world: &World) -> Judgement {
    let is_healthy = nodes(world).all(|(plan, _)| plan.health == Health::Good);
    if !is_healthy {
        return Ok(());
    }
    holds(
        world.nodes.iter().all(|node| node.log.is_empty()),
        "a healthy step was logged",
    )?;
    // Under `strict`, a step that has waited for a node in vain is told why it was late.
    let may_have_waited = is_strict(world) && !all_reach_srun(world);
    let mut lines = world.output.lines();
    holds(
        lines.all(|line| may_have_waited && line.contains("within gate_wait")),
        "a healthy step was not left alone",
    )
}
