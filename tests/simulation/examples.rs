//! Single runs, for the words and for the rules that no invariant covers.

use crate::invariants;
use crate::scenario::{Fault, Interruption, Link, NEVER, SECOND, Scenario};
use crate::world::World;
use protocol::policy::Flag;
use step::node::Call;

pub const KILL_OF_A_CHILD: Fault = Fault::Kill {
    hits_the_task: false,
    has_a_limit: true,
};
pub const KILL_OF_THE_TASK: Fault = Fault::Kill {
    hits_the_task: true,
    has_a_limit: true,
};
const END_A_STALL: [(Flag, &str); 2] = [(Flag::Stall, "15s"), (Flag::End, "step-stalled")];

#[track_caller]
pub fn run(nodes: usize, change: impl FnOnce(&mut Scenario)) -> World {
    let mut scenario = Scenario::healthy(nodes);
    change(&mut scenario);
    let world = World::run(scenario, None);
    assert_eq!(invariants::check(&world), Ok(()), "{}", world.history());
    world
}

#[track_caller]
pub fn assert_says(world: &World, times: usize, text: &str) {
    assert_eq!(
        world.output().matches(text).count(),
        times,
        "'{text}' in {}",
        world.output()
    );
}

fn hang(scenario: &mut Scenario) {
    scenario
        .nodes
        .iter_mut()
        .for_each(|plan| (plan.still, plan.end) = (20 * SECOND..NEVER, NEVER));
}

#[test]
fn a_working_node_that_srun_cannot_hear_keeps_the_step_alive() {
    for link in [
        Link::NeverReached,
        Link::Closed(9 * SECOND),
        Link::Silent(9 * SECOND),
    ] {
        let world = run(2, |scenario| {
            scenario.options = END_A_STALL.into();
            (scenario.nodes[0].still, scenario.nodes[1].link) = (0..NEVER, link);
        });
        assert_eq!(
            (world.output(), world.nodes[1].ended),
            (String::new(), Some(200 * SECOND))
        );
    }
}

#[test]
fn a_hang_is_told_once_and_ended_only_if_that_is_asked() {
    for (options, ends) in [(&END_A_STALL[..], 1), (&END_A_STALL[..1], 0)] {
        let world = run(3, |scenario| {
            hang(scenario);
            scenario.options = options.into();
        });
        assert_says(&world, 1, "WARN step-stalled on n[1-3]");
        assert_says(&world, ends, "ending step 7.0 because of step-stalled");
    }
}

#[test]
fn kills_that_come_before_the_checks_are_over_are_one_report_too() {
    let world = run(20, |scenario| {
        scenario.checks_take = 2 * SECOND;
        scenario.faults = (0..20).map(|node| (100, node, KILL_OF_A_CHILD)).collect();
    });
    assert_says(&world, 1, "FAIL oom-kill on n[1-20]");
}

#[test]
fn kills_on_a_thousand_nodes_are_one_report_one_total_and_one_comment() {
    let world = run(1000, |scenario| {
        scenario.settings = "comment=1";
        scenario.faults = (0..1000)
            .map(|node| (9 * SECOND, node, KILL_OF_THE_TASK))
            .collect();
    });
    assert_says(&world, 1, "FAIL oom-kill on n[1-1000]");
    assert_says(&world, 1, "1000 OOM kills in step 7.0 in total");
    assert_says(&world, 0, "keeps running");
    assert!(
        matches!(&world.seen.calls[..], [(_, Call::Comment(line))] if line.contains("id=oom-kill"))
    );
}

#[test]
fn few_of_a_thousand_nodes_without_srun_call_the_controller() {
    let world = run(1000, |scenario| {
        scenario.options.push((Flag::End, "rdma"));
        scenario
            .nodes
            .iter_mut()
            .for_each(|plan| plan.link = Link::NeverReached);
        scenario.faults = (0..1000)
            .map(|node| (9 * SECOND, node, Fault::LinkFalls))
            .collect();
    });
    assert!(
        (1..=20).contains(&world.seen.calls.len()),
        "{}",
        world.seen.calls.len()
    );
}

