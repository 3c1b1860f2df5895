//! The thread's loop. It sleeps in poll until a hook rings or the kernel has news.

use super::explain;
use super::kills::Kills;
use super::memory::Memory;
use super::requests::{Envelope, Gift, Request, Shared};
use super::shm::ShmWatch;
use super::step::{Slurm, Step, Task};
use super::throttle::Throttle;
use crate::finding::Finding;
use crate::gate::{Board, NodeVerdict};
use crate::report::{self, logfmt};
use crate::sys::{Doorbell, poll_timeout};
use nix::poll::{PollFd, PollFlags, poll};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// A job that churns file cache at its limit changes `memory.events` a hundred times a second.
/// After this many wake-ups in a row without a kill, the file is left alone for a moment between.
const FRUITLESS_WAKEUPS: u32 = 20;
const REST: Duration = Duration::from_millis(200);
/// The total of a storm must not wait for the end of a step that hangs.
const END_OF_STORM: Duration = Duration::from_secs(10);
/// The user's pipe may be full, and the step must still be ended.
const OUTPUT_PATIENCE: Duration = Duration::from_millis(500);

pub struct Watcher {
    step: Step,
    board: Board,
    slurm: Box<dyn Slurm>,
    shared: Arc<Shared>,
    tasks: Vec<Task>,
    exited: u32,
    kills: Option<Kills>,
    throttle: Option<Throttle>,
    terminal: Option<OwnedFd>,
    shm: Option<ShmWatch>,
    must_end: bool,
    /// That is how a refused task learns, while it awaits its turn, that the step is being ended.
    leader_was_killed: bool,
    fruitless: (u32, Instant),
    total_due: Option<Instant>,
    /// Doubles with each total, so that a slow storm stays short too.
    end_of_storm: Duration,
}

impl Watcher {
    pub fn new(step: Step, board: Board, slurm: Box<dyn Slurm>, shared: Arc<Shared>) -> Self {
        Self {
            step,
            board,
            slurm,
            shared,
            tasks: Vec::new(),
            exited: 0,
            kills: None,
            throttle: None,
            terminal: None,
            shm: None,
            must_end: false,
            leader_was_killed: false,
            fruitless: (0, Instant::now()),
            total_due: None,
            end_of_storm: END_OF_STORM,
        }
    }

    pub fn run(mut self, doorbell: &Doorbell, inbox: &mpsc::Receiver<Envelope>) {
        loop {
            let Some([has_events, has_pressure, has_closes]) = self.sleep(doorbell) else { return };
            // At once, while the kernel is still freeing the file.
            if has_closes && let Some(shm) = &mut self.shm {
                shm.file_was_closed();
            }
            while let Some((tag, fd)) = doorbell.answer() {
                self.receive(tag, fd);
            }
            // First, so that the pid of a task that has long exited ties no kill to this step.
            for (request, done) in inbox.try_iter() {
                let goes_on = self.serve(request);
                if !goes_on {
                    self.end_step_if_due();
                }
                self.shared.is_away.store(self.must_end, Ordering::Release);
                done.iter().for_each(|done| _ = done.try_send(()));
                if !goes_on {
                    return;
                }
            }
            if has_events && !self.look_for_kills() {
                let (streak, last) = self.fruitless;
                self.fruitless =
                    (if last.elapsed() < 2 * REST { streak.saturating_add(1) } else { 1 }, Instant::now());
            }
            if self.total_due.is_some_and(|due| due <= Instant::now()) {
                self.report_total();
            }
            if has_pressure {
                self.look_at_pressure();
            }
            self.end_step_if_due();
        }
    }

