//! When a requeue is planned, announced and carried out, and what the user hears of it.

use super::deadline::Deadline;
use super::events::Action;
use super::state::{Attempt, Ending, NodeStep, Phase, Requeuing};
use crate::history::Moment;
use crate::memory::advice::{self, Fix};
use crate::memory::kill::Details;
use crate::prelude::*;
use crate::requeue::{Delay, NoRequeue, Plan, Progress, Reason, Stage, would_help};
use protocol::finding::When;
use protocol::finding::text::printable;
use protocol::policy::RequeueRequest;
use protocol::wire::NodeEvent;

/// A task or the last exit waits this long for a requeue. Their own time limits are a little longer.
const LONGEST_WAIT: Duration = Duration::from_secs(25);
/// These are the seconds between one try and the next. The last pause is repeated.
const PAUSES: [u64; 6] = [2, 5, 10, 10, 20, 30];

impl Requeuing {
    /// Says whether the job is being requeued for a kill, or has been.
    pub(super) fn follows_a_kill(&self) -> bool {
        self.kill.is_some()
    }

    /// The job may end with the last exit, and a job that has ended is not requeued.
    pub(super) fn holds_the_last_exit(&self) -> bool {
        self.has_a_live_attempt() || self.awaits_another_step_until.is_some()
    }

    fn has_a_live_attempt(&self) -> bool {
        self.attempt
            .as_ref()
            .is_some_and(|attempt| !matches!(attempt.stage, Stage::Withdraw(_)))
    }
}

impl NodeStep {
    pub(super) fn leads_to_a_requeue(&self, details: &Details) -> bool {
        if self.step.policy.oom_requeue.is_none() || would_help(&self.step, details).is_err() {
            return false;
        }
        !self.requeuing.has_tried_for_memory || self.requeuing.follows_a_kill()
    }

    pub(super) fn consider_a_requeue(&mut self, details: &Details) {
        if self.step.policy.oom_requeue.is_none() || self.requeuing.has_tried_for_memory {
            return;
        }
        match would_help(&self.step, details) {
            Ok(()) => {
                self.requeuing.has_tried_for_memory = true;
                self.requeuing.kill = Some(details.clone());
                self.say(NodeEvent::WantsRequeue);
            }
            Err(why) => self.explain_once(&why),
        }
    }

    fn explain_once(&mut self, why: &NoRequeue) {
        if self.requeuing.has_explained_a_kill {
            return;
        }
        self.requeuing.has_explained_a_kill = true;
        let line = self.log_refusal(why);
        self.say(NodeEvent::Remark(line));
    }

    /// srun has chosen this node. `turn` is how long to wait if other nodes may have been chosen too.
    pub(super) fn start_requeue_for_memory(&mut self, turn: Duration) {
        let Some(kill) = &self.requeuing.kill else {
            return;
        };
        let argument = kill.size_argument().map(|argument| argument.bytes);
        self.begin(
            Stage::Plan(Reason::TooLittleMemory { argument }),
            self.now + turn,
        );
    }

    pub(super) fn start_requeue_for_bad_nodes(&mut self, request: RequeueRequest) {
        if self.step.policy.requeue.is_none() || self.requeuing.attempt.is_some() {
            self.actions.push(Action::AnswerTask { is_requeued: false });
            return;
        }
        self.requeuing.task_waits = true;
        self.begin(Stage::Plan(Reason::BadNodes(request)), self.now);
    }

    /// Open MPI's mpirun ends when it loses a rank, and does not wait for that rank's node.
    /// srun ends with mpirun, so nobody is left to say when the requeue is done.
    pub(super) fn await_the_requeue_of_another_step(&mut self) {
        self.requeuing.awaits_another_step_until = Some(self.now + LONGEST_WAIT);
    }

