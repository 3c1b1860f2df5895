//! Carries out what the state machine decides.

use super::cgroup::STEP;
use super::directories::Directories;
use super::handle::{mailbox, release_hook};
use super::sampler::{self, Sampler};
use super::shm::ShmWatch;
use super::watcher::Watcher;
use crate::os::with_timeout;
use crate::questions::Answer;
use crate::slurm::{api, controller, fault, health};
use protocol::memory::StepNeed;
use protocol::wire::{self, FATE_TIMEOUT, NodeEvent, StepNote};
use std::io::{self, Write};
use std::time::Duration;
use step::memory::sample::Sample;
use step::node::{Action, Call, Event, Inspect};
use step::signs::complaints;
use sys::job_socket;

/// This is for a call that can be done without, which must not keep the thread from an OOM kill for longer.
const SIDE_CALL_TIMEOUT: Duration = Duration::from_secs(3);
/// Slurm kills what a batch script has started as soon as its shell is dead.
const TIME_FOR_SRUNS_REPORT: Duration = Duration::from_secs(3);

impl Watcher {
    /// Gives an event to the state machine, and carries out all that follows from it.
    pub fn feed(&mut self, event: Event) {
        for action in self.node.on(event, self.started.elapsed()) {
            if let Some(answer) = self.carry_out(action) {
                self.feed(answer);
            }
        }
    }

    /// Returns the event that answers the action, if there is one at once.
    fn carry_out(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::Print(text) => self.output.print(text),
            Action::Log(line) => api::log(&line),
            Action::Send(event) => return self.send_to_srun(&event),
            Action::HangUp => self.srun = None,
            Action::KillLocal => self.kill_step(),
            Action::Inspect(kind) => return self.inspect(kind),
            Action::Call(call) => {
                mailbox().call = Some(call.clone());
                let result = self.call(&call).map_err(|error| error.to_string());
                mailbox().call = None;
                return Some(Event::Called(call, result));
            }
            Action::Requeue(stage) => self.start_stage(stage),
            Action::AnswerTask { is_requeued } => self.asker.take()?.answer(&Answer {
                must_not_start: is_requeued,
                ..Answer::default()
            }),
            Action::AskFate => {
                let job = self.prepared.step.origin.step.job;
                let fate = with_timeout(FATE_TIMEOUT, move || controller::fate(job));
                return Some(Event::Fate(fate.unwrap_or_default()));
            }
            Action::Sample { with_mappings } => {
                if with_mappings {
                    self.sample_with_mappings();
                } else {
                    self.sample();
                }
            }
            Action::PassOn(report) => self.pass_on(report),
            Action::Finish => self.finish(),
        }
        None
    }

    /// Returns `Event::SrunLost` if the event could not be sent.
    fn send_to_srun(&mut self, event: &NodeEvent) -> Option<Event> {
        let frame = wire::encode(self.prepared.step.invitation?.token, event);
        let (stream, _) = self.srun.as_mut()?;
        if let Some(frame) = frame
            && stream.write_all(&frame).is_ok()
        {
            return None;
        }
        Some(Event::SrunLost)
    }

    fn kill_step(&self) {
        let Some(memory) = &self.memory else {
            return;
        };
        if fault::point("no-cgroup-kill") || !memory.kill_at_once() {
            memory.kill_one_by_one();
        }
    }

    fn pass_on(&mut self, report: StepNeed) {
        let step = &self.prepared.step;
        let id = step.origin.step;
        let text = protocol::report::need(&report.need, &step.origin.step_name());
        let is_wanted_here = report.need.is_for_the_step;
        let is_passed_on =
            !id.is_batch() && job_socket::tell_batch_step(id.job, &StepNote::Needed(report));
        if is_wanted_here || !is_passed_on {
            self.output.print(step.for_its_reader(text));
        }
    }

    pub fn sample(&mut self) {
        self.read_step_notes();
        if let Some(sample) = self.read_sample() {
            self.feed(Event::Sampled(sample, None));
        }
    }

    /// The mappings are wanted only when this sample may tell of thrashing, whose advice needs the ceiling.
    fn sample_with_mappings(&mut self) {
        self.read_step_notes();
        self.learn_ceiling();
        let Some(mut sample) = self.read_sample() else {
            return;
        };
        let mut program = None;
        if let Some(largest) = self.memory.as_ref().and_then(sampler::largest_mapper) {
            sample.step.mappings = largest.bytes;
            program = Some(largest.name);
        }
        self.feed(Event::Sampled(sample, program));
    }

    /// The connections of a job with many steps must not pile up, so each sample takes them in.
    fn read_step_notes(&mut self) {
        if let Some(notes) = &mut self.step_notes {
            notes.read();
        }
    }

    fn read_sample(&mut self) -> Option<Sample> {
        let memory = self.memory.as_ref()?;
        let sampler = self.sampler.get_or_insert_with(|| Sampler::open(memory));
        sampler.read(memory)
    }

    /// Starts an inspection. If none can be started, it returns the empty answer at once.
    pub fn inspect(&mut self, kind: Inspect) -> Option<Event> {
        let Some(memory) = &self.memory else {
            return Some(Event::Inspected(kind, None));
        };
        let notes = self.step_notes.as_mut();
        let is_under_way = self.inspector.start(kind, memory, &self.directories, notes);
        if let Some(anon) = memory.levels[STEP].stat().anon {
            self.feed(Event::ProcessMemory(anon));
        }
        if is_under_way {
            return None;
        }
        Some(Event::Inspected(kind, None))
    }

    fn call(&self, call: &Call) -> io::Result<()> {
        let id = self.prepared.step.origin.step;
        match call.clone() {
            Call::EndStep => controller::end_step(id, self.prepared.in_heterogeneous_job)?,
            Call::Comment(line) => {
                let comment = move || controller::comment_once(id.job, &line);
                with_timeout(SIDE_CALL_TIMEOUT, comment)??;
            }
            Call::HealthCheck => self.start_health_check()?,
        }
        Ok(())
    }

    fn start_health_check(&self) -> io::Result<()> {
        let Some(memory) = &self.memory else {
            return Err(io::Error::other(complaints::NEEDS_CGROUP_V2));
        };
        let outside = memory.open_outside()?;
        let prepared = self.prepared;
        let run = move || health::run(&prepared.step.origin.node, &outside);
        match with_timeout(SIDE_CALL_TIMEOUT, run)?? {
            Some(program) => self.complain(&complaints::health_check_was_started(&program)),
            None => log::debug!("the health check has run within the last minute"),
        }
        Ok(())
    }

    /// Closes what the tasks have handed over, and lets the hook of the last exit return.
    fn finish(&mut self) {
        self.inspector.finish();
        if self.was_terminated
            && self.inspector.has_seen_srun
            && let Some(memory) = &self.memory
        {
            memory.await_no_process(TIME_FOR_SRUNS_REPORT);
        }
        self.output.terminal = None;
        self.directories = Directories::default();
        self.shm = ShmWatch::default();
        self.step_notes = None;
        if self.holds_last_exit {
            self.holds_last_exit = false;
            release_hook();
        }
    }
}
