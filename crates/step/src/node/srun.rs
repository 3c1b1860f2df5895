//! The way to the user: through srun while it confirms what it hears, or else through the node's own `WholeStep`.

use super::deadline::Deadline;
use super::events::{Action, Call};
use super::state::{NodeStep, Phase, Unconfirmed};
use crate::history::Moment;
use crate::prelude::*;
use crate::whole::{Input, Output};
use protocol::wire::{NodeEvent, Reply};

/// After this long without an answer, srun is stopped or out of reach.
const SRUN_TIMEOUT: Duration = Duration::from_secs(3);
/// The node has this key in its own `WholeStep`.
pub(super) const ONLY_MEMBER: u64 = 0;

impl NodeStep {
    /// Passes an event on to whoever speaks to the user.
    pub(super) fn say(&mut self, event: NodeEvent) {
        if let Some(held) = &mut self.held {
            let longest = self.step.policy.deadline + SRUN_TIMEOUT;
            held.until.get_or_insert(Deadline::after(longest, self.now));
            held.events.push(event);
            return;
        }
        if self.phase == Phase::Finished {
            return;
        }
        let Some(unconfirmed) = &mut self.srun else {
            self.tell_alone(Input::From(ONLY_MEMBER, event));
            return;
        };
        // A healthy step's end waits for nothing.
        if !is_a_healthy_end(&event) {
            unconfirmed.push_back(Unconfirmed {
                event: event.clone(),
                deadline: Deadline::after(SRUN_TIMEOUT, self.now),
            });
        }
        self.actions.push(Action::Send(event));
    }

    /// Returns when a deadline is to be checked next, if srun owes an answer.
    pub(super) fn srun_due(&self) -> Option<Moment> {
        if let Some(held) = &self.held {
            return held.until.map(Deadline::next_check);
        }
        let unconfirmed = self.srun.as_ref()?.iter();
        unconfirmed.map(|sent| sent.deadline.next_check()).min()
    }

    pub(super) fn lose_srun_if_it_is_late(&mut self) {
        let mut is_late = false;
        if let Some(held) = &mut self.held
            && let Some(deadline) = &mut held.until
        {
            is_late = deadline.check(self.now);
        }
        for sent in self.srun.iter_mut().flatten() {
            is_late |= sent.deadline.check(self.now);
        }
        if is_late {
            self.lose_srun();
        }
    }

    pub(super) fn say_what_was_held(&mut self) {
        for event in self.held.take().unwrap_or_default().events {
            self.say(event);
        }
    }

    pub(super) fn hear_srun(&mut self, reply: Reply) {
        let Some(unconfirmed) = &mut self.srun else {
            return;
        };
        match reply {
            Reply::Heard => {
                unconfirmed.pop_front();
            }
            Reply::End => self.kill_here(),
            reply => self.hear(reply, Duration::ZERO),
        }
    }

    /// `turn` is how long to wait before a call that other nodes may make too.
    fn hear(&mut self, reply: Reply, turn: Duration) {
        match reply {
            Reply::Stalled { is_certain } => self.confirm_stall(is_certain),
            Reply::Clashes(topic) => self.confirm_suspicion(topic),
            Reply::MayRequeue => self.start_requeue_for_memory(turn),
            Reply::MayComment => {
                if let Some(line) = self.calls.comment.take() {
                    self.plan(Call::Comment(line), self.now + turn);
                }
            }
            _ => {}
        }
    }

    /// Whatever srun has not confirmed is said here. A stall is stale by now, and will be said again if it lasts.
    pub(super) fn lose_srun(&mut self) {
        self.say_what_was_held();
        let Some(unconfirmed) = self.srun.take() else {
            return;
        };
        self.actions.push(Action::HangUp);
        for Unconfirmed { event, .. } in unconfirmed {
            if !matches!(event, NodeEvent::Stalled(_)) {
                self.say(event);
            }
        }
    }

    /// Feeds the node's own `WholeStep`, and does what that asks for.
    pub(super) fn tell_alone(&mut self, input: Input) {
        for output in self.alone.on(input, self.now) {
            match output {
                Output::Print(text) => {
                    let text = self.step.for_its_reader(text);
                    self.actions.push(Action::Print(text));
                }
                Output::AskFate => self.actions.push(Action::AskFate),
                Output::PassOn(need) => self.actions.push(Action::PassOn(need)),
                // A node that is alone does not know of mpirun.
                Output::Requeue { .. } => {}
                Output::Send(_, reply) => self.hear(reply, self.step.turn()),
            }
        }
    }
}

fn is_a_healthy_end(event: &NodeEvent) -> bool {
    let NodeEvent::Over(over) = event else {
        return false;
    };
    over.failed_tasks == 0 && over.stillness.is_zero()
}
