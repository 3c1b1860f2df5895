//! Hands each event to the file that it concerns, and knows when something is due.

use super::deadline::Deadline;
use super::events::{Action, Event, Start};
use super::samples::SHORTEST_PAUSE;
use super::schedule::Schedule;
use super::srun::ONLY_MEMBER;
use super::state::{Ending, Held, Inspections, NodeStep, Phase, Samples};
use crate::facts::Step;
use crate::history::Moment;
use crate::prelude::*;
use crate::whole::{Input, Settings, WholeStep};

impl NodeStep {
    /// The step is inspected by `schedule`, if there is one.
    pub fn new(step: Step, schedule: Option<Schedule>) -> Self {
        let mut samples = Samples::default();
        if step.policy.measures_usage {
            samples.next = Some(SHORTEST_PAUSE);
        }
        let inspections = Inspections {
            schedule,
            next: schedule.map(|schedule| schedule.next_after(Moment::ZERO)),
            ..Inspections::default()
        };
        // What the node has to say is held back until it is known whether srun can be reached.
        let mut held = None;
        if step.invitation.is_some() && step.policy.reports_to_srun() {
            held = Some(Held::default());
        }
        Self {
            start: Start::default(),
            phase: Phase::Running,
            ending: Ending::No,
            is_interactive: step.origin.step.is_interactive(),
            history: Default::default(),
            made: Vec::new(),
            srun: None,
            held,
            alone: whole_step_of_one_node(&step),
            calls: Default::default(),
            exits: Default::default(),
            kills: Default::default(),
            requeuing: Default::default(),
            samples,
            inspections,
            now: Moment::ZERO,
            actions: Vec::new(),
            step,
        }
    }

    /// Returns the time at which the machine wants an `Event::Timer`.
    pub fn due(&self) -> Option<Moment> {
        let times = [
            self.srun_due(),
            self.alone.due(),
            self.exits.unlogged.as_ref().map(|failure| failure.due),
            self.requeue_due(),
            self.requeuing.awaits_another_step_until,
            self.samples.next,
            self.kills.total_due,
            self.inspections.next,
            self.finish_due(),
            self.call_due(),
        ];
        times.into_iter().flatten().min()
    }

    /// Takes an event, and returns what is to be done about it, in order.
    pub fn on(&mut self, event: Event, now: Moment) -> Vec<Action> {
        self.now = now;
        match event {
            Event::Decided(start) => {
                self.start = start;
                if !self.start.has_reached_srun {
                    self.say_what_was_held();
                }
            }
            Event::HasTerminal => self.is_interactive = true,
            Event::NodeIsAtFault => self.check_health(),
            Event::WasRestarted { killed_at } => self.was_restarted(killed_at),
            Event::AskedToRequeue(request) => {
                // The task asks only after it has tried srun.
                self.say_what_was_held();
                self.start_requeue_for_bad_nodes(request);
            }
            Event::Ceiling(ceiling) => self.step.ceiling = Some(ceiling),
            Event::SrunReached => {
                self.srun = Some(Default::default());
                self.say_what_was_held();
            }
            Event::Srun(reply) => self.hear_srun(reply),
            Event::SrunLost => self.lose_srun(),
            Event::Found(when, finding) => self.publish(when, finding),
            Event::OomKill(details) => self.killed(details),
            Event::ProcessMemory(bytes) => self.kills.growth.add(now, bytes),
            Event::LimitTouched => self.limit_touched(),
            Event::Sampled(sample, program) => self.sampled(sample, program.as_deref()),
            Event::OtherSteps(steps) => self.samples.other_steps = steps,
            Event::OtherStepRequeues => self.await_the_requeue_of_another_step(),
            Event::LargestProcess(bytes) => self.samples.largest_process = bytes,
            Event::Commands(commands) => self.expect_commands(commands),
            Event::Requeue(progress) => self.requeue_advanced(progress),
            Event::TaskExited(exit) => self.task_exited(&exit),
            Event::AllExited(peak) => self.all_exited(peak),
            Event::Inspected(kind, answer) => self.inspected(kind, answer),
            Event::Called(call, result) => self.called(&call, result),
            // The node asks for the fate either for a need that it has measured, or for its own `WholeStep`.
            // The answer is for a measured need if one is waiting, and otherwise for the node's own `WholeStep`.
            Event::Fate(fate) => match self.samples.untold_need.take() {
                Some(need) => self.tell_need(need, fate),
                None => self.tell_alone(Input::Fate(fate)),
            },
            Event::Timer => self.act_on_time(),
            Event::Stop => self.stop(),
        }
        core::mem::take(&mut self.actions)
    }

    pub(super) fn has_come(&self, due: Option<Moment>) -> bool {
        due.is_some_and(|due| due <= self.now)
    }

    fn act_on_time(&mut self) {
        self.lose_srun_if_it_is_late();
        if self.has_come(self.kills.total_due) {
            self.log_total();
        }
        self.log_failure_if_outlived();
        self.inspect_if_due();
        self.sample_if_due();
        self.advance_requeue_if_due();
        if self.has_come(self.alone.due()) {
            self.tell_alone(Input::Timer);
        }
        // Calls come after the user has been told why, since a call can block.
        let is_calling = self.call_if_due();
        if !is_calling && self.may_finish() {
            self.finish();
        }
    }

    fn finish_due(&self) -> Option<Moment> {
        if self.phase != Phase::Exited {
            return None;
        }
        if self.may_finish() {
            return Some(self.now);
        }
        self.inspections.awaited_until.map(Deadline::next_check)
    }

    fn may_finish(&self) -> bool {
        self.phase == Phase::Exited
            && self.srun_due().is_none()
            && self.inspections.awaited_until.is_none()
            && !self.requeuing.holds_the_last_exit()
    }

    fn finish(&mut self) {
        self.lose_srun();
        self.tell_alone(Input::Close);
        self.phase = Phase::Finished;
        self.actions.push(Action::Finish);
    }

    /// Drops all work except the calls to slurmctld, which become due at once. Waiting for them
    /// delays nothing, since slurmstepd cannot end while slurmctld is down.
    fn stop(&mut self) {
        self.log_total();
        self.phase = Phase::Finished;
        self.srun = None;
        self.held = None;
        self.exits.unlogged = None;
        self.requeuing.awaits_another_step_until = None;
        self.alone = WholeStep::default();
        self.inspections = Inspections::default();
        self.samples = Samples::default();
        self.hurry_calls(|_| true);
    }
}

/// Returns the `WholeStep` that speaks to the user if srun cannot be reached.
fn whole_step_of_one_node(step: &Step) -> WholeStep {
    let mut whole = WholeStep::new(Settings {
        step: step.origin.step_name(),
        ..Settings::default()
    });
    let joined = Input::Joined {
        key: ONLY_MEMBER,
        node: step.origin.node.clone(),
        local_tasks: step.local_tasks,
        step_tasks: step.tasks,
    };
    whole.on(joined, Moment::ZERO);
    whole
}
