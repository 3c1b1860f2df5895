//! Which findings a node tells, and for which it ends the step.

mod common;

use common::step_of_job_7;
use preflight_step::node::{Action, Event, NodeStep, Start};
use preflight_step::whole::merged::{Key, Merged};
use protocol::finding::{Audience, Finding, Id, Level, Owner, When};
use protocol::policy::{Flag, Options};
use std::time::Duration;

fn node(ends_for: &str) -> NodeStep {
    let mut options = Options::default();
    options.set(Flag::End, Some(ends_for)).unwrap();
    NodeStep::new(step_of_job_7(0, &options), None)
}

fn find(node: &mut NodeStep, finding: Finding) -> Vec<Action> {
    node.on(Event::Found(When::Run, finding), Duration::ZERO)
}

#[test]
fn what_was_told_before_the_start_is_not_repeated_unless_it_is_worse() {
    let mut node = node("");
    node.on(
        Event::Decided(Start {
            told: vec![(Id::UcxEnv, Level::Warn)],
            ..Start::default()
        }),
        Duration::ZERO,
    );
    assert_eq!(
        find(&mut node, Finding::warn(Id::UcxEnv, Owner::Job, "x")),
        []
    );
    let worse = Finding::fail(Id::UcxEnv, Owner::Job, "x");
    assert!(matches!(
        find(&mut node, worse.clone())[..],
        [Action::Log(_), Action::Print(_)]
    ));
    assert_eq!(find(&mut node, worse), []);
}

#[test]
fn only_a_named_and_certain_finding_ends_the_step() {
    let ends = |finding| find(&mut node("tcp-fallback"), finding).contains(&Action::KillLocal);
    let named = Finding::warn(Id::TcpFallback, Owner::Job, "x");
    assert!(ends(named.clone()));
    assert!(!ends(named.audience(Audience::StrictAndReport)));
    assert!(!ends(Finding::unknown(Id::TcpFallback, "x")));
    assert!(!ends(Finding::fail(Id::UcxEnv, Owner::Job, "x")));
}

#[test]
fn the_highest_peak_speaks_for_all_nodes() {
    let mut merged = Merged::default();
    for (node, peak) in [("n1", 5u32), ("n2", 9), ("n3", 7)] {
        let finding = Finding::ok(Id::MemoryHeadroom, format!("peak {peak}")).figure("peak", peak);
        merged.add(Key::of(&finding), finding, &[node.into()]);
    }
    assert_eq!(
        merged.take_text(&protocol::report::StepName::plain(7, 0)),
        "preflight: OK cgroup on n[1-3]: peak 9 (figures from n2)\n"
    );
}
