//! The way to the user: through srun while it confirms what it hears, or else through the node's own `WholeStep`.

use super::events::{Action, Call};
use super::state::{NodeStep, Phase};
use crate::history::Moment;
use crate::prelude::*;
use crate::whole::{Input, Output};
use protocol::wire::{NodeEvent, Over, Reply};

/// After this long without an answer, srun is stopped or out of reach.
const SRUN_TIMEOUT: Duration = Duration::from_secs(3);

impl NodeStep {
    pub(super) fn say(&mut self, event: NodeEvent) {
        if let Some(held) = &mut self.held {
            held.until
                .get_or_insert(self.now + self.step.policy.deadline + SRUN_TIMEOUT);
            held.events.push(event);
            return;
        }
        match &mut self.srun {
            _ if self.phase == Phase::Finished => {}
            Some(unconfirmed) => {
                // A healthy step's end waits for nothing.
                if !matches!(
                    event,
                    NodeEvent::Over(Over {
                        failed_tasks: 0,
                        stillness: Duration::ZERO,
                        ..
                    })
                ) {
                    unconfirmed.push_back((event.clone(), self.now + SRUN_TIMEOUT));
                }
                self.actions.push(Action::Send(event));
            }
            None => self.tell_alone(Input::From(0, event)),
        }
    }

    pub(super) fn say_what_was_held(&mut self) {
        for event in self.held.take().unwrap_or_default().events {
            self.say(event);
        }
    }

    /// When to give srun up.
    pub(super) fn srun_due(&self) -> Option<Moment> {
        if let Some(held) = &self.held {
            return held.until;
        }
        Some(self.srun.as_ref()?.front()?.1)
    }

    pub(super) fn hear_srun(&mut self, reply: Reply) {
        match (reply, &mut self.srun) {
            (Reply::Heard, Some(unconfirmed)) => _ = unconfirmed.pop_front(),
            (Reply::End, Some(_)) => self.kill_here(),
            (reply, Some(_)) => self.hear(reply, Duration::ZERO),
            (_, None) => {}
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
        for (event, _) in unconfirmed
            .into_iter()
            .filter(|(event, _)| !matches!(event, NodeEvent::Stalled(_)))
        {
            self.say(event);
        }
    }

    pub(super) fn tell_alone(&mut self, input: Input) {
        for output in self.alone.on(input, self.now) {
            match output {
                Output::Print(text) => self.actions.push(Action::Print(text)),
                Output::AskFate => self.actions.push(Action::AskFate),
                Output::PassOn(need) => self
                    .actions
                    .push(Action::PassOn(need, self.subject_of_need())),
                Output::Send(_, reply) => self.hear(reply, self.step.turn()),
            }
        }
    }
}
