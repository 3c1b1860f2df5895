//! The thread: it serves the hooks, sets the sources up, and ends the step when that is due.

use super::cgroup::Memory;
use super::context::Context;
use super::errands::{Errand, Setback};
use super::failures::Failures;
use super::gifts::Gift;
use super::kernel_news::KernelNews;
use super::link::Link;
use super::looks::Looks;
use super::oom_kills::Kills;
use super::questions;
use super::replies::Replies;
use super::requests::{Envelope, NODE_IS_AT_FAULT, Request};
use super::schedule::Schedule;
use super::shm::ShmWatch;
use super::sources::{Notice, Sources};
use super::step::Exit;
use super::stragglers::Stragglers;
use super::throttle::Throttle;
use super::used_nodes::UsedNodes;
use crate::finding::Finding;
use crate::gate::wire::News;
use crate::gate::{Board, NodeVerdict};
use crate::kernel_log::KernelLog;
use crate::policy::Mode;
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
            match self.sources.sleep(doorbell.as_fd(), self.context.errands.due(), &self.context) {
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
                self.context.node_is_at_fault |= tag == NODE_IS_AT_FAULT;
            }
            // First, so that the pid of a task that has long exited ties no kill to this step.
            for (request, done) in inbox.try_iter() {
                if !self.serve(request, done) {
                    return log::debug!("the watcher stops, since the step is over");
                }
            }
            self.sources.wake(&mut self.context);
            // After the user has been told why, since a call can block for a minute.
            self.run_errands();
            if self.last_hook.is_some() && !self.sources.are_busy(&self.context) {
                self.context.voice.close();
                self.context.directories = Default::default();
                let hook = self.last_hook.take();
                self.release(hook);
            }
        }
    }

    fn run_errands(&mut self) {
        let context = &mut self.context;
        for Setback { errand, words } in
            context.errands.run_due(&context.slurm, &context.shared, Instant::now())
        {
            context.complain(&words);
            if errand == Errand::EndStep {
                context.voice.say(News::Setback(format!(
                    "{words}; if the step keeps running, cancel it with scancel"
                )));
                context.kill_here();
            }
        }
        context.check_health_if_due();
    }

    /// While slurmctld is down, slurmstepd cannot end either, so there is time to try again.
    fn stop(&mut self, hook: Option<SyncSender<()>>) {
        self.context.step.policy.mode = self.context.step.policy.mode.min(Mode::Log);
        self.sources.tell(Notice::Stop, &mut self.context);
        self.call_to_end_now();
        self.run_errands();
        self.release(hook);
        while let Some(due) = self.context.errands.due() {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            self.run_errands();
        }
    }

    fn call_to_end_now(&mut self) {
        if self.context.errands.first_try_of(&Errand::EndStep).is_some() {
            self.context.errands.plan(Errand::EndStep, Instant::now());
        }
    }

    fn receive(&mut self, gift: Gift, fd: OwnedFd) {
        match (gift, self.context.step.token) {
            _ if !gift.is(&fd) => {
                self.context.complain(&format!("a task's descriptor is ignored, since it is not a {gift:?}"))
            }
            (Gift::Terminal, _) => self.context.voice.terminal = Some(fd),
            (Gift::Srun, Some(token)) => self.context.voice.link = Link::new(fd, token).ok(),
            (Gift::Question, _) => {
                // First, since a requeue ends this process.
                self.context.check_health_if_due();
                if let Err(error) = questions::serve(fd, |question| self.context.slurm.answer(question)) {
                    log::debug!("a task's question was not answered: {error}");
                }
            }
            (Gift::Srun | Gift::ShmCloses, _) => self.sources.offer(gift, fd),
            _ => self.context.directories.add(gift, fd),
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
                self.stop(done);
                return false;
            }
        }
        self.release(done);
        true
    }

    fn release(&self, hook: Option<SyncSender<()>>) {
        self.context.shared.is_away.store(false, Ordering::Release);
        if let Some(hook) = hook {
            let _ = hook.try_send(());
        }
    }

    fn arm(&mut self) {
        let context = &mut self.context;
        context.slurm.fault("watcher");
        let mut memory = match Memory::open(context.step.sets_oom_group) {
            Ok(memory) => memory,
            Err(why) => return context.go_unwatched(&why),
        };
        // The kernel makes a file's buffer at the first read, which must not wait for a kill.
        memory.await_room(Duration::ZERO);
        memory.shares_the_kernels_pids &= !context.slurm.fault("own-pids");
        if !context.slurm.fault("no-kmsg") {
            let pids = context
                .tasks
                .iter()
                .map(|task| task.pid)
                .filter(|_| memory.shares_the_kernels_pids)
                .collect();
            context.kernel_log = KernelLog::open(memory.step_cgroup(), pids)
                .inspect_err(|error| {
                    log::debug!("reports will name no process: the kernel's log cannot be opened: {error}")
                })
                .ok();
        }
        if memory.counts_the_tasks_kills() && !context.slurm.fault("old-kernel") {
            self.sources.add(Kills::new(&memory, &context.tasks));
        } else {
            context
                .go_unwatched("before Linux 5.2, the kernel does not count a task's OOM kills for its step");
        }
        self.sources.add(Failures::new());
        if let Some(throttle) = Throttle::arm(&memory, context) {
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
        let (context, mut used_nodes) = (&self.context, UsedNodes::default());
        let (step, is_fast) = (&context.step, context.slurm.fault("fast"));
        let schedule = Schedule { stall: step.policy.stall, is_fast };
        if step.origin.step.is_batch() && step.job_nodes.contains([',', '[']) && !step.in_heterogeneous_job {
            match UsedNodes::listen(step.origin.step.job, step.origin.uid, 4 * schedule.idle_after()) {
                Ok(listening) => used_nodes = listening,
                Err(error) => context.complain(&format!("idle nodes will not be noticed: {error}")),
            }
        }
        self.sources.add(KernelNews::default());
        self.sources.add(Looks::new(schedule, used_nodes));
        self.sources.add(Stragglers::default());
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
            // A stranger may get its pid.
            context
                .tasks
                .iter_mut()
                .filter(|known| known.local_id == local_id)
                .for_each(|known| known.pid = 0);
        }
        // Slurm takes the terminal's closing for the end of the output.
        if local_id == Board::LEADER && self.exited < context.step.local_tasks {
            context.voice.terminal = None;
        }
    }

    fn all_exited(&mut self) {
        let context = &mut self.context;
        self.sources.tell(Notice::AllExited, context);
        let refused_alone =
            context.board.verdict() == Some(NodeVerdict::RefusedAlone) && context.step.nodes > 1;
        let awaits_its_turn =
            context.errands.first_try_of(&Errand::EndStep).is_some_and(|at| at > Instant::now());
        if (refused_alone || awaits_its_turn) && self.leader_was_killed && !context.has_killed {
            log::debug!("the step is already being ended, so slurmctld is not called");
            return context.errands.cancel(&Errand::EndStep);
        }
        if let Some((id, owner)) = context.board.refusal() {
            context.voice.hang_up();
            context.note_cause("refused", &Finding::fail(id, owner, ""));
        }
        if refused_alone {
            context.errands.plan(Errand::EndStep, Instant::now());
        }
        context.errands.hurry_comment();
    }
}

#[cfg(test)]
mod tests;