    /// Which of `memory.events`, `memory.pressure` and a close in /dev/shm woke us.
    fn sleep(&mut self, doorbell: &Doorbell) -> Option<[bool; 3]> {
        let rests_until = Some(self.fruitless.1 + REST)
            .filter(|until| self.fruitless.0 >= FRUITLESS_WAKEUPS && *until > Instant::now());
        let events =
            self.kills.as_ref().filter(|_| rests_until.is_none()).map(|kills| kills.memory.events.as_fd());
        let pressure = self.throttle.as_ref().map(|throttle| throttle.trigger.as_fd());
        let shm_rests_until = self.shm.as_ref().and_then(ShmWatch::rests_until);
        let closes =
            self.shm.as_ref().filter(|_| shm_rests_until.is_none()).and_then(|shm| shm.closes.as_ref());
        // The doorbell, asked for nothing, fills the places of the files that are not watched.
        let watch = |fd: Option<_>, flags| match fd {
            Some(fd) => PollFd::new(fd, flags),
            None => PollFd::new(doorbell.as_fd(), PollFlags::empty()),
        };
        let mut fds = [
            PollFd::new(doorbell.as_fd(), PollFlags::POLLIN),
            watch(events, PollFlags::POLLPRI),
            watch(pressure, PollFlags::POLLPRI),
            watch(closes.map(AsFd::as_fd), PollFlags::POLLIN),
        ];
        let due = [rests_until, shm_rests_until, self.total_due].into_iter().flatten().min();
        match poll(&mut fds, poll_timeout(due)) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(nix::Error::ENOMEM) => std::thread::sleep(REST),
            Err(error) => {
                log::debug!("the OOM watcher stops: {error}");
                return None;
            }
        }
        let [bell, events, pressure, closes] = fds.map(|fd| fd.revents().unwrap_or(PollFlags::empty()));
        if bell.intersects(PollFlags::POLLNVAL | PollFlags::POLLERR | PollFlags::POLLHUP) {
            log::debug!("the OOM watcher stops: the hooks can no longer reach it");
            return None;
        }
        // The kernel has dropped the trigger, with its cgroup.
        if pressure.intersects(PollFlags::POLLERR | PollFlags::POLLNVAL) {
            self.throttle = None;
        }
        Some([!events.is_empty(), !pressure.is_empty(), !closes.is_empty()])
    }

    fn receive(&mut self, tag: u8, fd: Option<OwnedFd>) {
        if tag == Gift::Terminal as u8 {
            self.terminal = fd.filter(|fd| fd.is_terminal());
        } else if tag == Gift::Shm as u8 {
            self.shm = fd.map(ShmWatch::new);
        } else if tag == Gift::ShmCloses as u8
            && let Some(shm) = &mut self.shm
        {
            shm.closes = fd;
        }
    }

    /// Whether to go on.
    fn serve(&mut self, request: Request) -> bool {
        match request {
            Request::Forked(task) => self.tasks.push(task),
            Request::Arm => self.arm(),
            Request::Exited { local_id, status } => self.task_exited(local_id, status),
            Request::Stop => {
                self.step.tells_user = false;
                self.look_for_kills();
                self.report_total();
                return false;
            }
        }
        true
    }

    fn arm(&mut self) {
        self.slurm.fault("watcher");
        match Memory::open(self.step.sets_oom_group) {
            Ok(memory) => {
                // The kernel makes a file's buffer at the first read, which must not wait for a kill.
                memory.await_room(Duration::ZERO);
                self.throttle = Throttle::arm(&memory);
                self.kills = Some(Kills::new(memory, &self.tasks, !self.slurm.fault("no-kmsg")));
                self.look_for_kills();
                // Heap and stack that this thread has once had are not charged again at the worst moment.
                drop(std::hint::black_box(vec![1u8; 48 << 10]));
                std::hint::black_box([1u8; 32 << 10]);
            }
            Err(why) => {
                self.board.note_unwatched();
                self.slurm.log(&format!(
                    "preflight: the OOM watcher is off for step {}: {why}",
                    self.step.origin.step
                ));
            }
        }
    }

    fn task_exited(&mut self, local_id: u32, status: i32) {
        self.exited += 1;
        if local_id == Board::LEADER && libc::WIFSIGNALED(status) {
            self.leader_was_killed = matches!(libc::WTERMSIG(status), libc::SIGKILL | libc::SIGTERM);
        }
        if status != 0 {
            self.look_for_kills();
        }
        if let Some(task) = self.tasks.iter().find(|task| task.local_id == local_id).copied() {
            self.kills.iter_mut().for_each(|kills| kills.forget_task(task.pid));
            let rank = task.rank.wrapping_add(self.board.rank_offset());
            if let Some(report) =
                self.shm.as_ref().and_then(|shm| shm.explain_exit(status, rank, self.step.origin.step))
            {
                self.shm = None;
                self.publish("finding", &report, false);
            }
        }
        if self.exited >= self.step.local_tasks {
            self.look_for_kills();
            self.report_total();
            self.shm = None;
            let refused_alone =
                self.board.verdict() == Some(NodeVerdict::RefusedAlone) && self.step.nodes > 1;
            if refused_alone && self.leader_was_killed {
                log::debug!("the refused step is already being ended, so slurmctld is not called");
            } else if refused_alone {
                self.must_end = true;
            }
        }
        // Slurm takes the terminal's closing for the end of the output.
        if local_id == Board::LEADER && self.terminal.is_some() {
            self.look_for_kills();
            self.terminal = None;
        }
    }

    /// Whether there was one.
    fn look_for_kills(&mut self) -> bool {
        let Some(kills) = &mut self.kills else { return false };
        let Some(accounts) = kills.collect(&self.tasks, self.board.rank_offset()) else { return false };
        let ends_step = kills.memory.is_group;
        for account in &accounts {
            self.publish("oom", &explain::kill(&self.step, account), ends_step);
        }
        // The kernel may go on to count the rest of the group, and that is no news.
        if ends_step && let Some(kills) = self.kills.take() {
            kills.memory.kill_all(!self.slurm.fault("no-cgroup-kill"));
            (self.shm, self.terminal, self.throttle) = (None, None, None);
            // Slurm looks after the first exit hook, and then ends a plain step by itself.
            let slurm_will = self.step.slurm_has_option
                && !self.step.is_heterogeneous
                && self.shared.exits.load(Ordering::SeqCst) == 0;
            self.must_end = self.step.nodes > 1 && !slurm_will;
        }
        (self.fruitless.0, self.total_due) = (0, Instant::now().checked_add(self.end_of_storm));
        true
    }

    fn report_total(&mut self) {
        self.total_due = None;
        if let Some((unreported, total)) = self.kills.as_mut().and_then(Kills::take_unreported) {
            self.publish("oom", &explain::total(&self.step, unreported, total), false);
            self.end_of_storm = self.end_of_storm.saturating_mul(2);
        }
    }

    fn look_at_pressure(&mut self) {
        let report = self
            .throttle
            .as_ref()
            .zip(self.kills.as_ref())
            .and_then(|(throttle, kills)| throttle.diagnose(&kills.memory, self.step.origin.step));
        if let Some(report) = report {
            self.throttle = None;
            self.publish("finding", &report, false);
        }
    }

    fn publish(&self, event: &str, report: &Finding, ends_step: bool) {
        let origin = &self.step.origin;
        let is_skipped = self.step.skips.contains(report.id);
        if (self.step.tells_user || ends_step) && !is_skipped && !origin.step.is_extern() {
            let (text, stderr) = (report::for_user(report, &origin.node), io::stderr());
            report::tell(self.terminal.as_ref().map_or(stderr.as_fd(), AsFd::as_fd), &text, OUTPUT_PATIENCE);
        }
        self.slurm.log(&logfmt::line(event, origin, report));
    }

    fn end_step_if_due(&mut self) {
        if std::mem::take(&mut self.must_end) {
            self.shared.is_away.store(true, Ordering::Release);
            if let Err(error) = self.slurm.end_step() {
                self.slurm.log(&format!(
                    "preflight: Slurm did not end step {} on its other nodes: {error}",
                    self.step.origin.step
                ));
            }
        }
    }
}
