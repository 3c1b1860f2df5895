//! Has the command inspect the running step, as the user. Root itself reads none of the user's processes.

use super::cgroup::{Memory, ROOM_TIMEOUT};
use super::directories::Directories;
use super::step_notes::StepNotes;
use crate::os::Keeper;
use crate::prepared::Prepared;
use crate::shared_page::Flag;
use crate::slurm::api::complain;
use nix::poll::PollFlags;
use protocol::command::Failure;
use protocol::finding::MIB;
use protocol::inspection::{Answer, LARGEST_ANSWER, Request, vet};
use protocol::policy::Mode;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use step::node::{Inspect, Schedule};

/// With less, judging a program could get something killed. Measuring progress takes far less.
const ROOM_TO_JUDGE: u64 = 32 * MIB;
const ROOM_FOR_PROGRESS: u64 = 4 * MIB;
/// Nobody waits for an inspection, so it can outlast a cold file system.
const LEAST_TIMEOUT: Duration = Duration::from_secs(10);
/// Far slower than any healthy one.
const SLOW: Duration = Duration::from_secs(1);
/// For one that was killed to be gone: before the step's end, and before it counts as stuck.
const TIME_TO_DIE: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(5)];
const STUCK: &str = "an inspection was killed but has not ended, so it may be stuck in the kernel. \
    No further inspection starts. If it is still there after the step has ended, Slurm may drain this node";

struct Running {
    kind: Inspect,
    keeper: Keeper,
    received: Vec<u8>,
    started: Instant,
    is_killed: bool,
    is_late: bool,
    /// When to kill it, and after that when to call it stuck.
    due: Option<Instant>,
}

impl Running {
    fn kill(&mut self) {
        if !std::mem::replace(&mut self.is_killed, true) {
            self.due = Some(Instant::now() + TIME_TO_DIE[1]);
            self.keeper.end();
        }
    }
}

pub struct Inspector {
    prepared: &'static Prepared,
    schedule: Schedule,
    running: Option<Running>,
    /// It starts when the running one is gone.
    waiting: Option<Inspect>,

    /// What one inspection leaves for the next. It is never read here.
    notes: String,
    /// The step's, at the last inspection.
    pub threads: Vec<i32>,
    pub has_seen_srun: bool,
    has_read_the_counters: bool,
    has_failed: bool,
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
        }
    }

    /// Whether `advance` will have its answer.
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
            self.waiting = Some(kind).filter(|_| after_failure && running.started.elapsed() < SLOW);
            self.waiting.inspect(|_| running.kill());
            return self.waiting.is_some();
        }
        // The kernel makes a file's buffer at the first read, and a kill may be under way right now.
        if !std::mem::replace(&mut self.has_read_the_counters, true) {
            memory.await_room(ROOM_TIMEOUT);
        }
        let room = memory.headroom().unwrap_or(u64::MAX);
        let wants_progress = self.prepared.step.policy.stall.is_some() && !after_failure;
        if room
            < if wants_progress {
                ROOM_FOR_PROGRESS
            } else {
                ROOM_TO_JUDGE
            }
        {
            log::debug!(
                "the step is not inspected this time, since the job is near its memory limit"
            );
            return false;
        }
        if room >= ROOM_TO_JUDGE && !after_failure {
            self.threads = memory.threads();
        }
        let request = Request {
            only_progress: room < ROOM_TO_JUDGE,
            after_failure,
            directories: directories
                .for_an_inspection()
                .map(|dir| Some(dir.filter(|_| after_failure)?.as_raw_fd())),
            ..self.request(memory, notes)
        };
        let input = serde_json::to_vec(&request).unwrap_or_default();
        match Keeper::start(
            &self.prepared.command,
            &input,
            request.directories,
            &self.prepared.user,
        ) {
            Ok(keeper) => {
                let (started, received) = (Instant::now(), Vec::new());
                let due = Some(started + self.timeout());
                self.running = Some(Running {
                    kind,
                    keeper,
                    received,
                    started,
                    is_killed: false,
                    is_late: false,
                    due,
                });
            }
            Err(failure) => self.note_failure(&failure),
        }
        self.running.is_some()
    }

    fn timeout(&self) -> Duration {
        self.prepared
            .step
            .policy
            .deadline
            .max(if self.schedule.is_fast {
                Duration::ZERO
            } else {
                LEAST_TIMEOUT
            })
    }

    fn request(&self, memory: &Memory, notes: Option<&mut StepNotes>) -> Request {
        let (step, age) = (
            &self.prepared.step,
            self.prepared.started.elapsed().unwrap_or_default(),
        );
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
            used_nodes: notes
                .filter(|_| {
                    age >= self.schedule.idle_after() && !self.prepared.in_heterogeneous_job
                })
                .and_then(StepNotes::take_used_nodes),
            notes: self.notes.clone(),
            ..Request::default()
        }
    }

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
            let room = (LARGEST_ANSWER - running.received.len()) as u64;
            let read = (&running.keeper.output)
                .take(room)
                .read_to_end(&mut running.received);
            running.is_late = read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
            if is_due || !running.is_late {
                running.kill();
            }
        } else if running.keeper.is_gone() {
            return self
                .running
                .take()
                .map(|running| (running.kind, self.answer_of(running)));
        } else if is_due {
            complain(self.prepared.step.origin.step, STUCK);
        }
        None
    }

    fn answer_of(
        &mut self,
        Running {
            kind,
            keeper,
            received,
            is_late,
            ..
        }: Running,
    ) -> Option<Answer> {
        let (mut answer, code) = (vet(&received), keeper.reap());
        match &mut answer {
            _ if self.waiting.is_some() => {}
            Some(answer) if kind == Inspect::Usual => {
                (self.notes, self.has_seen_srun) =
                    (std::mem::take(&mut answer.notes), answer.runs_srun);
                if self.schedule.is_fast {
                    complain(self.prepared.step.origin.step, "an inspection has answered");
                }
            }
            Some(_) => {}
            None if is_late => self.note_failure(&Failure::Late(self.timeout())),
            None if received.is_empty() => self.note_failure(&Failure::of_exit(code)),
            None => self.note_failure(&Failure::Unreadable),
        }
        answer
    }

    fn note_failure(&mut self, failure: &Failure) {
        let task_has_logged_it =
            failure.is_of_the_installation() && self.prepared.page.has(Flag::CommandIsUnusable);
        if !std::mem::replace(&mut self.has_failed, true) && !task_has_logged_it {
            let what = format!("inspecting the running step failed: the command {failure}");
            complain(self.prepared.step.origin.step, &what);
        }
    }

    /// Slurm cannot remove the step's cgroup while an inspection is in it.
    pub fn finish(&mut self) {
        let Some(mut running) = self.running.take() else {
            return;
        };
        running.kill();
        if sys::wait_for(
            running.keeper.control(),
            PollFlags::POLLIN,
            Instant::now() + TIME_TO_DIE[0],
        ) {
            running.keeper.reap();
        } else if running.due.is_some() && running.started.elapsed() > SLOW {
            complain(self.prepared.step.origin.step, STUCK);
        }
    }
}
