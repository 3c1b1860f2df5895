//! The way to the user: through srun while it confirms what it hears, or else through the node's own `WholeStep`.

use super::events::{Action, Call};
use super::state::{NodeStep, Phase, Unconfirmed};
use crate::history::Moment;
use crate::prelude::*;
use crate::whole::{Input, Output};
use protocol::wire::{NodeEvent, Reply};

/// After this many looks without an answer, srun is stopped or out of reach.
///
/// The node counts looks and not seconds, since a job that is short of memory can hold the watcher up for any
/// length of time. srun's answer may then have come long ago, and only be unread.
const MOST_LOOKS: u32 = 3;
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// The node has this key in its own `WholeStep`.
pub(super) const ONLY_MEMBER: u64 = 0;

impl NodeStep {
    /// Passes an event on to whoever speaks to the user.
    pub(super) fn say(&mut self, event: NodeEvent) {
        if let Some(held) = &mut self.held {
            let longest = self.step.policy.deadline + BETWEEN_LOOKS * MOST_LOOKS;
            held.until.get_or_insert(self.now + longest);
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
                next_look: self.now + BETWEEN_LOOKS,
                looks_in_vain: 0,
            });
        }
        self.actions.push(Action::Send(event));
    }

    /// Returns the time of the next look for srun, if it owes an answer.
    pub(super) fn srun_due(&self) -> Option<Moment> {
        if let Some(held) = &self.held {
            return held.until;
        }
        let unconfirmed = self.srun.as_ref()?;
        unconfirmed.iter().map(|sent| sent.next_look).min()
    }

    /// Gives srun up if it has owed an answer for too long.
    pub(super) fn look_for_srun(&mut self) {
        if self.has_come(self.held.as_ref().and_then(|held| held.until)) {
            self.lose_srun();
        }
        let mut is_lost = false;
        for sent in self.srun.iter_mut().flatten() {
            if sent.next_look <= self.now {
                sent.next_look = self.now + BETWEEN_LOOKS;
                sent.looks_in_vain += 1;
                is_lost |= sent.looks_in_vain >= MOST_LOOKS;
            }
        }
        if is_lost {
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
