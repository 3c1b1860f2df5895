//! Has the command inspect the running step, as the user. Root itself reads none of the user's processes.

use super::cgroup::Memory;
use super::directories::Directories;
use super::step_notes::StepNotes;
use crate::os::Keeper;
use crate::prepared::Prepared;
use crate::slurm::api;
use nix::poll::PollFlags;
use protocol::command::Failure;
use protocol::inspection::{Answer, LARGEST_ANSWER, Request, Usage};
use protocol::policy::Mode;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use step::node::{Inspect, Schedule};
use step::signs::complaints;
use step::signs::inspections::{self, Depth, SLOW, STUCK_AFTER, WAIT_AT_THE_END};
use step::signs::room::ROOM_TIMEOUT;
use step::signs::vetting::vet;

/// An inspection whose process has not been reaped yet.
struct Running {
    kind: Inspect,
    keeper: Keeper,
    received: Vec<u8>,
    started: Instant,
    is_killed: bool,
    is_late: bool,
    /// This is when to kill it, and after that when to call it stuck.
    due: Option<Instant>,
}

impl Running {
    fn kill(&mut self) {
        if self.is_killed {
            return;
        }
        self.is_killed = true;
        self.due = Some(Instant::now() + STUCK_AFTER);
        self.keeper.end();
    }

    /// Reads what has arrived. The inspection counts as late for as long as more may come.
    fn receive(&mut self) {
        let room = (LARGEST_ANSWER - self.received.len()) as u64;
        let read = (&self.keeper.output)
            .take(room)
            .read_to_end(&mut self.received);
        self.is_late = read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    }
}

/// Runs one inspection at a time, and never waits for it.
pub struct Inspector {
    prepared: &'static Prepared,
    schedule: Schedule,
    running: Option<Running>,
    /// It starts when the running one is gone.
    waiting: Option<Inspect>,
    /// One inspection leaves these for the next. They are never read here.
    notes: String,
    /// The step had these threads at the last inspection.
    pub threads: Vec<i32>,
    pub has_seen_srun: bool,
    has_read_the_counters: bool,
    has_failed: bool,
    pub task_found_the_command_unusable: bool,
}

impl Inspector {
    pub fn new(prepared: &'static Prepared, schedule: Schedule) -> Self {
        Self {
            prepared,
            schedule,
            running: None,
            waiting: None,
            notes: String::new(),
            threads: Vec::new(),
            has_seen_srun: false,
            has_read_the_counters: false,
            has_failed: false,
            task_found_the_command_unusable: false,
        }
    }

    /// Starts an inspection, and returns whether `advance` will have its answer.
    pub fn start(
        &mut self,
        kind: Inspect,
        memory: &Memory,
        directories: &Directories,
        notes: Option<&mut StepNotes>,
    ) -> bool {
        let after_failure = kind == Inspect::AfterFailure;
        if after_failure && self.has_failed {
            return false;
        }
        if let Some(running) = &mut self.running {
            if !inspections::replaces_a_running_one(kind, running.started.elapsed()) {
                self.waiting = None;
                return false;
            }
            running.kill();
            self.waiting = Some(kind);
            return true;
        }
        let Some(depth) = self.affordable_depth(kind, memory) else {
            log::debug!(
                "the step is not inspected this time, since the job is near its memory limit"
            );
            return false;
        };
        let only_progress = matches!(depth, Depth::OnlyProgress);
        if !only_progress && !after_failure {
            self.threads = memory.threads();
        }
        let mut request = self.request(memory, notes);
        request.only_progress = only_progress;
        request.after_failure = after_failure;
        if after_failure {
            request.directories = directories
                .for_an_inspection()
                .map(|dir| Some(dir?.as_raw_fd()));
        }
        if let Err(failure) = self.launch(kind, &request) {
            self.note_failure(&failure);
            return false;
        }
        true
    }

    fn affordable_depth(&mut self, kind: Inspect, memory: &Memory) -> Option<Depth> {
        // The kernel makes a file's buffer at the first read, and a kill may be under way right now.
        if !self.has_read_the_counters {
            self.has_read_the_counters = true;
            memory.await_room(ROOM_TIMEOUT);
        }
        inspections::depth(kind, memory.headroom(), &self.prepared.step.policy)
    }

    fn launch(&mut self, kind: Inspect, request: &Request) -> Result<(), Failure> {
        let prepared = self.prepared;
        let input = serde_json::to_vec(request).unwrap_or_default();
        let keeper = Keeper::start(
            &prepared.command,
            &input,
            request.directories,
            &prepared.user,
        )?;
        let started = Instant::now();
        self.running = Some(Running {
            kind,
            keeper,
            received: Vec::new(),
            started,
            is_killed: false,
            is_late: false,
            due: Some(started + self.timeout()),
        });
        Ok(())
    }

