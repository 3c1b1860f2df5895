//! When the memory counters are read: while the step is at its limit, or all the time if its need is measured.

use super::events::{Action, Verdict};
use super::state::{NodeStep, Phase};
use crate::memory::meter::Run;
use crate::memory::sample::Sample;
use crate::memory::thrashing::Thrashing;
use crate::prelude::*;
use protocol::finding::{Finding, Id, When};
use protocol::memory::Need;
use protocol::report::StepName;
use protocol::wire::{JobFate, NodeEvent};

const PAUSE: Duration = Duration::from_secs(5);
pub(super) const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// While the need is measured, the pause grows as the step's age divided by this.
const PAUSES_IN_AN_AGE: u32 = 60;

impl NodeStep {
    /// Says whether the machine wants `Event::LimitTouched`.
    pub fn awaits_its_limit(&self) -> bool {
        let is_idle = self.samples.next.is_none() && !self.samples.has_thrashed;
        is_idle && self.phase == Phase::Running && !self.is_skipped(Id::MemoryThrashing)
    }

    /// The first sample waits, since a kill may be under way and the first read of a file takes memory.
    pub(super) fn limit_touched(&mut self) {
        if self.awaits_its_limit() {
            self.samples.next = Some(self.now + PAUSE);
            self.samples.thrashing = Thrashing::default();
        }
    }

    pub(super) fn sample_if_due(&mut self) {
        if !self.has_come(self.samples.next) {
            return;
        }
        self.samples.next = None;
        let with_mappings = self.samples.thrashing.is_suspected(self.now);
        self.actions.push(Action::Sample { with_mappings });
    }

    pub(super) fn sampled(&mut self, sample: Sample, program: Option<&str>) {
        let is_at_limit = sample.limit_hits > self.samples.limit_hits;
        self.samples.limit_hits = sample.limit_hits;
        if is_at_limit {
            self.look_for_thrashing(&sample, program);
        } else {
            self.samples.thrashing = Thrashing::default();
        }
        self.samples.meter.add(sample);

        self.samples.next = if self.step.policy.measures_usage {
            let pause = (self.now / PAUSES_IN_AN_AGE).clamp(SHORTEST_PAUSE, PAUSE);
            Some(self.now + pause)
        } else if is_at_limit && !self.samples.has_thrashed {
            Some(self.now + PAUSE)
        } else {
            None
        };
    }

    fn look_for_thrashing(&mut self, sample: &Sample, program: Option<&str>) {
        let thrashing = &mut self.samples.thrashing;
        if let Some(finding) = thrashing.add(&self.step, sample.step, program, self.now) {
            self.samples.has_thrashed = true;
            self.publish(When::Run, finding);
        }
    }

    /// A job that may have grown says at its end what to ask for next time.
    pub(super) fn was_restarted(&mut self, killed_at: u64) {
        self.samples.killed_at = killed_at;
        let policy = &mut self.step.policy;
        if policy.oom_requeue.is_some() {
            policy.logs_usage = true;
            policy.tells_usage = true;
        }
    }

    /// Works out the need once all tasks have ended.
    pub(super) fn conclude_need(&mut self) {
        self.samples.next = None;
        if !self.step.policy.logs_usage {
            return;
        }
        let run = self.how_the_run_went();
        let samples = &mut self.samples;
        let Some(mut need) = samples.meter.need(&self.step, samples.largest_process, run) else {
            return;
        };
        if !self.step.origin.step.is_batch() {
            self.tell_need(need, JobFate::Other);
            return;
        }
        need = core::mem::take(&mut self.samples.other_steps).added_to(need, &self.step);
        need.killed_at = self.samples.killed_at;
        // A script that traps the signal of a cancel or a time limit may still exit with 0.
        if self.step.policy.tells_usage && need.next_request().is_some() {
            self.samples.untold_need = Some(need);
            self.actions.push(Action::AskFate);
        } else {
            self.tell_need(need, JobFate::Other);
        }
    }

    fn how_the_run_went(&self) -> Run {
        if self.samples.has_thrashed || self.kills.total > 0 {
            Run::HadTooLittle
        } else if self.exits.failed > 0 || self.start.verdict != Verdict::Start {
            Run::Failed
        } else {
            Run::Succeeded
        }
    }

    pub(super) fn tell_need(&mut self, mut need: Need, fate: JobFate) {
        if fate != JobFate::Other {
            need.has_succeeded = false;
        }
        let finding = for_the_log(&need, &self.step.origin.step_name(), self.now);
        self.log("usage", When::End, &finding);
        // After a requeue, the last run tells what the job needs.
        if self.step.policy.tells_usage && !self.requeuing.follows_a_kill() {
            self.say(NodeEvent::Needed(need));
        }
    }
}

fn for_the_log(need: &Need, step: &StepName, life: Duration) -> Finding {
    let mut finding = Finding::ok(Id::MemoryHeadroom, need.words(step))
        .figure("needed", need.figure())
        .figure("bound", need.overall_bound().name())
        .figure("limit", need.limit)
        .figure("seconds", life.as_secs())
        .figure("succeeded", u64::from(need.has_succeeded));
    if let Some(next) = need.next_request() {
        finding.add_figure("option", next.per.option());
        finding.add_figure("next", next.bytes);
    }
    finding
}
