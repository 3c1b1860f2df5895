//! What must hold for every requeue, and single runs for the cases that users have to be told apart.

use crate::controller::{JobSubmit, Rules};
use crate::examples::{KILL_OF_A_CHILD, KILL_OF_THE_TASK, assert_says, run};
use crate::invariants::{Verdict, holds};
use crate::node::{self, MEMORY, overlap};
use crate::scenario::{Fault, Interruption, Link, SECOND, Time};
use crate::world::World;
use protocol::finding::MIB;
use protocol::policy::Flag;
use step::controller::{Hold, State};
use step::requeue::next_run;

pub fn check(world: &World) -> Verdict {
    let job = &world.job;
    let reason = reason_to_requeue(world);
    holds(
        job.record.restarts <= u32::from(reason.is_some()),
        "the job was requeued for no reason, or twice",
    )?;
    holds(
        job.record.state == State::Over || !job.was_cancelled,
        "a cancelled job came back",
    )?;
    holds(
        world.nodes.iter().all(|node| !node.task_waits),
        "a task got no answer to its request",
    )?;
    let Some((asked, index, fault)) = reason else {
        return Ok(());
    };
    if job.record.state == State::Pending {
        the_next_run_can_start_and_is_better_off(world, index, fault)?;
    }
    the_user_is_told(world, fault)?;
    it_happens_if_nothing_stands_in_its_way(world, asked, fault)
}

fn reason_to_requeue(world: &World) -> Option<(Time, usize, Fault)> {
    let has_the_option = world.scenario.policy().oom_requeue.is_some();
    world
        .seen
        .faults
        .iter()
        .copied()
        .find(|(.., fault)| match fault {
            Fault::Kill { has_a_limit, .. } => *has_a_limit && has_the_option,
            Fault::BadNode => true,
            _ => false,
        })
}

/// Slurm has no single call for a requeue with a change. A node that dies between the two, or that
/// gets no more answers, cannot finish.
fn may_be_cut_short(world: &World) -> bool {
    world.job.rules.loses_answers || world.nodes.iter().any(|node| node.is_dead)
}

fn the_next_run_can_start_and_is_better_off(world: &World, index: usize, fault: Fault) -> Verdict {
    let (job, rules) = (&world.job, world.job.rules);
    holds(
        !rules.runs_on_a_sibling,
        "a job of another cluster was requeued",
    )?;
    holds(
        rules.job_submit != JobSubmit::RefusesChanges,
        "a job that the site will not change was requeued",
    )?;
    holds(
        job.record.hold == Hold::None || may_be_cut_short(world),
        "the job was left on hold",
    )?;
    holds(
        job.record
            .comment
            .starts_with(&vec![b'x'; rules.comment_length]),
        "the user's comment was damaged",
    )?;
    let Some(next_run) = next_run::describe(&world.nodes[index].step, &job.record) else {
        return Err("the next run has no note");
    };
    let has_lost_a_partition =
        world.scenario.partitions.contains("main,") && job.partitions == "main";
    let may_be_unchanged = rules.refuses_late || has_lost_a_partition || may_be_cut_short(world);
    if fault == Fault::BadNode {
        holds(
            rules.spare_nodes > 0,
            "the job waits for nodes that do not exist",
        )?;
        return holds(
            job.excluded() == [node::name(index)] || may_be_unchanged,
            "the bad node is not excluded",
        );
    }
    let mut most = world.scenario.policy().oom_requeue.unwrap_or(0);
    if world.scenario.partitions.is_empty() {
        most = most.min(rules.most_memory());
    }
    holds(
        job.memory() <= most,
        "the job has more memory than it may or can get",
    )?;
    holds(
        job.memory() > MEMORY || may_be_unchanged,
        "the job has not got more memory",
    )?;
    holds(
        next_run.must_not_start == (job.memory() == MEMORY),
        "the script runs again with the same memory",
    )
}

