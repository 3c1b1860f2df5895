//! The calls to slurmctld. They come last, and are tried again.

use super::events::{Action, Call};
use super::state::{NodeStep, PlannedCall};
use crate::history::Moment;
use crate::prelude::*;
use protocol::finding::Finding;
use protocol::report::comment;
use protocol::wire::NodeEvent;

/// These are the seconds between one try and the next.
const PAUSES: [u64; 5] = [2, 10, 20, 40, 60];

impl NodeStep {
    /// Plans a call. It replaces the same call at another time.
    pub(super) fn plan(&mut self, call: Call, at: Moment) {
        self.calls.planned.retain(|planned| planned.call != call);
        self.calls.planned.push(PlannedCall {
            call,
            at: Some(at),
            failures: 0,
        });
    }

    /// Makes the wanted calls due now, if they still await their turn.
    pub(super) fn hurry_calls(&mut self, is_wanted: impl Fn(&Call) -> bool) {
        for planned in &mut self.calls.planned {
            if planned.failures == 0
                && is_wanted(&planned.call)
                && let Some(at) = planned.at
            {
                planned.at = Some(at.min(self.now));
            }
        }
    }

    /// Offers a line for the job's AdminComment, which gets only one line, from one node.
    pub(super) fn offer_comment(&mut self, event: &str, finding: &Finding) {
        if !self.step.policy.comments || self.calls.has_offered_a_comment {
            return;
        }
        self.calls.has_offered_a_comment = true;
        self.calls.comment = Some(comment::line(event, &self.step.origin, finding));
        self.say(NodeEvent::HasComment);
    }

    pub(super) fn call_due(&self) -> Option<Moment> {
        let planned = self.calls.planned.iter();
        planned.filter_map(|planned| planned.at).min()
    }

    /// Makes the most urgent call that is due, and returns whether there was one.
    pub(super) fn call_if_due(&mut self) -> bool {
        let planned = self.calls.planned.iter_mut();
        let due = planned.filter(|planned| planned.at.is_some_and(|at| at <= self.now));
        let Some(most_urgent) = due.min_by(|one, other| one.call.cmp(&other.call)) else {
            return false;
        };
        most_urgent.at = None;
        self.actions.push(Action::Call(most_urgent.call.clone()));
        true
    }

    pub(super) fn called(&mut self, call: &Call, result: Result<(), String>) {
        let planned = &mut self.calls.planned;
        let Some(place) = planned.iter().position(|planned| planned.call == *call) else {
            return;
        };
        let made = planned.remove(place);
        if let Err(error) = result {
            self.call_failed(made, &error);
        }
    }

    fn call_failed(&mut self, mut planned: PlannedCall, error: &str) {
        let what = match planned.call {
            Call::EndStep => "end the step on its other nodes",
            Call::Comment(_) => "add to the job's AdminComment",
            Call::HealthCheck => {
                self.complain(&format!("the health check has not been started: {error}"));
                return;
            }
        };
        let tell = |node: &mut Self, next: &str| {
            let words = format!("slurmctld did not {what} ({error}); {next}");
            node.tell_of_failed_call(&planned.call, &words);
        };
        let Some(pause) = PAUSES.get(planned.failures) else {
            tell(self, "giving up");
            return;
        };
        if planned.failures == 0 {
            tell(self, "trying again for some minutes");
        }
        planned.at = Some(self.now + Duration::from_secs(*pause));
        planned.failures += 1;
        self.calls.planned.push(planned);
    }

    fn tell_of_failed_call(&mut self, call: &Call, words: &str) {
        self.complain(words);
        if *call == Call::EndStep {
            let remark = format!("{words}; if the step keeps running, cancel it with scancel");
            self.say(NodeEvent::Remark(remark));
            self.kill_here();
        }
    }

    /// Logs a line for the admins about something that we could not do.
    pub(super) fn complain(&mut self, what: &str) {
        let line = format!("preflight: step {}: {what}", self.step.origin.step);
        self.actions.push(Action::Log(line));
    }
}
