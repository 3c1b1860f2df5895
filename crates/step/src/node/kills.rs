//! What follows from an OOM kill.

use super::events::Call;
use super::state::{Ending, KnownCommand, NodeStep, Storm};
use crate::history::Entry;
use crate::memory::advice;
use crate::memory::kill::Details;
use crate::memory::report::{self, Advice};
use crate::prelude::*;
use protocol::finding::{Finding, Id, Owner, When};
use protocol::policy::Mode;
use protocol::wire::{Kills, NodeEvent};

const REPORTS_PER_STORM: u32 = 3;
const STORM: Duration = Duration::from_secs(600);
/// The total of a storm must not wait for the end of a step that hangs.
const END_OF_STORM: Duration = Duration::from_secs(10);
const MOST_DOUBLINGS: u32 = 16;

impl NodeStep {
    /// Says whether the machine wants an `Event::Ceiling` before it hears of this kill.
    pub fn wants_ceiling_for(&self, details: &Details) -> bool {
        // With a requeue, the report has no fix, and the ceiling is needed only if that requeue is refused.
        advice::needs_the_ceiling(&self.step, details) && !self.leads_to_a_requeue(details)
    }

    pub(super) fn killed(&mut self, mut details: Details) {
        details.growth = self.kills.growth.steady();
        details.command = self.command_of(&details);
        self.history.add(Entry::kill(self.now));
        self.kills.total += details.kills;
        // The wait doubles with each total, so that a slow storm stays short in the log too.
        let doublings = self.kills.totals_logged.min(MOST_DOUBLINGS);
        self.kills.total_due = Some(self.now + END_OF_STORM * (1 << doublings));

        if self.add_to_storm() <= REPORTS_PER_STORM {
            self.report_kill(&details);
        } else {
            self.only_count_kill(&details);
        }
        self.consider_a_requeue(&details);
        if details.ends_step {
            self.end_after_group_kill();
        }
    }

    /// Returns the place of this kill in its storm, from 1 on.
    fn add_to_storm(&mut self) -> u32 {
        if let Some(storm) = &mut self.kills.storm
            && self.now <= storm.began + STORM
        {
            storm.kills_seen = storm.kills_seen.saturating_add(1);
            return storm.kills_seen;
        }
        self.kills.storm = Some(Storm {
            began: self.now,
            kills_seen: 1,
        });
        1
    }

    fn only_count_kill(&mut self, details: &Details) {
        self.kills.unreported += details.kills;
        self.say(NodeEvent::Kills(Kills {
            report: None,
            count: details.kills,
            outlook: None,
            ends_step: false,
        }));
    }

    fn end_after_group_kill(&mut self) {
        self.kill_here();
        // Slurm looks after the first exit, and then ends a plain step by itself.
        let slurm_will_end_it =
            self.step.slurm_has_option && !self.step.is_heterogeneous && self.exits.count == 0;
        if self.step.nodes > 1 && !slurm_will_end_it {
            self.plan(Call::EndStep, self.now);
        }
    }

    pub(super) fn expect_commands(&mut self, lines: Vec<String>) {
        let expected = lines
            .into_iter()
            .map(|line| KnownCommand { pid: None, line });
        self.kills.commands = expected.collect();
    }

    /// Returns how the victim was started, and whether that is certain.
    ///
    /// The victim is gone, so this comes from the last inspection, or from the only such command that is known.
    fn command_of(&self, details: &Details) -> Option<(String, bool)> {
        let victim = details.victim.as_ref()?;
        let has_its_name =
            |known: &&KnownCommand| known.line.split(' ').next() == Some(&victim.name);
        let alike = || self.kills.commands.iter().filter(has_its_name);
        if let Some(own) = alike().find(|known| known.pid == Some(victim.pid)) {
            return Some((own.line.clone(), true));
        }
        let first = alike().next()?;
        if alike().any(|other| other.line != first.line) {
            return None;
        }
        Some((first.line.clone(), false))
    }

    /// Warns of a step that exits with 0 after a kill, as `a | sort | b` does without pipefail.
    /// Slurm's own line does not say what that means.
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
        let mut kills = Kills {
            report: None,
            count: details.kills,
            outlook: None,
            // Slurm's own option does not end the others from a later component either.
            ends_step: details.ends_step && !self.step.is_later_job_component,
        };
        if self.tells_of_kill(&report, is_the_end) {
            kills.report = Some(report.clone());
        }
        // A person sees for themselves that their shell lives.
        if !is_the_end && !self.is_interactive {
            kills.outlook = Some(report::outlook(&self.step));
        }
        self.say(NodeEvent::Kills(kills));
        self.offer_comment("oom", &report);
        if is_asked_to_end {
            self.end_for(When::End, &report);
        }
    }

    fn tells_of_kill(&self, report: &Finding, is_the_end: bool) -> bool {
        // A kill that ends the step, or may requeue the job, is told in every mode.
        let has_consequences = is_the_end || self.step.policy.oom_requeue.is_some();
        self.is_for_the_user(report) || (has_consequences && !self.is_skipped(report.id))
    }

    /// Logs one line for the kills that have had no report.
    pub(super) fn log_total(&mut self) {
        self.kills.total_due = None;
        if self.kills.unreported == 0 {
            return;
        }
        let owner = self.kills.owner.unwrap_or(Owner::Job);
        let total = report::total(&self.step, owner, self.kills.unreported, self.kills.total);
        self.log("oom", When::End, &total);
        self.kills.unreported = 0;
        self.kills.totals_logged += 1;
    }
}