fn the_user_is_told(world: &World, fault: Fault) -> Verdict {
    let has_lost_lines = world.scenario.interruption.1 == Interruption::SrunIsKilled
        || world.nodes.iter().any(|node| node.is_dead);
    if has_lost_lines {
        return Ok(());
    }
    let output = world.output();
    let Some(requeued_at) = world.seen.requeued_at else {
        let was_requeued_by_another = world
            .seen
            .interruption
            .is_some_and(|(_, kind)| kind == Interruption::Requeue);
        let says_why =
            output.contains("was not requeued: ") || output.contains("may end without a requeue");
        return holds(
            says_why || was_requeued_by_another,
            "the job was not requeued, and no line says why",
        );
    };
    // The requeue ends srun, so what has not been printed by then is lost.
    let mut before = world
        .seen
        .output
        .iter()
        .filter(|(time, _)| *time <= requeued_at);
    holds(
        before.any(|(_, text)| text.contains(" is requeued")),
        "the requeue came before its line",
    )?;
    let has_one_voice = world.nodes.iter().all(|node| node.plan.link == Link::Good);
    let only_fault = world.seen.faults.iter().all(|(.., other)| *other == fault);
    if has_one_voice && only_fault && !output.contains("may end without") {
        let has_advice = output.contains("first try") || output.contains("keeps running");
        return holds(!has_advice, "a job that is requeued was also given advice");
    }
    Ok(())
}

fn it_happens_if_nothing_stands_in_its_way(world: &World, asked: Time, fault: Fault) -> Verdict {
    let (scenario, rules) = (&world.scenario, world.job.rules);
    let soon = asked..asked + 20 * SECOND;
    let is_disturbed = may_be_cut_short(world)
        || world.job.was_cancelled
        || rules.is_suspended_at_call.is_some()
        || overlap(&scenario.controller_is_away, &soon) > 0
        || overlap(&scenario.suspended, &soon) > 0
        || scenario.interruption.0 < soon.end;
    let is_forbidden = rules.runs_on_a_sibling
        || rules.comment_length > 800
        || matches!(rules.job_submit, JobSubmit::RefusesChanges);
    let has_room = match fault {
        Fault::BadNode => rules.spare_nodes >= world.nodes.len(),
        _ => {
            let most = scenario
                .policy()
                .oom_requeue
                .unwrap_or(0)
                .min(rules.late_limit);
            let judges_sizes = !matches!(rules.job_submit, JobSubmit::LowersInSilence(_));
            judges_sizes && most > MEMORY && rules.most_memory() >= most.min(MEMORY / 4 * 5)
        }
    };
    let must_be_requeued = has_room && !is_disturbed && !is_forbidden;
    holds(
        world.job.record.restarts == 1 || !must_be_requeued,
        "the job was not requeued, although it could be",
    )
}

/// A job of one node and 100 MiB, whose task's child is killed after 9 s.
fn killed_under(rules: Rules) -> World {
    run(1, |scenario| {
        scenario.options = vec![(Flag::OomRequeue, "1G")];
        scenario.faults = vec![(9 * SECOND, 0, KILL_OF_A_CHILD)];
        scenario.rules = rules;
    })
}

#[test]
fn kills_on_all_nodes_are_one_requeue_which_waits_for_the_controller() {
    for (away, memory, words) in [
        (
            0,
            200,
            "is requeued with --mem=200M. Slurm lets it start again in 2 min",
        ),
        (20, 200, "is requeued"),
        (99, 100, "was not requeued: slurmctld did not answer"),
    ] {
        let world = run(4, |scenario| {
            scenario.options = vec![(Flag::OomRequeue, "1G")];
            scenario.controller_is_away = 0..away * SECOND;
            scenario.faults = (0..4)
                .map(|node| (9 * SECOND, node, KILL_OF_THE_TASK))
                .collect();
        });
        assert_eq!(world.job.memory(), memory * MIB);
        assert_says(&world, 1, words);
    }
}