    fn begin(&mut self, stage: Stage, at: Moment) {
        if self.requeuing.attempt.is_some() {
            return;
        }
        let attempt = Attempt {
            stage,
            next_try: Some(at),
            failures: 0,
            is_suspended: false,
            give_up_at: None,
        };
        self.requeuing.attempt = Some(attempt);
        self.limit_the_wait_for_a_requeue();
    }

    /// Starts the clock, if a task or the last exit now waits for the outcome.
    pub(super) fn limit_the_wait_for_a_requeue(&mut self) {
        let is_awaited = self.phase == Phase::Exited || self.requeuing.task_waits;
        if !is_awaited || !self.requeuing.has_a_live_attempt() {
            return;
        }
        if let Some(attempt) = &mut self.requeuing.attempt {
            let deadline = Deadline::after(LONGEST_WAIT, self.now);
            attempt.give_up_at.get_or_insert(deadline);
            if attempt.failures > 0 && attempt.next_try.is_some() {
                attempt.next_try = Some(self.now);
            }
        }
    }

    pub(super) fn requeue_due(&self) -> Option<Moment> {
        let give_up_at = self.requeuing.attempt.as_ref()?.give_up_at;
        [
            self.next_try_of_requeue(),
            give_up_at.map(Deadline::next_check),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn next_try_of_requeue(&self) -> Option<Moment> {
        let attempt = self.requeuing.attempt.as_ref()?;
        // The requeue ends srun, which must first have printed all that it was told.
        if matches!(attempt.stage, Stage::CarryOut(_)) && self.srun_due().is_some() {
            return None;
        }
        attempt.next_try
    }

    pub(super) fn advance_requeue_if_due(&mut self) {
        if self.has_come(self.requeuing.awaits_another_step_until) {
            self.requeuing.awaits_another_step_until = None;
        }
        if let Some(attempt) = &mut self.requeuing.attempt
            && let Some(deadline) = &mut attempt.give_up_at
            && deadline.check(self.now)
        {
            self.give_up_requeue();
        }
        if self.has_come(self.next_try_of_requeue())
            && let Some(attempt) = &mut self.requeuing.attempt
        {
            attempt.next_try = None;
            self.actions.push(Action::Requeue(attempt.stage.clone()));
        }
    }

    fn give_up_requeue(&mut self) {
        let Some(attempt) = self.requeuing.attempt.take() else {
            return;
        };
        let is_changing_the_job =
            attempt.next_try.is_none() && matches!(attempt.stage, Stage::CarryOut(_));
        if attempt.is_suspended && !is_changing_the_job {
            self.not_requeued(&NoRequeue::Suspended);
            return;
        }
        let Stage::CarryOut(plan) = attempt.stage else {
            self.not_requeued(&NoRequeue::NoAnswer);
            return;
        };
        // The requeue may have happened, and then the change must still follow.
        let stage = Stage::Withdraw(plan);
        self.requeuing.attempt = Some(Attempt {
            stage,
            failures: 0,
            give_up_at: None,
            ..attempt
        });
        let job = self.step.origin.job_name();
        self.tell_of_no_requeue(format!(
            "slurmctld does not answer, so job {job} may end without a requeue"
        ));
    }

    pub(super) fn requeue_advanced(&mut self, progress: Progress) {
        // Without an attempt, this answer has come too late.
        let Some(attempt) = self.requeuing.attempt.take() else {
            return;
        };
        match (progress, &attempt.stage) {
            (Progress::Planned(plan), _) => self.announce(*plan, attempt),
            (Progress::Postponed(delay), _) => self.postpone(&delay, attempt),
            (Progress::Requeued, Stage::CarryOut(plan) | Stage::Withdraw(plan)) => {
                self.requeued(plan)
            }
            (Progress::RequeuedUnchanged(words), Stage::CarryOut(plan) | Stage::Withdraw(plan)) => {
                self.requeued(plan);
                self.tell_that_it_is_unchanged(&words);
            }
            // The user has already heard that there may be no requeue.
            (Progress::NotRequeued(_), Stage::Withdraw(_)) => {}
            (Progress::NotRequeued(why), _) => self.not_requeued(&why),
            (
                Progress::AlreadyRequeued | Progress::Requeued | Progress::RequeuedUnchanged(_),
                _,
            ) => self.answer_task(true),
        }
    }

    fn tell_that_it_is_unchanged(&mut self, words: &str) {
        let job = self.step.origin.job_name();
        let line = format!("job {job} is requeued, but could not be changed: {words}");
        self.actions.push(Action::Log(format!("preflight: {line}")));
        self.say(NodeEvent::Remark(line));
    }

    fn announce(&mut self, plan: Plan, attempt: Attempt) {
        self.say(NodeEvent::Requeuing(plan.announcement()));
        let stage = Stage::CarryOut(plan);
        self.requeuing.attempt = Some(Attempt {
            stage,
            next_try: Some(self.now),
            is_suspended: false,
            ..attempt
        });
    }

    fn postpone(&mut self, delay: &Delay, mut attempt: Attempt) {
        let is_suspended = *delay == Delay::Suspended;
        if is_suspended && !attempt.is_suspended && attempt.give_up_at.is_none() {
            let job = self.step.origin.job_name();
            self.say(NodeEvent::Remark(format!(
                "job {job} is suspended, so its requeue waits until it is resumed"
            )));
        }
        if let Delay::NoAnswer(words) = delay
            && attempt.failures == 0
        {
            self.complain(&format!(
                "slurmctld did not requeue the job ({words}); trying again"
            ));
        }
        if matches!(attempt.stage, Stage::Withdraw(_)) && attempt.failures >= PAUSES.len() {
            return;
        }
        // While something waits, there is no time for long pauses.
        let place = if attempt.give_up_at.is_some() {
            0
        } else {
            attempt.failures.min(PAUSES.len() - 1)
        };
        attempt.next_try = Some(self.now + Duration::from_secs(PAUSES[place]));
        attempt.failures += 1;
        attempt.is_suspended = is_suspended;
        self.requeuing.attempt = Some(attempt);
    }

    fn requeued(&mut self, plan: &Plan) {
        let when = if self.requeuing.has_tried_for_memory {
            When::End
        } else {
            When::Start
        };
        self.log("requeued", when, &plan.finding);
        // Slurm now ends the tasks, and that is no news.
        if self.ending == Ending::No {
            self.ending = Ending::Planned;
        }
        self.answer_task(true);
    }

    fn not_requeued(&mut self, why: &NoRequeue) {
        let line = self.log_refusal(why);
        let Some(kill) = self.requeuing.kill.take() else {
            self.tell_of_no_requeue(line);
            return;
        };
        let fix = if why.rules_out_more_memory() {
            Fix::plain(advice::NO_MORE_TO_BE_HAD)
        } else {
            advice::after_a_kill(&self.step, &kill)
        };
        let advice = Some(fix.as_a_finding());
        self.say(NodeEvent::NotRequeued { line, advice });
    }

    fn tell_of_no_requeue(&mut self, line: String) {
        let kill = self.requeuing.kill.take();
        let advice = kill.map(|kill| advice::after_a_kill(&self.step, &kill).as_a_finding());
        self.say(NodeEvent::NotRequeued { line, advice });
        self.answer_task(false);
    }

    /// Logs why there is no requeue, and returns the same line for the user.
    fn log_refusal(&mut self, why: &NoRequeue) -> String {
        let line = why.line(&self.step.origin.job_name());
        self.actions
            .push(Action::Log(format!("preflight: {}", printable(&line))));
        line
    }

    fn answer_task(&mut self, is_requeued: bool) {
        if self.requeuing.task_waits {
            self.requeuing.task_waits = false;
            self.actions.push(Action::AnswerTask { is_requeued });
        }
    }
}
