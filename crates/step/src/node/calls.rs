//! The calls to slurmctld. They come last, and are tried again.

use super::events::{Action, Call};
use super::state::{NodeStep, PlannedCall};
use crate::history::Moment;
use crate::prelude::*;
use protocol::finding::Finding;
use protocol::report::comment;
use protocol::wire::NodeEvent;

/// Between one try and the next, in seconds.
const PAUSES: [u64; 5] = [2, 10, 20, 40, 60];

impl NodeStep {
    /// It replaces the same call at another time.
    pub(super) fn plan(&mut self, call: Call, at: Moment) {
        self.calls.planned.retain(|planned| planned.call != call);
        self.calls.planned.push(PlannedCall {
            call,
            at: Some(at),
            failures: 0,
        });
    }

    /// Those that still await their turn are made now.
    pub(super) fn hurry_calls(&mut self, is_wanted: impl Fn(&Call) -> bool) {
        for planned in self
            .calls
            .planned
            .iter_mut()
            .filter(|planned| planned.failures == 0 && is_wanted(&planned.call))
        {
            planned.at = planned.at.min(Some(self.now));
        }
    }

    /// The job's AdminComment gets one line, from one node.
    pub(super) fn offer_comment(&mut self, event: &str, finding: &Finding) {
        if self.step.policy.comments
            && !core::mem::replace(&mut self.calls.has_offered_a_comment, true)
        {
            self.calls.comment = Some(comment::line(event, &self.step.origin, finding));
            self.say(NodeEvent::HasComment);
        }
    }

    /// Whether there was one.
    pub(super) fn call_if_due(&mut self) -> bool {
        let due = self
            .calls
            .planned
            .iter_mut()
            .filter(|planned| planned.at.is_some_and(|at| at <= self.now));
        let Some(planned) = due.min_by(|one, other| one.call.cmp(&other.call)) else {
            return false;
        };
        planned.at = None;
        self.actions.push(Action::Call(planned.call.clone()));
        true
    }

    pub(super) fn called(&mut self, call: &Call, result: Result<(), String>) {
        let Some(place) = self
            .calls
            .planned
            .iter()
            .position(|planned| planned.call == *call)
        else {
            return;
        };
        let PlannedCall { call, failures, .. } = self.calls.planned.remove(place);
        let Err(error) = result else { return };
        let what = match call {
            Call::EndStep => "end the step on its other nodes",
            Call::Comment(_) => "add to the job's AdminComment",
            Call::HealthCheck => {
                return self.complain(&format!("the health check has not been started: {error}"));
            }
        };
        let pause = PAUSES.get(failures);
        if failures == 0 || pause.is_none() {
            let next = if pause.is_some() {
                "trying again for some minutes"
            } else {
                "giving up"
            };
            let words = format!("slurmctld did not {what} ({error}); {next}");
            self.complain(&words);
            if call == Call::EndStep {
                self.say(NodeEvent::Remark(format!(
                    "{words}; if the step keeps running, cancel it with scancel"
                )));
                self.kill_here();
            }
        }
        if let Some(pause) = pause {
            let at = Some(self.now + Duration::from_secs(*pause));
            self.calls.planned.push(PlannedCall {
                call,
                at,
                failures: failures + 1,
            });
        }
    }

    pub(super) fn complain(&mut self, what: &str) {
        self.actions.push(Action::Log(format!(
            "preflight: step {}: {what}",
            self.step.origin.step
        )));
    }
}