#[test]
fn a_draining_node_is_waited_for_but_does_not_hide_a_cap() {
    let draining = Rules {
        own_nodes_are_draining: true,
        spare_nodes: 0,
        ..Rules::GENEROUS
    };
    for (rules, memory) in [
        (draining, 200),
        (
            Rules {
                job_submit: JobSubmit::Rejects(160 * MIB),
                ..draining
            },
            150,
        ),
        (
            Rules {
                node_memory: 130 * MIB,
                ..draining
            },
            125,
        ),
    ] {
        assert_eq!(killed_under(rules).job.memory(), memory * MIB);
    }
}

#[test]
fn a_job_that_is_not_requeued_gets_the_reason_and_one_fix() {
    for (rules, reason, advises_more) in [
        (
            Rules {
                runs_on_a_sibling: true,
                ..Rules::GENEROUS
            },
            "another cluster of the federation",
            true,
        ),
        (
            Rules {
                comment_length: 950,
                ..Rules::GENEROUS
            },
            "its --comment leaves no room",
            true,
        ),
        (
            Rules {
                job_submit: JobSubmit::Rejects(MEMORY),
                ..Rules::GENEROUS
            },
            "would not accept",
            false,
        ),
        (
            Rules {
                job_submit: JobSubmit::SendsElsewhere(MEMORY),
                ..Rules::GENEROUS
            },
            "partition large",
            false,
        ),
    ] {
        let world = killed_under(rules);
        assert_eq!(world.job.record.restarts, 0);
        assert_says(&world, 0, "is requeued");
        assert_says(&world, 1, reason);
        assert_says(&world, 1, "fix: ");
        assert_says(&world, usize::from(advises_more), "--mem=200M)");
    }
}

#[test]
fn a_suspend_at_any_moment_never_leaves_the_job_on_hold() {
    let mut requeues = 0;
    for call in 1..16 {
        let world = killed_under(Rules {
            is_suspended_at_call: Some(call),
            ..Rules::GENEROUS
        });
        if world.job.record.restarts == 0 {
            assert_says(
                &world,
                1,
                "is suspended, so its requeue waits until it is resumed",
            );
        } else {
            assert_eq!(
                (world.job.record.hold, world.job.memory()),
                (Hold::None, 200 * MIB)
            );
            requeues += 1;
        }
    }
    assert!((1..15).contains(&requeues), "{requeues}");
}

#[test]
fn a_job_with_several_partitions_grows_past_the_cap_of_the_first() {
    for (partitions, now, memory) in [
        ("main,other", "main,other", 200),
        ("other,main", "main,other", 200),
        ("one,other", "main", 120),
        // It must not wait for ever with a size that only the other partition allows.
        ("main,other", "main", 100),
    ] {
        let world = run(1, |scenario| {
            scenario.options = vec![(Flag::OomRequeue, "1G")];
            scenario.faults = vec![(9 * SECOND, 0, KILL_OF_A_CHILD)];
            scenario.rules.late_limit = 120 * MIB;
            scenario.partitions = partitions;
            scenario.partitions_now = now;
        });
        assert_eq!(world.job.memory(), memory * MIB);
    }
}

#[test]
fn a_bad_node_is_left_out_even_if_the_controller_is_away_for_a_while() {
    let world = run(2, |scenario| {
        scenario.options = vec![(Flag::Requeue, "2")];
        scenario.faults = vec![(SECOND, 1, Fault::BadNode)];
        scenario.controller_is_away = 0..15 * SECOND;
    });
    assert_eq!(world.job.excluded(), ["n2"]);
    assert_says(&world, 1, "job 7 is requeued, to run without n2");
}

#[test]
fn a_job_that_is_cancelled_at_any_call_is_not_said_to_be_requeued_unchanged() {
    for call in 1..16 {
        let world = run(2, |scenario| {
            scenario.options.push((Flag::Requeue, "2"));
            scenario.settings = "comment=1";
            scenario.faults = vec![(9 * SECOND, 0, Fault::BadNode)];
            scenario.rules.is_cancelled_at_call = Some(call);
        });
        assert_says(&world, 0, "could not be changed");
    }
}
