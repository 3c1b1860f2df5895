//! Open MPI's mpirun does not wait for the node that requeues the job, so the batch step does.

mod common;

use common::step_of_job_7;
use preflight_step::node::{Action, Event, NodeStep};
use preflight_step::whole::{Input, Output, Settings, WholeStep};
use protocol::policy::Options;
use protocol::report::StepId;
use protocol::wire::NodeEvent;
use std::time::Duration;

/// Returns what srun tells the batch step, if a node wants a requeue and two refusals follow.
fn notes_of_a_refused_requeue(is_under_open_mpi: bool) -> Vec<bool> {
    let mut whole = WholeStep::new(Settings {
        is_under_open_mpi,
        ..Settings::default()
    });
    let joined = Input::Joined {
        key: 1,
        node: "n2".into(),
        local_tasks: 1,
        step_tasks: 1,
    };
    let refused = || NodeEvent::NotRequeued {
        line: "job 7 was not requeued".into(),
        advice: None,
    };
    let mut notes = Vec::new();
    for input in [
        joined,
        Input::From(1, NodeEvent::WantsRequeue),
        Input::From(1, refused()),
        Input::From(1, refused()),
    ] {
        for output in whole.on(input, Duration::ZERO) {
            if let Output::Requeue { is_under_way } = output {
                notes.push(is_under_way);
            }
        }
    }
    notes
}

#[test]
fn only_under_open_mpi_the_batch_step_hears_of_a_requeue_and_of_its_refusal() {
    assert_eq!(notes_of_a_refused_requeue(true), [true, false]);
    assert!(notes_of_a_refused_requeue(false).is_empty());
}

/// Returns when a batch step finishes, if it gets all of `events` at its start.
fn finish_after(events: Vec<Event>) -> Duration {
    let step = step_of_job_7(StepId::BATCH, &Options::default());
    let mut node = NodeStep::new(step, None);
    for event in events {
        node.on(event, Duration::ZERO);
    }
    for _ in 0..10 {
        let now = node.due().unwrap();
        let actions = node.on(Event::Timer, now);
        if actions
            .iter()
            .any(|action| matches!(action, Action::Finish))
        {
            return now;
        }
    }
    panic!("the step never finishes");
}

#[test]
fn a_batch_step_outlives_its_script_only_while_another_step_requeues_the_job() {
    assert_eq!(finish_after(vec![Event::AllExited(None)]), Duration::ZERO);
    assert_eq!(
        finish_after(vec![Event::OtherStepRequeues, Event::AllExited(None)]),
        Duration::from_secs(25)
    );
}