    fn timeout(&self) -> Duration {
        inspections::timeout(&self.prepared.step.policy, self.schedule)
    }

    /// Returns the nodes that the job's steps have used, once it is old enough to be judged by them.
    fn used_nodes(&self, notes: Option<&mut StepNotes>) -> Option<Usage> {
        let age = self.prepared.started.elapsed().unwrap_or_default();
        if age < self.schedule.idle_after() || self.prepared.in_heterogeneous_job {
            return None;
        }
        notes?.take_used_nodes()
    }

    fn request(&self, memory: &Memory, notes: Option<&mut StepNotes>) -> Request {
        let step = &self.prepared.step;
        Request {
            cgroup: memory.step_dir(),
            node: step.origin.node.clone(),
            job_nodes: self.prepared.job_nodes.clone(),
            nodes: step.nodes,
            tasks: step.tasks,
            local_tasks: step.local_tasks,
            is_shell: step.origin.step.is_shell(),
            needs: step.policy.needs.clone(),
            skips: step.policy.skips.clone(),
            wants_carrier: step.policy.mode == Mode::Report,
            watches_for_stall: step.policy.stall.is_some(),
            is_fast: self.schedule.is_fast,
            used_nodes: self.used_nodes(notes),
            notes: self.notes.clone(),
            ..Request::default()
        }
    }

    /// Returns the descriptor that becomes readable when `advance` has something to do.
    pub fn interest(&self) -> Option<BorrowedFd<'_>> {
        let running = self.running.as_ref()?;
        Some(if running.is_killed {
            running.keeper.control()
        } else {
            running.keeper.output.as_fd()
        })
    }

    pub fn due(&self) -> Option<Instant> {
        self.running.as_ref()?.due
    }

    pub fn take_waiting(&mut self) -> Option<Inspect> {
        self.waiting.take()
    }

    /// Returns the inspection and its answer once its process is gone.
    pub fn advance(&mut self) -> Option<(Inspect, Option<Answer>)> {
        let running = self.running.as_mut()?;
        let is_due = running.due.take_if(|due| *due <= Instant::now()).is_some();
        if !running.is_killed {
            running.receive();
            if is_due || !running.is_late {
                running.kill();
            }
            return None;
        }
        if !running.keeper.is_gone() {
            if is_due {
                self.complain(complaints::INSPECTION_IS_STUCK);
            }
            return None;
        }
        let ended = self.running.take()?;
        Some((ended.kind, self.answer_of(ended)))
    }

    fn answer_of(&mut self, ended: Running) -> Option<Answer> {
        let answer = serde_json::from_slice(&ended.received).ok().map(vet);
        let code = ended.keeper.reap();
        // An inspection that was killed to make way for another has not failed.
        if self.waiting.is_some() {
            return answer;
        }
        let Some(mut answer) = answer else {
            let failure = if ended.is_late {
                Failure::Late(self.timeout())
            } else if ended.received.is_empty() {
                Failure::of_exit(code)
            } else {
                Failure::Unreadable
            };
            self.note_failure(&failure);
            return None;
        };
        if ended.kind == Inspect::Usual {
            self.notes = std::mem::take(&mut answer.notes);
            self.has_seen_srun = answer.runs_srun;
            if self.schedule.is_fast {
                self.complain(complaints::INSPECTION_HAS_ANSWERED);
            }
        }
        Some(answer)
    }

    /// Only the first failure is logged.
    fn note_failure(&mut self, failure: &Failure) {
        if self.has_failed {
            return;
        }
        self.has_failed = true;
        let task_has_logged_it =
            failure.is_of_the_installation() && self.task_found_the_command_unusable;
        if !task_has_logged_it {
            self.complain(&complaints::inspection_failed(failure));
        }
    }

    fn complain(&self, what: &str) {
        api::complain(self.prepared.step.origin.step, what);
    }

    /// Ends a running inspection, since Slurm cannot remove the step's cgroup while one is in it.
    pub fn finish(&mut self) {
        let Some(mut running) = self.running.take() else {
            return;
        };
        running.kill();
        let until = Instant::now() + WAIT_AT_THE_END;
        if sys::wait_for(running.keeper.control(), PollFlags::POLLIN, until) {
            running.keeper.reap();
        } else if running.due.is_some() && running.started.elapsed() > SLOW {
            self.complain(complaints::INSPECTION_IS_STUCK);
        }
    }
}
