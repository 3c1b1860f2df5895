//! Serves the requests of the hooks, and takes the descriptors of the node's first task.

use super::cgroup::Memory;
use super::handle::{Request, release_hook};
use super::kernel_log::KernelLog;
use super::oom_kills::KillReader;
use super::step_notes::StepNotes;
use super::throttle::Throttle;
use super::watcher::Watcher;
use crate::os::TaskFd;
use crate::questions::{self, Question};
use crate::shared_page::{Flag, SharedPage};
use crate::slurm::{api, fault};
use nix::sys::resource::{UsageWho, getrusage};
use protocol::finding::When;
use protocol::policy::Mode;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::time::Duration;
use step::exit::{Exit, Status};
use step::node::{Event, PeakMemory};

impl Watcher {
    /// Whether to go on.
    pub fn serve(&mut self, request: Request) -> bool {
        match request {
            Request::Forked(task) => self.tasks.push(task),
            Request::Arm => self.arm(),
            Request::Exited { local_id, status } => self.task_exited(local_id, status),
            Request::Stop => {
                self.stop();
                return false;
            }
        }
        if !self.holds_last_exit {
            release_hook();
        }
        true
    }

    pub fn receive(&mut self, kind: TaskFd, fd: OwnedFd) {
        match kind {
            _ if !kind.is(&fd) => self.complain(&format!(
                "a task's descriptor is ignored, since it is not a {kind:?}"
            )),
            TaskFd::Terminal => {
                self.output.terminal = Some(fd);
                self.feed(Event::HasTerminal);
            }
            TaskFd::Srun => {
                let stream = TcpStream::from(fd);
                if stream
                    .set_nonblocking(true)
                    .and(stream.set_nodelay(true))
                    .is_ok()
                {
                    self.srun = Some((stream, Vec::new()));
                    self.feed(Event::SrunReached);
                }
            }
            TaskFd::Question => match questions::receive(fd) {
                Ok((Question::WhyRequeued, asker)) => asker.answer(&self.why_requeued()),
                Ok((Question::Commands(commands), _)) => self.feed(Event::Commands(commands)),
                Ok((Question::Requeue(request), asker)) => {
                    self.asker = Some(asker);
                    self.feed(Event::AskedToRequeue(request));
                }
                Err(error) => log::debug!("a task's question cannot be read: {error}"),
            },
            TaskFd::ShmCloses => self.shm.listen(fd),
            _ => {
                let sender = self.tasks.first().map_or(0, |task| task.pid);
                self.directories
                    .add(kind, fd, sender, &self.prepared.in_use)
            }
        }
    }

    fn arm(&mut self) {
        fault::point("watcher");
        let step = &self.prepared.step;
        let go_unwatched = |why: &str| {
            self.prepared.page.set(Flag::Unwatched);
            api::log(&format!(
                "preflight: the OOM watcher is off for step {}: {why}",
                step.origin.step
            ));
        };
        // Before Slurm 24.11 we stand in for its option.
        let sets_group =
            step.policy.oom_kill_step && !step.slurm_has_option && !step.origin.step.is_extern();
        let mut memory = match self
            .prepared
            .cgroup
            .as_ref()
            .map_err(String::clone)
            .and_then(|at| Memory::open(at, sets_group))
        {
            Ok(memory) => memory,
            Err(why) => return go_unwatched(&why),
        };
        // The kernel makes a file's buffer at the first read, which must not wait for a kill.
        memory.await_room(Duration::ZERO);
        memory.shares_the_kernels_pids &= !fault::point("own-pids");
        if !fault::point("no-kmsg") {
            self.kernel_log = KernelLog::open(step.origin.step.job, &memory, &self.tasks)
                .inspect_err(|error| {
                    log::debug!(
                        "reports will name no process: the kernel's log cannot be opened: {error}"
                    )
                })
                .ok();
        }
        if memory.counts_the_tasks_kills() && !fault::point("old-kernel") {
            self.kills = Some(KillReader::new(&memory, &self.tasks));
        } else {
            go_unwatched(
                "before Linux 5.2, the kernel does not count a task's OOM kills for its step",
            );
        }
        self.throttle = Throttle::arm(&memory, step.origin.step);
        self.memory = Some(memory);
        let (policy, origin) = (&step.policy, &step.origin);
        if origin.step.is_batch()
            && (policy.measures_usage || step.job_has_other_nodes() && policy.inspects)
        {
            self.step_notes = StepNotes::start(origin.step.job, origin.uid)
                .inspect_err(|error| {
                    self.complain(&format!("the job's other steps will not be heard: {error}"))
                })
                .ok();
        }
        if policy.measures_usage {
            self.sample(false);
        }
        // Heap and stack that this thread has once had are not charged again at the worst moment.
        drop(std::hint::black_box(vec![1u8; 48 << 10]));
        std::hint::black_box([1u8; 32 << 10]);
    }

