//! When the running step is inspected, and what follows from the answers.

use super::events::{Action, Inspect};
use super::state::{Ending, NodeStep, Phase};
use crate::prelude::*;
use protocol::finding::text::span;
use protocol::finding::{Audience, Bytes, Finding, Id, Owner, Subject, When};
use protocol::inspection::{Answer, Suspicion, Topic};
use protocol::policy::Mode;
use protocol::wire::{NodeEvent, Stall};

impl NodeStep {
    pub(super) fn inspect_if_due(&mut self) {
        if self
            .inspections
            .next
            .take_if(|at| *at <= self.now)
            .is_some()
            && self.ending == Ending::No
        {
            self.actions.push(Action::Inspect(Inspect::Usual));
        }
        if self.phase == Phase::Exited {
            self.inspections
                .awaited_until
                .take_if(|until| *until <= self.now);
        }
    }

    /// A failure may have come with a fault that has not been seen yet, such as a full disk or a link that fell.
    pub(super) fn inspect_after_failure(&mut self) {
        if self.inspections.schedule.is_some()
            && !core::mem::replace(&mut self.inspections.has_failed_task, true)
        {
            (self.inspections.next, self.inspections.awaited_until) = (None, Some(self.now));
            self.actions.push(Action::Inspect(Inspect::AfterFailure));
        }
    }

    pub(super) fn inspected(&mut self, kind: Inspect, answer: Option<Answer>) {
        let Some(schedule) = self.inspections.schedule else {
            return;
        };
        let is_running = self.phase == Phase::Running && self.ending == Ending::No;
        self.inspections.next = is_running.then(|| schedule.next_after(self.now));
        if kind == Inspect::AfterFailure {
            self.inspections.awaited_until = None;
            let findings = answer.into_iter().flat_map(|answer| answer.findings);
            return findings.for_each(|finding| self.publish(When::End, finding));
        }
        let Some(answer) = answer.filter(|_| is_running) else {
            return;
        };
        let still = Duration::from_secs(answer.still_seconds);
        self.inspections.long_stillness = if schedule.is_long(still, self.now) {
            still
        } else {
            Duration::ZERO
        };
        (self.inspections.has_answered, self.inspections.carried) = (true, answer.carried);
        answer
            .findings
            .into_iter()
            .for_each(|finding| self.publish(When::Run, finding));
        self.kills.commands.retain(|(pid, _)| pid.is_none());
        self.kills.commands.extend(
            answer
                .commands
                .into_iter()
                .map(|(pid, command)| (Some(pid), command)),
        );
        for Suspicion {
            topic,
            value,
            finding,
        } in answer.suspicions
        {
            self.inspections.suspicions.insert(topic, finding);
            self.say(NodeEvent::Suspects(topic, value));
        }
        self.judge_stillness(still, answer.is_coupled, answer.has_a_waiting_srun);
    }

    fn judge_stillness(&mut self, still: Duration, is_coupled: bool, has_a_waiting_srun: bool) {
        // A person at a terminal may think for as long as they like.
        let is_watched = !self.is_interactive && !self.is_skipped(Id::StepStalled);
        let Some(limit) = self
            .step
            .policy
            .stall
            .filter(|limit| is_watched && still >= *limit)
        else {
            return;
        };
        let id = &self.step.origin;
        let message = format!(
            "step {id} has had no output, file I/O or network traffic for {}",
            span(limit)
        );
        let (cause, fix) = match has_a_waiting_srun {
            true => (
                "an srun inside this step waits for resources, which this step itself may hold",
                "give the inner srun --overlap, or start the outer program without srun",
            ),
            false => (
                "its processes may be waiting for each other; a hung MPI still uses all its CPU time",
                "look at a rank with gdb or py-spy, or cancel the step; if it is only computing, raise --preflight-stall",
            ),
        };
        let finding = Finding::warn(Id::StepStalled, Owner::Job, message)
            .cause(cause)
            .fix(fix)
            .audience(Audience::Everyone);
        self.inspections.stall = Some(
            finding
                .clone()
                .figure("seconds", still.as_secs())
                .figure("coupled", u32::from(is_coupled)),
        );
        let is_told = self.step.policy.mode >= Mode::Warn
            || self.step.policy.user_chose_stall
            || self.calls_for_the_end(&finding);
        self.say(NodeEvent::Stalled(Stall {
            finding: is_told.then_some(finding),
            still,
            limit,
            is_coupled,
        }));
    }

    pub(super) fn confirm_stall(&mut self, is_certain: bool) {
        let Some(stall) = self.inspections.stall.take() else {
            return;
        };
        if !core::mem::replace(&mut self.inspections.has_logged_a_stall, true) {
            self.log("finding", When::Run, &stall);
        }
        if is_certain && self.calls_for_the_end(&stall) {
            self.end_for(When::Run, &stall);
        }
    }

    pub(super) fn confirm_suspicion(&mut self, topic: Topic) {
        if let Some(finding) = self.inspections.suspicions.remove(&topic) {
            self.publish(When::Run, finding);
        }
    }

    pub(super) fn end_inspections(&mut self, peak: Option<(u64, Option<u64>)>) {
        let Some(schedule) = self.inspections.schedule else {
            return;
        };
        self.inspections.next = None;
        self.inspections.awaited_until = self
            .inspections
            .awaited_until
            .map(|_| self.now + schedule.wait_for_the_last());
        if self.step.policy.mode != Mode::Report {
            return;
        }
        let unseen = match self.inspections.has_answered {
            true => "no running program was seen to use MPI, NCCL, UCX or verbs between nodes",
            false => {
                "it is not known which network the step used: the step ended before it was inspected, or could not be inspected"
            }
        };
        let unseen = (self.step.nodes > 1)
            .then(|| Finding::skip(Id::TcpFallback, unseen).about(Subject::aspect("unseen")));
        let peak = peak.map(|(peak, limit)| {
            let limit = limit.map_or("with no limit".into(), |limit| {
                format!("of a limit of {}", Bytes(limit))
            });
            let message = format!(
                "the step's memory peaked at {}, file cache included, {limit}",
                Bytes(peak)
            );
            Finding::ok(Id::MemoryHeadroom, message)
                .about(Subject::aspect("peak"))
                .figure("peak", peak)
        });
        for finding in self
            .inspections
            .carried
            .take()
            .or(unseen)
            .into_iter()
            .chain(peak)
        {
            self.publish(When::End, finding);
        }
    }
}
