//! Which of the node's tasks failed first, and what is left to do when all have ended.

use super::events::{Call, PeakMemory, Verdict};
use super::state::{Ending, NodeStep, Phase, UnloggedFailure};
use crate::exit::{self, Exit, Status};
use crate::history::Entry;
use crate::whole::OUTLIVED;
use protocol::finding::{Finding, When};
use protocol::wire::{Failed, NodeEvent, Over};

impl NodeStep {
    pub(super) fn task_exited(&mut self, exit: &Exit) {
        self.exits.count += 1;
        if exit.is_leader && matches!(exit.status, Status::Signal(_)) {
            self.exits.leader_was_killed =
                exit.status.is_one_of(&["KILL", "TERM"]) && self.kills.total == 0;
        }
        if exit.status == Status::SUCCESS || self.start.verdict != Verdict::Start {
            return;
        }
        self.exits.failed += 1;
        if self.has_a_reason_to_fail() {
            return;
        }
        if exit.status.is_a_failure() {
            self.inspect_after_failure();
        }
        // One task that is killed may be news. A step that is told to stop, or loses its reader, is not.
        let is_news = exit.status.is_a_failure() || exit.status.is_one_of(&["KILL"]);
        // Slurm's own line says all about a single task, except how it crashed.
        let adds_to_it = self.step.tasks > 1 || exit.crash.is_some() || exit.may_lack_stack;
        if self.exits.failed == 1 && is_news && adds_to_it {
            self.first_failure(exit);
        }
    }

    fn has_a_reason_to_fail(&self) -> bool {
        self.history.explains_failures() || self.ending != Ending::No
    }

    fn first_failure(&mut self, exit: &Exit) {
        let has_crashed = exit.crash.is_some() || exit.status.is_a_crash();
        self.history.add(Entry::failure(has_crashed, self.now));
        // Only srun knows which node was first.
        let among = if self.step.nodes > 1 {
            " on this node"
        } else {
            ""
        };
        let for_the_log = exit::first_failure(&self.step, exit, among);
        let due = if has_crashed {
            self.now
        } else {
            self.now + OUTLIVED
        };
        self.exits.unlogged = Some(UnloggedFailure {
            finding: for_the_log.clone(),
            due,
        });
        self.log_failure_if_outlived();
        let finding = exit::first_failure(&self.step, exit, "");
        let ends_step = exit.status.is_a_failure() && self.calls_for_the_end(&finding);
        if self.is_for_the_user(&finding) {
            self.say(NodeEvent::Failed(Failed {
                finding,
                has_crashed,
                life: self.now,
            }));
        }
        if ends_step {
            self.end_for(When::End, &for_the_log);
        }
    }

    pub(super) fn log_failure_if_outlived(&mut self) {
        let Some(failure) = self
            .exits
            .unlogged
            .take_if(|failure| failure.due <= self.now)
        else {
            return;
        };
        if !self.has_a_reason_to_fail() {
            self.log("finding", When::End, &failure.finding);
            self.offer_comment("finding", &failure.finding);
        }
    }

    pub(super) fn all_exited(&mut self, peak: Option<PeakMemory>) {
        self.phase = Phase::Exited;
        self.exits.unlogged = None;
        self.log_total();
        self.end_inspections(peak);
        self.note_that_it_went_on();
        self.conclude_need();
        self.limit_the_wait_for_a_requeue();
        self.say(NodeEvent::Over(Over {
            failed_tasks: self.exits.failed,
            life: self.now,
            stillness: self.inspections.long_stillness,
        }));
        self.plan_the_last_calls();
    }

    fn plan_the_last_calls(&mut self) {
        let refused_alone = self.start.verdict == Verdict::RefusedAlone && self.step.nodes > 1;
        let another_node_was_quicker =
            self.exits.leader_was_killed && self.ending != Ending::KilledHere;
        if another_node_was_quicker {
            self.calls
                .planned
                .retain(|planned| planned.call != Call::EndStep || planned.failures > 0);
            if refused_alone {
                return;
            }
        }
        if let Some((id, owner)) = self.start.refusal {
            self.lose_srun();
            self.offer_comment("refused", &Finding::fail(id, owner, ""));
        }
        if refused_alone {
            self.plan(Call::EndStep, self.now);
        }
        // A comment fails once the job is over.
        self.hurry_calls(|call| *call != Call::EndStep);
    }
}