#[test]
fn a_step_that_outlives_its_kill_is_said_to_run_on_but_not_at_a_terminal() {
    for (has_a_terminal, times) in [(false, 1), (true, 0)] {
        let world = run(1, |scenario| {
            (scenario.has_a_terminal, scenario.faults) =
                (has_a_terminal, vec![(9 * SECOND, 0, KILL_OF_A_CHILD)])
        });
        assert_says(&world, times, "keeps running and may hang");
    }
}

#[test]
fn a_step_whose_tasks_die_slowly_is_not_said_to_run_on() {
    let world = run(3, |scenario| {
        scenario.faults = vec![
            (9 * SECOND, 0, KILL_OF_THE_TASK),
            (19 * SECOND, 1, KILL_OF_THE_TASK),
            (34 * SECOND, 2, KILL_OF_THE_TASK),
        ];
        for plan in &mut scenario.nodes {
            plan.end = 40 * SECOND;
        }
    });
    assert_says(&world, 1, "3 OOM kills in step 7.0 in total");
    assert_says(&world, 0, "keeps running");
}

#[test]
fn under_open_mpi_a_kill_does_not_wait_for_the_other_nodes() {
    for (is_under_open_mpi, second) in [(true, 9), (false, 10)] {
        let world = run(2, |scenario| {
            (scenario.is_under_open_mpi, scenario.faults) =
                (is_under_open_mpi, vec![(9 * SECOND, 1, KILL_OF_A_CHILD)])
        });
        assert_eq!(world.seen.output[0].0 / SECOND, second);
    }
}

#[test]
fn a_plain_exit_is_told_only_if_the_others_then_fail_or_hang() {
    let first = (9 * SECOND, 0, Fault::Exit);
    assert_eq!(
        run(2, |scenario| scenario.faults = vec![first]).output(),
        ""
    );
    assert_eq!(
        run(2, |scenario| scenario.faults =
            vec![first, (9 * SECOND, 1, Fault::Exit)])
        .output(),
        ""
    );
    let world = run(2, |scenario| {
        scenario.faults = vec![first, (30 * SECOND, 1, Fault::Exit)]
    });
    assert_says(&world, 1, "FAIL task-failed on n1: rank 0 was the first");
    let world = run(2, |scenario| {
        hang(scenario);
        scenario.faults = vec![first];
    });
    assert_says(&world, 1, "--kill-on-bad-exit");
    assert_says(&world, 1, "at the time limit, step 7.0 had shown no output");
}

#[test]
fn a_crash_is_told_unless_a_cancel_has_caused_it() {
    for (cancelled, times) in [(100 * SECOND, 1), (9 * SECOND - 1, 0)] {
        let mut scenario = Scenario::healthy(2);
        (scenario.faults, scenario.interruption) = (
            vec![(9 * SECOND, 1, Fault::Crash)],
            (cancelled, Interruption::Cancel),
        );
        assert_says(&World::run(scenario, None), times, "was killed by SIGSEGV");
    }
}

#[test]
fn stillness_is_told_at_a_time_limit_only_if_all_nodes_had_it() {
    let world = run(2, |scenario| {
        hang(scenario);
        scenario.nodes[1].still = 0..0;
    });
    assert_eq!(world.output(), "");
}

#[test]
fn a_comment_waits_for_a_controller_that_is_away() {
    let world = run(1, |scenario| {
        (scenario.settings, scenario.controller_is_away) = ("comment=1", 8 * SECOND..28 * SECOND);
        scenario.faults = vec![(9 * SECOND, 0, KILL_OF_A_CHILD)];
    });
    assert!(matches!(&world.seen.calls[..], [(time, Call::Comment(_))] if *time >= 28 * SECOND));
}

#[test]
fn what_srun_has_not_confirmed_is_printed_by_the_node() {
    let world = run(2, |scenario| {
        (scenario.nodes[1].link, scenario.faults) =
            (Link::Silent(0), vec![(9 * SECOND, 1, Fault::LinkFalls)])
    });
    assert_says(&world, 1, "FAIL rdma-link-lost on n2");
}
