//! The one way by which a finding is logged, told and acted on.

use super::events::{Action, Call};
use super::state::{Ending, MadeFinding, NodeStep};
use crate::history::{Entry, SAME_MOMENT};
use crate::prelude::*;
use protocol::finding::{Audience, Finding, Id, Level, Owner, When};
use protocol::policy::{Mode, shows};
use protocol::report::logfmt;
use protocol::wire::NodeEvent;

const MOST_FINDINGS: usize = 128;

impl NodeStep {
    pub(super) fn log(&mut self, event: &str, when: When, finding: &Finding) {
        let line = logfmt::line(event, when, &self.step.origin, finding);
        self.actions.push(Action::Log(line));
    }

    /// Logs a finding, tells it and acts on it. The log comes first, since printing can fail or wait.
    pub(super) fn publish(&mut self, when: When, finding: Finding) {
        let is_problem = finding.level.is_problem();
        let follows_our_end = is_problem && when == When::End && self.ending != Ending::No;
        if follows_our_end || self.has_made(&finding) || self.made.len() >= MOST_FINDINGS {
            return;
        }
        self.remember(&finding);

        let was_told = is_problem && self.was_told_before_the_start(&finding);
        if is_problem && !was_told {
            self.log("finding", when, &finding);
        }
        let is_failure = finding.level == Level::Fail;
        if is_failure && finding.owner == Owner::Node {
            self.check_health();
        }
        let ends_step = self.calls_for_the_end(&finding);
        if !was_told && (ends_step || self.is_for_the_user(&finding)) {
            self.say(NodeEvent::Finding(finding.clone()));
        }
        if ends_step {
            self.end_for(when, &finding);
        } else if is_failure && (when == When::End || finding.id == Id::GpuError) {
            self.offer_comment("finding", &finding);
        }
    }

    fn has_made(&self, finding: &Finding) -> bool {
        self.made.iter().any(|made| {
            made.id == finding.id && made.level == finding.level && made.subject == finding.subject
        })
    }

    fn remember(&mut self, finding: &Finding) {
        self.made.push(MadeFinding {
            id: finding.id,
            level: finding.level,
            subject: finding.subject.clone(),
        });
        self.history.add(Entry::of(finding, self.now));
    }

    fn was_told_before_the_start(&self, finding: &Finding) -> bool {
        let mut told = self.start.told.iter();
        told.any(|(id, level)| *id == finding.id && *level >= finding.level)
    }

    pub(super) fn check_health(&mut self) {
        if self.step.policy.runs_health_check {
            self.plan(Call::HealthCheck, self.now);
        }
    }

    pub(super) fn is_for_the_user(&self, finding: &Finding) -> bool {
        let mode = self.step.policy.mode;
        mode >= Mode::Warn && shows(mode, finding) && !self.is_skipped(finding.id)
    }

    pub(super) fn is_skipped(&self, id: Id) -> bool {
        self.step.policy.skips.contains(id) || self.step.origin.step.is_extern()
    }

    /// Says whether the step is to be ended for this finding. A doubtful finding never ends it.
    pub(super) fn calls_for_the_end(&self, finding: &Finding) -> bool {
        self.step.policy.ends_for.contains(finding.id)
            && !self.is_skipped(finding.id)
            && finding.level >= Level::Warn
            && matches!(finding.audience, Audience::ByLevel | Audience::Everyone)
            && self.ending == Ending::No
    }

    /// Ends the step on all its nodes, and records this finding as the reason.
    pub(super) fn end_for(&mut self, when: When, finding: &Finding) {
        self.ending = Ending::Planned;
        let without_figures = Finding {
            figures: Vec::new(),
            ..finding.clone()
        };
        self.log("ended", when, &without_figures);
        self.offer_comment("ended", finding);
        self.say(NodeEvent::Ends(finding.id));
        if self.step.nodes > 1 {
            // The other nodes get a moment to tell of the same finding.
            self.plan(Call::EndStep, self.now + SAME_MOMENT + self.step.turn());
        } else {
            self.kill_here();
        }
    }

    pub(super) fn kill_here(&mut self) {
        if self.ending != Ending::KilledHere {
            self.ending = Ending::KilledHere;
            self.actions.push(Action::KillLocal);
        }
    }
}
