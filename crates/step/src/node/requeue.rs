//! When a kill leads to a requeue with more memory.

use super::events::{Action, Call};
use super::state::{Ending, NodeStep, Phase};
use crate::memory::kill::Details;
use crate::memory::requeue::{Outcome, would_help};
use crate::prelude::*;
use protocol::finding::When;
use protocol::policy::NoRequeue;
use protocol::wire::NodeEvent;

/// The hook of the last exit waits a little longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(25);

impl NodeStep {
    pub(super) fn consider_a_requeue(&mut self, details: &Details) {
        if self.step.policy.oom_requeue.is_none() || self.kills.has_wanted_a_requeue {
            return;
        }
        match would_help(&self.step, details) {
            Ok(()) => {
                self.kills.has_wanted_a_requeue = true;
                self.say(NodeEvent::WantsRequeue);
            }
            Err(why) if !core::mem::replace(&mut self.kills.has_declined_a_requeue, true) => {
                self.not_requeued(&why)
            }
            Err(_) => {}
        }
    }

    pub(super) fn start_requeue(&mut self, turn: Duration) {
        self.plan(Call::Requeue, self.now + turn);
        self.await_requeue();
    }

    pub(super) fn await_requeue(&mut self) {
        if self.phase == Phase::Exited
            && self.calls.planned.iter().any(|planned| planned.call == Call::Requeue)
        {
            self.kills.requeue_awaited_until.get_or_insert(self.now + LONGEST_WAIT);
        }
    }

    pub(super) fn give_up_waiting_if_due(&mut self) {
        if self.kills.requeue_awaited_until.take_if(|until| *until <= self.now).is_some() {
            let job = self.step.origin.job_name();
            self.say(NodeEvent::Remark(format!(
                "slurmctld does not answer, so job {job} may end without a requeue"
            )));
        }
    }

    pub(super) fn requeue_answered(&mut self, outcome: Outcome) {
        self.kills.requeue_awaited_until = None;
        match outcome {
            Outcome::Requeued(note) => {
                self.log("requeued", When::End, &note);
                self.say(NodeEvent::Remark(note.message));
                // Slurm now ends the tasks, and that is no news.
                if self.ending == Ending::No {
                    self.ending = Ending::Planned;
                }
            }
            Outcome::NotRequeued(why) => self.not_requeued(&why),
            Outcome::NoLongerRuns => {}
        }
    }

    fn not_requeued(&mut self, why: &NoRequeue) {
        let line = why.line(self.step.origin.job_name());
        self.actions.push(Action::Log(format!("preflight: {line}")));
        self.say(NodeEvent::Remark(line));
    }
}
