//! Carries out what the state machine decides.

use super::cgroup::{Memory, STEP};
use super::handle::{mailbox, release_hook};
use super::sampler::{self, Sampler};
use super::watcher::Watcher;
use crate::os::with_timeout;
use crate::questions::Answer;
use crate::slurm::{api, controller, fault, health};
use protocol::finding::text::printable;
use protocol::wire::{self, FATE_TIMEOUT, StepNote};
use std::io::{self, Write};
use std::time::Duration;
use step::node::{Action, Call, Event, Inspect};
use sys::job_socket;

/// For a call that can be done without. It must not keep the thread from an OOM kill for longer.
const SIDE_CALL_TIMEOUT: Duration = Duration::from_secs(3);
/// Slurm kills what a batch script has started as soon as its shell is dead.
const TIME_FOR_SRUNS_REPORT: Duration = Duration::from_secs(3);

impl Watcher {
    pub fn feed(&mut self, event: Event) {
        for action in self.node.on(event, self.started.elapsed()) {
            if let Some(answer) = self.carry_out(action) {
                self.feed(answer);
            }
        }
    }

    fn carry_out(&mut self, action: Action) -> Option<Event> {
        let job = self.prepared.step.origin.step.job;
        match action {
            Action::Print(text) => self.output.print(text),
            Action::Log(line) => api::log(&line),
            Action::Send(event) => {
                let frame = wire::encode(self.prepared.invitation?.token, &event);
                let (stream, _) = self.srun.as_mut()?;
                return frame
                    .is_none_or(|frame| stream.write_all(&frame).is_err())
                    .then_some(Event::SrunLost);
            }
            Action::HangUp => self.srun = None,
            Action::KillLocal => self
                .memory
                .as_ref()?
                .kill_all(!fault::point("no-cgroup-kill")),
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
                return Some(Event::Fate(
                    with_timeout(FATE_TIMEOUT, move || controller::fate(job)).unwrap_or_default(),
                ));
            }
            Action::Sample { with_mappings } => self.sample(with_mappings),
            Action::PassOn(report, subject) => {
                let line = format!("preflight: {}\n", printable(&report.need.words(&subject)));
                if self.prepared.step.origin.step.is_batch()
                    || !job_socket::tell_batch_step(job, &StepNote::Needed(report))
                {
                    self.output.print(line);
                }
            }
            Action::Finish => self.finish(),
        }
        None
    }

    pub fn sample(&mut self, with_mappings: bool) {
        // The connections of a job with many steps must not pile up.
        if let Some(notes) = &mut self.step_notes {
            notes.read();
        }
        // The mappings are wanted only when this sample may tell of thrashing.
        if with_mappings {
            self.learn_ceiling();
        }
        let Some(memory) = &self.memory else { return };
        let Some(mut sample) = self
            .sampler
            .get_or_insert_with(|| Sampler::open(memory))
            .read(memory)
        else {
            return;
        };
        let mut program = None;
        if with_mappings && let Some(largest) = sampler::largest_mapper(memory) {
            sample.step.mappings = largest.bytes;
            program = Some(largest.name);
        }
        self.feed(Event::Sampled(sample, program));
    }

    /// Returns the answer if there will be no other.
    pub fn inspect(&mut self, kind: Inspect) -> Option<Event> {
        let Some(memory) = &self.memory else {
            return Some(Event::Inspected(kind, None));
        };
        let is_under_way =
            self.inspector
                .start(kind, memory, &self.directories, self.step_notes.as_mut());
        if let Some(anon) = memory.levels[STEP].stat().anon {
            self.feed(Event::ProcessMemory(anon));
        }
        (!is_under_way).then_some(Event::Inspected(kind, None))
    }

    fn call(&mut self, call: &Call) -> io::Result<()> {
        let (prepared, id) = (self.prepared, self.prepared.step.origin.step);
        match call.clone() {
            Call::EndStep => Ok(controller::end_step(id, prepared.in_heterogeneous_job)?),
            Call::Comment(line) => Ok(with_timeout(SIDE_CALL_TIMEOUT, move || {
                controller::comment_once(id.job, &line)
            })??),
            Call::HealthCheck => {
                let outside = self.memory.as_ref().map(Memory::open_outside);
                let outside = outside.ok_or(io::Error::other("that needs cgroup v2"))??;
                match with_timeout(SIDE_CALL_TIMEOUT, move || {
                    health::run(&prepared.step.origin.node, &outside)
                })?? {
                    Some(program) => {
                        self.complain(&format!("this node is at fault, so {program} was started"))
                    }
                    None => log::debug!("the health check has run within the last minute"),
                }
                Ok(())
            }
        }
    }

    fn finish(&mut self) {
        self.inspector.finish();
        if let Some(memory) = self
            .memory
            .as_ref()
            .filter(|_| self.was_terminated && self.inspector.has_seen_srun)
        {
            memory.await_no_process(TIME_FOR_SRUNS_REPORT);
        }
        (
            self.output.terminal,
            self.directories,
            self.shm,
            self.step_notes,
        ) = Default::default();
        if std::mem::take(&mut self.holds_last_exit) {
            release_hook();
        }
    }
}
