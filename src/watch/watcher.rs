//! The thread: it serves the hooks, sets the sources up, and ends the step when that is due.

use super::cgroup::Memory;
use super::context::Context;
use super::gifts::Gift;
use super::link::Link;
use super::looks::Looks;
use super::oom_kills::Kills;
use super::replies::Replies;
use super::requests::{Envelope, Request};
use super::schedule::Schedule;
use super::shm::ShmWatch;
use super::sources::{Notice, Sources};
use super::step::Exit;
use super::throttle::Throttle;
use super::used_nodes::{StepListener, UsedNodes};
use crate::gate::{Board, NodeVerdict};
use crate::kernel_log::KernelLog;
use crate::sys::Doorbell;
use nix::poll::PollFlags;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

pub struct Watcher {
    context: Context,
    sources: Sources,
    exited: u32,
    /// That is how a node learns, while it awaits its turn to end the step, that another has done so.
    leader_was_killed: bool,
    /// The hook of the last exit, which returns once the user has heard everything.
    last_hook: Option<SyncSender<()>>,
}

impl Watcher {
    pub fn new(context: Context) -> Self {
        let mut sources = Sources::default();
        sources.add(ShmWatch::default());
        sources.add(Replies);
        Self { context, sources, exited: 0, leader_was_killed: false, last_hook: None }
    }

    pub fn run(mut self, doorbell: &Doorbell, inbox: &Receiver<Envelope>) {
        loop {
            match self.sources.sleep(doorbell.as_fd(), self.context.ends_at, &self.context) {
                Ok(bell) if (bell - PollFlags::POLLIN).is_empty() => {}
                Ok(_) => {
                    return self
                        .context
                        .complain("the watcher stops, since the hooks can no longer reach it");
                }
                Err(error) => {
                    return self.context.complain(&format!("the watcher stops, since poll fails: {error}"));
                }
            }
            while let Some((tag, fd)) = doorbell.answer() {
                if let Some((gift, fd)) = Gift::from_tag(tag).zip(fd) {
                    self.receive(gift, fd);
                }
            }
            // First, so that the pid of a task that has long exited ties no kill to this step.
            for (request, done) in inbox.try_iter() {
                if !self.serve(request, done) {
                    return log::debug!("the watcher stops, since the step is over");
                }
            }
            self.sources.wake(&mut self.context);
            if self.last_hook.is_some() && !self.sources.are_busy(&self.context) {
                self.context.voice.close();
                let hook = self.last_hook.take();
                self.release(hook);
            }
            // After the user has heard why, since the call can block for a minute.
            if self.context.ends_at.is_some_and(|at| at <= Instant::now()) && self.last_hook.is_none() {
                self.end_step();
            }
        }
    }

    fn receive(&mut self, gift: Gift, fd: OwnedFd) {
        match (gift, self.context.step.token) {
            _ if !gift.is(&fd) => {
                self.context.complain(&format!("a task's descriptor is ignored, since it is no {gift:?}"))
            }
            (Gift::Terminal, _) => self.context.voice.terminal = Some(fd),
            (Gift::Srun, Some(token)) => self.context.voice.link = Link::new(fd, token).ok(),
            _ => self.sources.offer(gift, fd),
        }
    }

    /// Whether to go on.
    fn serve(&mut self, request: Request, done: Option<SyncSender<()>>) -> bool {
        match request {
            Request::Forked(task) => self.context.tasks.push(task),
            Request::Arm => self.arm(),
            Request::Exited { local_id, status } => {
                self.task_exited(local_id, status);
                if self.exited >= self.context.step.local_tasks {
                    self.all_exited();
                    self.last_hook = done;
                    return true;
                }
            }
            Request::Stop => {
                self.context.step.policy.mode = self.context.step.policy.mode.min(crate::policy::Mode::Log);
                self.sources.tell(Notice::Stop, &mut self.context);
                if self.context.ends_at.is_some() {
                    self.end_step();
                }
                self.release(done);
                return false;
            }
        }
        self.release(done);
        true
    }

    fn release(&self, hook: Option<SyncSender<()>>) {
        let will_call_slurm = self.context.ends_at.is_some_and(|at| at <= Instant::now());
        self.context.shared.is_away.store(will_call_slurm, Ordering::Release);
        if let Some(hook) = hook {
            let _ = hook.try_send(());
        }
    }

