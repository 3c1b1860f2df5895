//! Takes the events, and has the one way by which a finding is logged, told and acted on.

use super::events::{Action, Call, Event, Start};
use super::schedule::Schedule;
use super::state::{Ending, Held, Inspections, NodeStep, Phase, Samples};
use crate::facts::Step;
use crate::history::{Entry, Moment, SAME_MOMENT};
use crate::prelude::*;
use crate::whole::{Input, Settings, WholeStep};
use protocol::finding::{Audience, Finding, Id, Level, Owner, When};
use protocol::policy::{Mode, shows};
use protocol::report::logfmt;
use protocol::wire::NodeEvent;

const MOST_FINDINGS: usize = 128;

impl NodeStep {
    /// It inspects the step by `schedule`, if there is one.
    pub fn new(step: Step, schedule: Option<Schedule>) -> Self {
        let subject = format!("step {}", step.origin);
        let mut alone = WholeStep::new(Settings {
            subject,
            ..Settings::default()
        });
        let (node, local_tasks, step_tasks) =
            (step.origin.node.clone(), step.local_tasks, step.tasks);
        alone.on(
            Input::Joined {
                key: 0,
                node,
                local_tasks,
                step_tasks,
            },
            Moment::ZERO,
        );
        let next = schedule.map(|schedule| schedule.next_after(Moment::ZERO));
        let mut held = None;
        if step.is_invited && step.policy.reports_to_srun() {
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
            alone,
            calls: Default::default(),
            exits: Default::default(),
            kills: Default::default(),
            requeuing: Default::default(),
            samples: Samples {
                next: step.policy.measures_usage.then_some(Duration::from_secs(1)),
                ..Default::default()
            },
            inspections: Inspections {
                schedule,
                next,
                ..Default::default()
            },
            now: Moment::ZERO,
            actions: Vec::new(),
            step,
        }
    }

    /// When it wants an `Event::Timer`.
    pub fn due(&self) -> Option<Moment> {
        let times = [
            self.srun_due(),
            self.alone.due(),
            self.exits.unlogged.as_ref().map(|(_, at)| *at),
            self.requeue_due(),
            self.samples.next,
            self.kills.total_due,
            self.inspections.next,
            self.inspections
                .awaited_until
                .filter(|_| self.phase == Phase::Exited),
            self.may_finish().then_some(self.now),
        ];
        times
            .into_iter()
            .flatten()
            .chain(self.calls.planned.iter().filter_map(|planned| planned.at))
            .min()
    }

    pub fn on(&mut self, event: Event, now: Moment) -> Vec<Action> {
        self.now = now;
        match event {
            Event::Decided(start) => {
                self.start = start;
                self.say_what_was_held();
            }
            Event::HasTerminal => self.is_interactive = true,
            Event::NodeIsAtFault => self.check_health(),
            Event::WasRestarted { killed_at } => self.was_restarted(killed_at),
            Event::AskedToRequeue(request) => self.start_requeue_for_bad_nodes(request),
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
            Event::LargestProcess(bytes) => self.samples.largest_process = bytes,
            Event::Commands(commands) => {
                self.kills.commands = commands
                    .into_iter()
                    .map(|command| (None, command))
                    .collect()
            }
            Event::Requeue(progress) => self.requeue_advanced(progress),
            Event::TaskExited(exit) => self.task_exited(&exit),
            Event::AllExited(peak) => self.all_exited(peak),
            Event::Inspected(kind, answer) => self.inspected(kind, answer),
            Event::Called(call, result) => self.called(&call, result),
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
        if self.has_come(self.srun_due()) {
            self.lose_srun();
        }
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
        // After the user has been told why, since a call can block.
        if !self.call_if_due() && self.may_finish() {
            self.lose_srun();
            self.tell_alone(Input::Close);
            self.phase = Phase::Finished;
            self.actions.push(Action::Finish);
        }
    }

    fn may_finish(&self) -> bool {
        self.phase == Phase::Exited
            && self.srun_due().is_none()
            && self.inspections.awaited_until.is_none()
            && !self.requeuing.holds_the_last_exit()
    }

    /// Only calls are left after this. While slurmctld is down, slurmstepd cannot end either.
    fn stop(&mut self) {
        self.log_total();
        self.held = None;
        (self.phase, self.srun, self.exits.unlogged) = (Phase::Finished, None, None);
        (self.alone, self.inspections, self.samples) = Default::default();
        self.hurry_calls(|_| true);
    }

    pub(super) fn log(&mut self, event: &str, when: When, finding: &Finding) {
        self.actions.push(Action::Log(logfmt::line(
            event,
            when,
            &self.step.origin,
            finding,
        )));
    }

    /// The log comes first, since printing can fail or wait.
    pub(super) fn publish(&mut self, when: When, finding: Finding) {
        let (key, is_problem) = (
            (finding.id, finding.level, finding.subject.clone()),
            finding.level.is_problem(),
        );
        let follows_our_end = is_problem && when == When::End && self.ending != Ending::No;
        if follows_our_end || self.made.contains(&key) || self.made.len() >= MOST_FINDINGS {
            return;
        }
        self.made.push(key);
        self.history.add(Entry::of(&finding, self.now));
        let was_told = is_problem
            && self
                .start
                .told
                .iter()
                .any(|told| told.0 == finding.id && told.1 >= finding.level);
        if is_problem && !was_told {
            self.log("finding", when, &finding);
        }
        if finding.owner == Owner::Node && finding.level == Level::Fail {
            self.check_health();
        }
        let ends_step = self.calls_for_the_end(&finding);
        if !was_told && (ends_step || self.is_for_the_user(&finding)) {
            self.say(NodeEvent::Finding(finding.clone()));
        }
        if ends_step {
            self.end_for(when, &finding);
        } else if finding.level == Level::Fail && (when == When::End || finding.id == Id::GpuError)
        {
            self.offer_comment("finding", &finding);
        }
    }

    fn check_health(&mut self) {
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

    /// A doubtful finding never does.
    pub(super) fn calls_for_the_end(&self, finding: &Finding) -> bool {
        self.step.policy.ends_for.contains(finding.id)
            && !self.is_skipped(finding.id)
            && finding.level >= Level::Warn
            && matches!(finding.audience, Audience::ByLevel | Audience::Everyone)
            && self.ending == Ending::No
    }

    pub(super) fn end_for(&mut self, when: When, finding: &Finding) {
        self.ending = Ending::Planned;
        self.log(
            "ended",
            when,
            &Finding {
                figures: Vec::new(),
                ..finding.clone()
            },
        );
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
        if core::mem::replace(&mut self.ending, Ending::KilledHere) != Ending::KilledHere {
            self.actions.push(Action::KillLocal);
        }
    }
}
