//! A watcher that was held up reads the answers that have come, before it gives up on them.

mod common;

use common::step_of_job_7;
use preflight_step::exit::{Exit, Status};
use preflight_step::facts::Step;
use preflight_step::node::{Action, Event, Inspect, NodeStep, Schedule};
use protocol::finding::{Finding, Id, Owner, When};
use protocol::inspection::Answer;
use protocol::policy::Options;
use protocol::wire::{Invitation, Reply, Token};
use std::time::Duration;

const START: Duration = Duration::ZERO;
const MUCH_LATER: Duration = Duration::from_secs(60);

fn step() -> Step {
    step_of_job_7(0, &Options::default())
}

fn finding() -> Finding {
    Finding::fail(Id::RdmaLinkLost, Owner::Node, "a port went down")
}

fn node_that_awaits_a_confirmation() -> NodeStep {
    let mut node = NodeStep::new(step(), None);
    node.on(Event::SrunReached, START);
    let actions = node.on(Event::Found(When::Run, finding()), START);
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
    let mut node = node_that_awaits_a_confirmation();
    assert_eq!(
        time_of_its_own_report(&mut node),
        Some(Duration::from_secs(3))
    );
}

#[test]
fn a_silent_srun_is_given_up_after_a_hold_up_too() {
    let mut node = node_that_awaits_a_confirmation();
    node.on(Event::Timer, MUCH_LATER);
    assert_eq!(
        time_of_its_own_report(&mut node),
        Some(MUCH_LATER + Duration::from_secs(2))
    );
}

#[test]
fn sruns_confirmation_still_counts() {
    let mut node = node_that_awaits_a_confirmation();
    assert_eq!(node.on(Event::Timer, MUCH_LATER), []);
    node.on(Event::Srun(Reply::Heard), MUCH_LATER);
    assert_eq!(time_of_its_own_report(&mut node), None);
}

#[test]
fn the_first_tasks_connection_to_srun_is_still_used() {
    let mut step = step();
    step.invitation = Some(Invitation {
        port: 1,
        token: Token([0; 16]),
    });
    let mut node = NodeStep::new(step, None);
    node.on(Event::Found(When::Run, finding()), START);
    assert_eq!(node.on(Event::Timer, MUCH_LATER), []);
    let actions = node.on(Event::SrunReached, MUCH_LATER);
    assert!(matches!(actions[..], [Action::Send(_)]), "{actions:?}");
}

#[test]
fn the_inspection_after_a_failure_is_still_heard() {
    let schedule = Schedule {
        started: START,
        stall: None,
        is_fast: false,
    };
    let mut node = NodeStep::new(step(), Some(schedule));
    let failure = Exit {
        rank: 0,
        is_leader: true,
        status: Status::Code(1),
        crash: None,
        may_lack_stack: false,
    };
    node.on(Event::TaskExited(failure), START);
    node.on(Event::AllExited(None), START);
    assert_eq!(node.on(Event::Timer, MUCH_LATER), []);
    let answer = Answer {
        findings: vec![finding()],
        ..Answer::default()
    };
    let inspected = Event::Inspected(Inspect::AfterFailure, Some(answer));
    let actions = node.on(inspected, MUCH_LATER);
    assert!(
        matches!(actions[..], [Action::Log(_), Action::Print(_)]),
        "{actions:?}"
    );
}