    fn task_exited(&mut self, local_id: u32, wait_status: i32) {
        let status = match libc::WIFSIGNALED(wait_status) {
            true => Status::Signal(libc::WTERMSIG(wait_status) as u8),
            false => Status::Code(libc::WEXITSTATUS(wait_status) as u8),
        };
        let (step, is_leader) = (&self.prepared.step, local_id == SharedPage::LEADER);
        self.exited += 1;
        self.was_terminated = status.is_one_of(&["TERM"]);
        self.read_verdict();
        if let Some(place) = self.tasks.iter().position(|task| task.local_id == local_id) {
            let (pid, rank) = (
                self.tasks[place].pid,
                self.tasks[place]
                    .rank
                    .wrapping_add(self.prepared.page.rank_offset()),
            );
            let mut exit = Exit {
                rank,
                is_leader,
                status,
                crash: None,
                may_lack_stack: false,
            };
            if let Some(report) = self.shm.explain(&exit, &self.directories, &step.origin) {
                self.feed(Event::Found(When::End, report));
            }
            if status != Status::SUCCESS || self.output.terminal.is_some() {
                self.read_kills();
                self.read_kernel_log(When::End);
            }
            if let Some(log) = &mut self.kernel_log {
                exit.crash = log.task_exited(pid).filter(|_| status.is_a_failure());
                exit.may_lack_stack =
                    status.is_one_of(&["SEGV"]) && log.has_a_fresh_unclaimed_overflow();
            }
            // A stranger may get its pid.
            self.tasks[place].pid = 0;
            self.feed(Event::TaskExited(exit));
        }
        if self.exited >= step.local_tasks {
            self.read_kills();
            if step.policy.measures_usage {
                self.sample(false);
                let kib = getrusage(UsageWho::RUSAGE_CHILDREN)
                    .map_or(0, |children| children.max_rss().unsigned_abs());
                self.feed(Event::LargestProcess(kib << 10));
                if let Some(notes) = self.step_notes.take() {
                    self.feed(Event::OtherSteps(notes.into_other_steps()));
                }
            }
            let memory = self
                .memory
                .as_ref()
                .filter(|_| step.policy.mode == Mode::Report);
            self.holds_last_exit = true;
            self.feed(Event::AllExited(memory.and_then(|memory| {
                Some(PeakMemory {
                    bytes: memory.peak()?,
                    limit: memory.limit(),
                })
            })));
        } else if is_leader {
            // Slurm takes the terminal's closing for the end of the output.
            self.output.terminal = None;
        }
    }

    /// Calls that fail are tried again after the hook has returned, for as long as slurmstepd lives.
    fn stop(&mut self) {
        self.read_kills();
        self.feed(Event::Stop);
        self.step_notes = None;
        self.inspector.finish();
        self.await_stage();
        while let Some(due) = self.node.due() {
            if let Some(pause) = due.checked_sub(self.started.elapsed()) {
                drop(super::handle::ReleaseAll);
                std::thread::sleep(pause);
            }
            self.feed(Event::Timer);
            self.await_stage();
        }
    }
}
