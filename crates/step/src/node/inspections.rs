//! When the running step is inspected, and what follows from the answers.

use super::deadline::Deadline;
use super::events::{Action, Inspect, PeakMemory};
use super::schedule::Schedule;
use super::state::{Ending, KnownCommand, NodeStep, Phase};
use crate::prelude::*;
use protocol::finding::{Bytes, Finding, Id, Subject, When};
use protocol::inspection::{Answer, Topic};
use protocol::policy::Mode;
use protocol::wire::NodeEvent;

impl NodeStep {
    pub(super) fn inspect_if_due(&mut self) {
        if self.has_come(self.inspections.next) {
            self.inspections.next = None;
            if self.ending == Ending::No {
                self.actions.push(Action::Inspect(Inspect::Usual));
            }
        }
        if let Some(deadline) = &mut self.inspections.awaited_until
            && deadline.check(self.now)
        {
            self.inspections.awaited_until = None;
        }
    }

    /// A failure may have come with a fault that has not been seen yet, such as a full disk or a link that fell.
    pub(super) fn inspect_after_failure(&mut self) {
        if self.inspections.schedule.is_none() || self.inspections.has_failed_task {
            return;
        }
        self.inspections.has_failed_task = true;
        self.inspections.next = None;
        self.inspections.is_awaited = true;
        self.actions.push(Action::Inspect(Inspect::AfterFailure));
    }

    pub(super) fn inspected(&mut self, kind: Inspect, answer: Option<Answer>) {
        let Some(schedule) = self.inspections.schedule else {
            return;
        };
        let is_running = self.phase == Phase::Running && self.ending == Ending::No;
        self.inspections.next = if is_running {
            Some(schedule.next_after(self.now))
        } else {
            None
        };
        if kind == Inspect::AfterFailure {
            self.inspections.is_awaited = false;
            self.inspections.awaited_until = None;
        }
        let Some(answer) = answer else {
            return;
        };
        if kind == Inspect::AfterFailure {
            self.publish_all(When::End, answer.findings);
        } else if is_running {
            self.hear_usual_answer(answer, schedule);
        }
    }

    fn publish_all(&mut self, when: When, findings: Vec<Finding>) {
        for finding in findings {
            self.publish(when, finding);
        }
    }

    fn hear_usual_answer(&mut self, answer: Answer, schedule: Schedule) {
        let still = Duration::from_secs(answer.still_seconds);
        self.inspections.long_stillness = if schedule.is_long(still, self.now) {
            still
        } else {
            Duration::ZERO
        };
        self.inspections.has_answered = true;
        self.inspections.carried = answer.carried;
        self.publish_all(When::Run, answer.findings);

        // The commands that were seen replace those of the last inspection. The expected ones stay.
        self.kills.commands.retain(|known| known.pid.is_none());
        for (pid, line) in answer.commands {
            let pid = Some(pid);
            self.kills.commands.push(KnownCommand { pid, line });
        }
        for suspicion in answer.suspicions {
            let topic = suspicion.topic;
            let event = NodeEvent::Suspects(topic, suspicion.value);
            // The latest suspicion of a topic replaces the one before.
            self.take_suspicion(topic);
            self.inspections.suspicions.push(suspicion);
            self.say(event);
        }
        self.judge_stillness(still, answer.is_coupled, answer.has_a_waiting_srun);
    }

    fn take_suspicion(&mut self, topic: Topic) -> Option<Finding> {
        let suspicions = &mut self.inspections.suspicions;
        let place = suspicions.iter().position(|known| known.topic == topic)?;
        Some(suspicions.swap_remove(place).finding)
    }

    pub(super) fn confirm_suspicion(&mut self, topic: Topic) {
        if let Some(finding) = self.take_suspicion(topic) {
            self.publish(When::Run, finding);
        }
    }

    pub(super) fn end_inspections(&mut self, peak: Option<PeakMemory>) {
        let Some(schedule) = self.inspections.schedule else {
            return;
        };
        self.inspections.next = None;
        if self.inspections.is_awaited {
            let deadline = Deadline::after(schedule.wait_for_the_last(), self.now);
            self.inspections.awaited_until = Some(deadline);
        }
        if self.step.policy.mode != Mode::Report {
            return;
        }
        if let Some(carried) = self.inspections.carried.take() {
            self.publish(When::End, carried);
        } else if self.step.nodes > 1 {
            self.publish(When::End, self.unseen_network());
        }
        if let Some(peak) = peak {
            self.publish(When::End, describe_peak(&peak));
        }
    }

    fn unseen_network(&self) -> Finding {
        let message = if self.inspections.has_answered {
            "no running program was seen to use MPI, NCCL, UCX or verbs between nodes"
        } else {
            "it is not known which network the step used: the step ended before it was inspected, or could not be inspected"
        };
        Finding::skip(Id::TcpFallback, message).about(Subject::aspect("unseen"))
    }
}

fn describe_peak(peak: &PeakMemory) -> Finding {
    let limit = match peak.limit {
        Some(limit) => format!("of a limit of {}", Bytes(limit)),
        None => "with no limit".into(),
    };
    let message = format!(
        "the step's memory peaked at {}, file cache included, {limit}",
        Bytes(peak.bytes)
    );
    Finding::ok(Id::MemoryHeadroom, message)
        .about(Subject::aspect("peak"))
        .figure("peak", peak.bytes)
}
