//! A node prints for itself only if srun has really been silent.

use preflight_step::facts::Step;
use preflight_step::node::{Action, Event, NodeStep};
use protocol::finding::{Finding, Id, Owner, When};
use protocol::policy::{Options, Policy, Site};
use protocol::report::StepId;
use protocol::report::logfmt::Origin;
use protocol::wire::Reply;
use std::time::Duration;

/// Returns a node that has sent a finding to srun at the time 0.
fn node_that_awaits_an_answer() -> NodeStep {
    let origin = Origin {
        step: StepId { job: 7, step: 0 },
        array_task: None,
        uid: 1000,
        node: "n1".into(),
    };
    let policy = Policy::resolve(&Site::default(), &Options::default());
    let mut node = NodeStep::new(Step::alone(origin, policy), None);
    node.on(Event::SrunReached, Duration::ZERO);
    let finding = Finding::fail(Id::RdmaLinkLost, Owner::Node, "a port went down");
    let actions = node.on(Event::Found(When::Run, finding), Duration::ZERO);
    assert!(matches!(actions[..], [Action::Log(_), Action::Send(_)]));
    node
}

/// Feeds each timer when it is due, and returns the time at which the node prints.
fn time_of_its_own_report(node: &mut NodeStep) -> Option<Duration> {
    while let Some(now) = node.due() {
        let actions = node.on(Event::Timer, now);
        if matches!(actions[..], [Action::HangUp, Action::Print(_)]) {
            return Some(now);
        }
    }
    None
}

#[test]
fn a_silent_srun_is_given_up_after_three_seconds() {
    let mut node = node_that_awaits_an_answer();
    assert_eq!(
        time_of_its_own_report(&mut node),
        Some(Duration::from_secs(3))
    );
}

#[test]
fn a_watcher_that_was_held_up_still_reads_the_answer() {
    let mut node = node_that_awaits_an_answer();
    for seconds in [60, 120] {
        assert_eq!(node.on(Event::Timer, Duration::from_secs(seconds)), []);
    }
    node.on(Event::Srun(Reply::Heard), Duration::from_secs(120));
    assert_eq!(time_of_its_own_report(&mut node), None);
}

#[test]
fn a_watcher_that_was_held_up_still_gives_a_silent_srun_up() {
    let mut node = node_that_awaits_an_answer();
    node.on(Event::Timer, Duration::from_secs(60));
    assert_eq!(
        time_of_its_own_report(&mut node),
        Some(Duration::from_secs(62))
    );
}