    fn arm(&mut self) {
        let context = &mut self.context;
        context.slurm.fault("watcher");
        let memory = match Memory::open(context.step.sets_oom_group) {
            Ok(memory) => memory,
            Err(why) => {
                context.board.note_unwatched();
                let step = context.step.origin.step;
                return context
                    .slurm
                    .log(&format!("preflight: the OOM watcher is off for step {step}: {why}"));
            }
        };
        // The kernel makes a file's buffer at the first read, which must not wait for a kill.
        memory.await_room(Duration::ZERO);
        if !context.slurm.fault("no-kmsg") {
            let pids = context.tasks.iter().map(|task| task.pid).collect();
            context.kernel_log = KernelLog::open(memory.step_cgroup(), pids)
                .inspect_err(|error| {
                    log::debug!("reports will name no process: the kernel's log cannot be opened: {error}")
                })
                .ok();
        }
        self.sources.add(Kills::new(&memory, &context.tasks));
        if let Some(throttle) = Throttle::arm(&memory) {
            self.sources.add(throttle);
        }
        context.memory = Some(memory);
        if context.step.policy.looks && !context.step.origin.step.is_extern() {
            self.arm_looks();
        }
        // Heap and stack that this thread has once had are not charged again at the worst moment.
        drop(std::hint::black_box(vec![1u8; 48 << 10]));
        std::hint::black_box([1u8; 32 << 10]);
    }

    fn arm_looks(&mut self) {
        let (context, used_nodes) = (&self.context, UsedNodes::default());
        let (step, is_fast) = (&context.step, context.slurm.fault("fast"));
        let schedule = Schedule { stall: step.policy.stall, is_fast };
        if step.origin.step.is_batch() && step.job_nodes.contains([',', '[']) && !step.in_heterogeneous_job {
            let closes_at = Instant::now() + 4 * schedule.idle_after();
            match StepListener::open(step.origin.step.job, used_nodes.clone(), closes_at) {
                Ok(listener) => self.sources.add(listener),
                Err(error) => context.complain(&format!("idle nodes will not be noticed: {error}")),
            }
        }
        self.sources.add(Looks::new(schedule, used_nodes));
    }

    fn task_exited(&mut self, local_id: u32, status: i32) {
        let context = &mut self.context;
        self.exited += 1;
        if local_id == Board::LEADER && libc::WIFSIGNALED(status) {
            self.leader_was_killed = matches!(libc::WTERMSIG(status), libc::SIGKILL | libc::SIGTERM);
        }
        if let Some(task) = context.tasks.iter().find(|task| task.local_id == local_id).copied() {
            let rank = task.rank.wrapping_add(context.board.rank_offset());
            self.sources.tell(Notice::TaskExited(Exit { task, rank, status }), context);
        }
        // Slurm takes the terminal's closing for the end of the output.
        if local_id == Board::LEADER && self.exited < context.step.local_tasks {
            context.voice.terminal = None;
        }
    }

    fn all_exited(&mut self) {
        let context = &mut self.context;
        self.sources.tell(Notice::AllExited, context);
        let now = Instant::now();
        let refused_alone =
            context.board.verdict() == Some(NodeVerdict::RefusedAlone) && context.step.nodes > 1;
        let awaits_its_turn = refused_alone || context.ends_at.is_some_and(|at| at > now);
        if awaits_its_turn && self.leader_was_killed {
            log::debug!("the step is already being ended, so slurmctld is not called");
            context.ends_at = None;
        } else if awaits_its_turn {
            context.ends_at = Some(now);
        }
    }

    fn end_step(&mut self) {
        let context = &mut self.context;
        context.ends_at = None;
        context.shared.is_away.store(true, Ordering::Release);
        if let Err(error) = context.slurm.end_step() {
            let step = context.step.origin.step;
            context
                .slurm
                .log(&format!("preflight: Slurm did not end step {step} on its other nodes: {error}"));
            context.kill_here();
        }
        context.shared.is_away.store(false, Ordering::Release);
    }
}

#[cfg(test)]
mod tests;
