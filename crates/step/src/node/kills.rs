//! What follows from an OOM kill.

use super::events::Call;
use super::state::{Ending, NodeStep};
use crate::history::Entry;
use crate::memory::advice;
use crate::memory::kill::Details;
use crate::memory::report::{self, Advice};
use crate::prelude::*;
use protocol::finding::{Id, Owner, When};
use protocol::policy::Mode;
use protocol::wire::{Kills, NodeEvent};

const REPORTS_PER_STORM: u32 = 3;
const STORM: Duration = Duration::from_secs(600);
/// The total of a storm must not wait for the end of a step that hangs.
const END_OF_STORM: Duration = Duration::from_secs(10);

impl NodeStep {
    /// Whether it wants an `Event::Ceiling` before it hears of this kill.
    pub fn wants_ceiling_for(&self, details: &Details) -> bool {
        // With a requeue, the report has no fix, and the ceiling is needed only if that requeue is refused.
        advice::needs_the_ceiling(&self.step, details) && !self.leads_to_a_requeue(details)
    }

    pub(super) fn killed(&mut self, mut details: Details) {
        details.growth = self.kills.growth.steady();
        details.command = self.command_of(&details);
        let (ends_step, count, now) = (details.ends_step, details.kills, self.now);
        self.history.add(Entry::kill(now));
        self.kills.total += count;
        // It doubles with each total, so that a slow storm stays short too.
        self.kills.total_due = Some(now + END_OF_STORM * (1 << self.kills.totals_logged.min(16)));
        let (began, reports) = self
            .kills
            .storm
            .filter(|(began, _)| now <= *began + STORM)
            .unwrap_or((now, 0));
        self.kills.storm = Some((began, reports.saturating_add(1)));
        if reports < REPORTS_PER_STORM {
            self.report_kill(&details);
        } else {
            self.kills.unreported += count;
            self.say(NodeEvent::Kills(Kills {
                report: None,
                count,
                outlook: None,
                ends_step: false,
            }));
        }
        self.consider_a_requeue(&details);
        if ends_step {
            self.kill_here();
            // Slurm looks after the first exit, and then ends a plain step by itself.
            let slurm_will =
                self.step.slurm_has_option && !self.step.is_heterogeneous && self.exits.count == 0;
            if self.step.nodes > 1 && !slurm_will {
                self.plan(Call::EndStep, now);
            }
        }
    }

    /// The victim is gone, so this comes from the last inspection, or from the only such command that is known.
    fn command_of(&self, details: &Details) -> Option<(String, bool)> {
        let victim = details.victim.as_ref()?;
        let alike = || {
            self.kills
                .commands
                .iter()
                .filter(|(_, command)| command.split(' ').next() == Some(&victim.name))
        };
        if let Some((_, command)) = alike().find(|(pid, _)| *pid == Some(victim.pid)) {
            return Some((command.clone(), true));
        }
        let (_, first) = alike().next()?;
        alike()
            .all(|(_, other)| other == first)
            .then(|| (first.clone(), false))
    }

    /// As after `a | sort | b` without pipefail. Slurm's own line does not say what that means.
    pub(super) fn note_that_it_went_on(&mut self) {
        let is_a_success =
            self.exits.failed == 0 && self.ending == Ending::No && self.step.nodes == 1;
        let is_told = self.step.policy.mode >= Mode::Warn
            && !self.is_skipped(Id::OomKill)
            && !self.is_interactive;
        if self.kills.total > 0 && is_a_success && is_told && !self.requeuing.follows_a_kill() {
            let step = &self.step.origin;
            self.say(NodeEvent::Remark(format!(
                "after that kill, step {step} went on and exited with 0, so its results may be incomplete"
            )));
        }
    }

    /// A kill that ends the step is told in every mode.
    fn report_kill(&mut self, details: &Details) {
        let advice = if self.leads_to_a_requeue(details) {
            Advice::Withheld
        } else {
            Advice::Given
        };
        let report = report::kill(&self.step, details, advice);
        self.kills.owner = Some(report.owner);
        self.log("oom", When::End, &report);
        let is_asked_to_end = !details.ends_step && self.calls_for_the_end(&report);
        let is_the_end = details.ends_step || is_asked_to_end;
        let is_told = self.is_for_the_user(&report)
            || (is_the_end || self.step.policy.oom_requeue.is_some())
                && !self.is_skipped(report.id);
        self.say(NodeEvent::Kills(Kills {
            report: is_told.then(|| report.clone()),
            count: details.kills,
            // A person sees for themselves that their shell lives.
            outlook: (!is_the_end && !self.is_interactive).then(|| report::outlook(&self.step)),
            // As Slurm's own option does.
            ends_step: details.ends_step && !self.step.is_later_job_component,
        }));
        self.offer_comment("oom", &report);
        if is_asked_to_end {
            self.end_for(When::End, &report);
        }
    }

    pub(super) fn log_total(&mut self) {
        self.kills.total_due = None;
        if let unreported @ 1.. = core::mem::take(&mut self.kills.unreported) {
            let owner = self.kills.owner.unwrap_or(Owner::Job);
            self.log(
                "oom",
                When::End,
                &report::total(&self.step, owner, unreported, self.kills.total),
            );
            self.kills.totals_logged += 1;
        }
    }
}
