//! The start of a step: many `NodeStart`s and one `Gate`, with a made-up clock and a bad network.

mod invariants;
mod scenario;
mod world;

use crate::number;
use scenario::Scenario;
use world::{Flaw, World};

/// Returns the history, if an invariant is broken.
fn run(scenario: Scenario, flaw: Option<Flaw>) -> Result<World, String> {
    let seed = scenario.seed;
    let world = World::run(scenario, flaw);
    match invariants::check(&world) {
        Ok(()) => Ok(world),
        Err(broken) => Err(format!(
            "{world:#?}\n{broken}. To replay it, set SEED={seed}"
        )),
    }
}

#[test]
fn every_seed_keeps_the_invariants_of_the_start() {
    let seeds = match number("SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("SEEDS").unwrap_or(4000),
    };
    for seed in seeds {
        if let Err(history) = run(Scenario::from_seed(seed), None) {
            panic!("{history}");
        }
    }
}

#[test]
fn one_bad_node_of_a_thousand_refuses_all_and_is_requeued_around_once() {
    let mut scenario = Scenario::healthy(1000);
    scenario
        .options
        .push((protocol::policy::Flag::Requeue, "3"));
    scenario.nodes[617].health = scenario::Health::Broken;
    let world = run(scenario, None).unwrap();
    assert!(world.nodes.iter().all(|node| !node.has_started()));
    assert_eq!(world.requeues.len(), 1);
    assert_eq!(world.requeues[0].nodes, crate::node::name(617));
    assert_eq!(
        protocol::report::fields::removed_from(&world.output)
            .lines()
            .count(),
        2,
        "{}",
        world.output
    );
}

#[test]
fn faults_that_are_put_into_the_start_are_found() {
    for (flaw, broken) in [
        (Flaw::UnknownCountsAsFail, "refused for no known fault"),
        (
            Flaw::GateClosesEarly,
            "some tasks started and others did not",
        ),
        (Flaw::GateHasNoTimer, "waited longer than gate_wait"),
        (Flaw::RefusalIsAlwaysUnanimous, "nobody ends the step"),
        (
            Flaw::EveryNodeActs,
            "more than one node asked for a requeue",
        ),
    ] {
        let mut histories =
            (0..4000).filter_map(|seed| run(Scenario::from_seed(seed), Some(flaw)).err());
        assert!(
            histories.any(|history| history.contains(broken)),
            "{flaw:?}"
        );
    }
}
