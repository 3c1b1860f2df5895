//! Many `NodeStep`s and one `WholeStep`, with a made-up clock and a bad network.
//!
//! `SEEDS=100000` runs more seeds, and `SEED=N` replays one and prints its history.

mod controller;
mod examples;
mod invariants;
mod node;
mod requeues;
mod scenario;
mod start;
mod world;

use scenario::Scenario;
use world::{Flaw, World};

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable)
        .ok()
        .map(|value| value.parse().expect("a number"))
}

/// The history, if an invariant is broken.
fn run(seed: u64, flaw: Option<Flaw>) -> Result<World, String> {
    let world = World::run(Scenario::from_seed(seed), flaw);
    match invariants::check(&world) {
        Ok(()) => Ok(world),
        Err(broken) => Err(format!(
            "{}\n{broken}. To replay it, set SEED={seed}",
            world.history()
        )),
    }
}

#[test]
fn every_seed_keeps_the_invariants() {
    if let Some(seed) = number("SEED") {
        return println!(
            "{}",
            run(seed, None)
                .unwrap_or_else(|history| panic!("{history}"))
                .history()
        );
    }
    let seeds = 0..number("SEEDS").unwrap_or(4000);
    let histories: Vec<_> = seeds
        .filter_map(|seed| run(seed, None).err())
        .take(20)
        .collect();
    let verdicts: Vec<_> = histories
        .iter()
        .filter_map(|history| history.lines().last())
        .collect();
    assert!(
        histories.is_empty(),
        "{}\nAll that failed, up to 20:\n{}",
        histories[0],
        verdicts.join("\n")
    );
}

#[test]
fn faults_that_are_put_back_are_found() {
    for (flaw, broken) in [
        (Flaw::LostNodeCountsAsEnded, "was ended for no known reason"),
        (Flaw::UnheardNodeIsIgnored, "was ended for no known reason"),
        (Flaw::UnknownLimitIsTheNodes, "a node was blamed"),
        (Flaw::HoldIsNeverLifted, "the job was left on hold"),
    ] {
        let mut histories = (0..4000).filter_map(|seed| run(seed, Some(flaw)).err());
        assert!(
            histories.any(|history| history.contains(broken)),
            "{flaw:?}"
        );
    }
}
