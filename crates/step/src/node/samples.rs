//! When the memory counters are read: while the step is at its limit, or all the time if its need is measured.

use super::events::Action;
use super::state::{NodeStep, Phase};
use crate::memory::sample::Sample;
use crate::prelude::*;
use protocol::finding::{Finding, Id, When};
use protocol::memory::{Bound, Need};
use protocol::wire::NodeEvent;

const PAUSE: Duration = Duration::from_secs(5);

impl NodeStep {
    /// Whether it wants `Event::LimitTouched`.
    pub fn awaits_its_limit(&self) -> bool {
        let is_idle = self.samples.next.is_none() && !self.samples.has_thrashed;
        is_idle && self.phase == Phase::Running && !self.is_skipped(Id::MemoryThrashing)
    }

    /// Not at once: a kill may be under way, and the first read of a file takes memory.
    pub(super) fn limit_touched(&mut self) {
        if self.awaits_its_limit() {
            (self.samples.next, self.samples.thrashing) = (Some(self.now + PAUSE), Default::default());
        }
    }

    pub(super) fn sample_if_due(&mut self) {
        if self.samples.next.take_if(|at| *at <= self.now).is_some() {
            self.actions
                .push(Action::Sample { with_mappings: self.samples.thrashing.is_suspected(self.now) });
        }
    }

    pub(super) fn sampled(&mut self, sample: Sample) {
        let is_at_limit =
            core::mem::replace(&mut self.samples.limit_hits, sample.limit_hits) < sample.limit_hits;
        if !is_at_limit {
            self.samples.thrashing = Default::default();
        } else if let Some(finding) = self.samples.thrashing.add(&self.step, sample.step, self.now) {
            self.samples.has_thrashed = true;
            self.publish(When::Run, finding);
        }
        let pause = match self.step.policy.measures_usage {
            true => Some((self.now / 60).clamp(Duration::from_secs(1), PAUSE)),
            false => (is_at_limit && !self.samples.has_thrashed).then_some(PAUSE),
        };
        self.samples.meter.add(sample);
        self.samples.next = pause.map(|pause| self.now + pause);
    }

    /// A job that may have grown says at its end what to ask for next time.
    pub(super) fn was_restarted(&mut self) {
        let policy = &mut self.step.policy;
        if policy.oom_requeue.is_some() {
            (policy.logs_usage, policy.tells_usage) = (true, true);
        }
    }

    pub(super) fn tell_need(&mut self) {
        self.samples.next = None;
        let (step, samples) = (&self.step, &mut self.samples);
        let had_too_little = samples.has_thrashed || self.kills.total > 0;
        let own = samples.meter.need(step, samples.largest_process, had_too_little);
        let Some(need) = own.filter(|_| step.policy.logs_usage) else { return };
        let need = need.with(samples.of_others.take());
        self.log("usage", When::End, &for_the_log(&need, &self.subject_of_need()));
        if self.step.policy.tells_usage {
            self.say(NodeEvent::Needed(need));
        }
    }

    pub(super) fn subject_of_need(&self) -> String {
        let origin = &self.step.origin;
        if origin.step.is_batch() { format!("job {}", origin.job_name()) } else { format!("step {origin}") }
    }
}

fn for_the_log(need: &Need, subject: &str) -> Finding {
    let bound = ["exact", "at-most", "at-least", "too-little"][need.bound as usize];
    let finding = Finding::ok(Id::MemoryHeadroom, need.words(subject))
        .figure("needed", need.bytes)
        .figure("bound", bound)
        .figure("limit", need.limit);
    match need.bound {
        Bound::TooLittle => finding,
        _ => finding.figure("option", need.next.per.option()).figure("next", need.next.bytes),
    }
}
