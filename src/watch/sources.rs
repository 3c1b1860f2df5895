//! The event loop. It turns what is ready into events, and no source may block.

use super::cgroup::JOB;
use super::handle::{NODE_IS_AT_FAULT, ReleaseAll, mailbox};
use super::watcher::Watcher;
use crate::os::{FdChannel, Limiter, TaskFd};
use nix::poll::{PollFd, PollFlags, poll};
use protocol::finding::When;
use protocol::wire::{self, Frame};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use step::node::Event;

const FRAMES_IN_A_ROW: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Source {
    ShmCloses,
    Srun,
    MemoryEvents,
    JobLimit,
    MemoryPressure,
    KernelLog,
    Inspection,
}

/// Each with the milliseconds between two useless wake-ups, once there have been many.
const SOURCES: [(Source, u64); 7] = [
    (Source::ShmCloses, 5),
    (Source::Srun, 20),
    // A job that churns file cache at its limit changes that file a hundred times a second.
    (Source::MemoryEvents, 200),
    (Source::JobLimit, 200),
    (Source::MemoryPressure, 200),
    (Source::KernelLog, 200),
    (Source::Inspection, 200),
];

impl Watcher {
    pub fn run(mut self, channel: &FdChannel) {
        let _at_the_end = ReleaseAll;
        let mut limiters =
            SOURCES.map(|(_, pause)| Limiter::new(Duration::from_millis(pause), self.started));
        loop {
            let ready = match self.sleep(channel, &limiters) {
                Ok(ready) => ready,
                Err(error) => {
                    return self.complain(&format!("the watcher stops, since poll fails: {error}"));
                }
            };
            self.read_channel(channel);
            self.read_stage();
            // First, so that the pid of a task that has long exited ties no kill to this step.
            while let Some(request) = { mailbox().requests.pop_front() } {
                if !self.serve(request) {
                    return;
                }
            }
            for (((source, _), limiter), ready) in SOURCES.into_iter().zip(&mut limiters).zip(ready)
            {
                let now = Instant::now();
                let is_due = source == Source::Inspection
                    && self.inspector.due().is_some_and(|due| due <= now);
                match (!ready.is_empty() || is_due).then(|| self.wake(source, ready)) {
                    Some(true) => limiter.reset(now),
                    Some(false) => limiter.woke_in_vain(now),
                    None => {}
                }
            }
            self.feed(Event::Timer);
        }
    }

    fn sleep(
        &self,
        channel: &FdChannel,
        limiters: &[Limiter],
    ) -> nix::Result<[PollFlags; SOURCES.len()]> {
        let (now, mut fds) = (Instant::now(), Vec::with_capacity(SOURCES.len() + 1));
        let mut due = [
            self.node.due().map(|due| self.started + due),
            self.inspector.due(),
        ]
        .into_iter()
        .flatten()
        .min();
        for ((source, _), limiter) in SOURCES.into_iter().zip(limiters) {
            let rests_until = limiter.rests_until(now);
            due = due.into_iter().chain(rests_until).min();
            // The channel, asked for nothing, fills the place of a source that is not watched.
            let interest = self.interest(source).filter(|_| rests_until.is_none());
            let (fd, flags) = interest.unwrap_or((channel.as_fd(), PollFlags::empty()));
            fds.push(PollFd::new(fd, flags));
        }
        fds.push(PollFd::new(channel.as_fd(), PollFlags::POLLIN));
        match poll(&mut fds, sys::poll_timeout(due)) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(nix::Error::ENOMEM) => std::thread::sleep(Duration::from_millis(200)),
            Err(error) => return Err(error),
        }
        let state = |index: usize| fds[index].revents().unwrap_or(PollFlags::empty());
        if !(state(SOURCES.len()) - PollFlags::POLLIN).is_empty() {
            return Err(nix::Error::EBADF);
        }
        Ok(std::array::from_fn(state))
    }

    fn interest(&self, source: Source) -> Option<(BorrowedFd<'_>, PollFlags)> {
        // With `watch=off`, only a GPU's error is worth a wake-up.
        let follows_log = self.prepared.step.policy.inspects || self.prepared.page.has_gpus();
        Some(match source {
            Source::ShmCloses => (self.shm.closes.as_ref()?.as_fd(), PollFlags::POLLIN),
            Source::Srun => (self.srun.as_ref()?.0.as_fd(), PollFlags::POLLIN),
            Source::MemoryEvents => (
                self.kills
                    .as_ref()
                    .and(self.memory.as_ref())?
                    .events
                    .as_fd(),
                PollFlags::POLLPRI,
            ),
            Source::JobLimit => {
                let memory = self
                    .memory
                    .as_ref()
                    .filter(|_| self.node.awaits_its_limit())?;
                (
                    memory.levels[JOB].local_events.as_ref()?.as_fd(),
                    PollFlags::POLLPRI,
                )
            }
            Source::MemoryPressure => (self.throttle.as_ref()?.trigger.as_fd(), PollFlags::POLLPRI),
            Source::KernelLog => (
                self.kernel_log.as_ref().filter(|_| follows_log)?.as_fd(),
                PollFlags::POLLIN,
            ),
            Source::Inspection => (self.inspector.interest()?, PollFlags::POLLIN),
        })
    }

    /// Whether that was of use.
    fn wake(&mut self, source: Source, ready: PollFlags) -> bool {
        match source {
            Source::ShmCloses => self.shm.note_close(&self.directories),
            // Whatever the user's srun sends, it gets only so much of root's time.
            Source::Srun => self.read_srun(),
            Source::MemoryEvents => {
                let has_kills = self.read_kills();
                // A file that has never been read counts as changed.
                if self
                    .memory
                    .as_ref()
                    .is_some_and(|memory| memory.limit_touches() > 0)
                {
                    self.feed(Event::LimitTouched);
                }
                return has_kills;
            }
            Source::JobLimit => self.feed(Event::LimitTouched),
            Source::MemoryPressure => self.read_pressure(ready),
            Source::KernelLog => return self.read_kernel_log(When::Run),
            Source::Inspection => return self.read_inspection(),
        }
        false
    }

    fn read_channel(&mut self, channel: &FdChannel) {
        while let Some((tag, fd)) = channel.receive() {
            if let Some((kind, fd)) = TaskFd::from_tag(tag).zip(fd) {
                self.receive(kind, fd);
            } else if tag == NODE_IS_AT_FAULT {
                // At once, since a requeue may follow, which ends this process.
                self.feed(Event::NodeIsAtFault);
                self.feed(Event::Timer);
            }
        }
        super::gpus::identify(self.prepared.page);
        self.read_verdict();
    }

    pub fn read_verdict(&mut self) {
        if let Some(start) = (!self.has_verdict)
            .then(|| self.prepared.page.start())
            .flatten()
        {
            self.has_verdict = true;

            self.feed(Event::Decided(start));
        }
    }

    fn read_srun(&mut self) {
        for _ in 0..FRAMES_IN_A_ROW {
            let Some(((stream, received), invitation)) =
                self.srun.as_mut().zip(self.prepared.invitation)
            else {
                return;
            };
            match wire::receive(invitation.token, &*stream, received) {
                Frame::Lacks(_) => return,
                Frame::Foreign => self.feed(Event::SrunLost),
                Frame::Whole(reply) => {
                    received.clear();
                    self.feed(Event::Srun(reply));
                }
            }
        }
    }

    pub fn read_kills(&mut self) -> bool {
        let Some((reader, memory)) = self.kills.as_mut().zip(self.memory.as_mut()) else {
            return false;
        };
        let kills = reader.read(
            memory,
            self.kernel_log.as_mut(),
            &self.tasks,
            self.prepared.page.rank_offset(),
        );
        let has_any = !kills.is_empty();
        for mut details in kills {
            details.holder = self.directories.holder_of(
                details.files().saturating_sub(details.leftover),
                details.leftover,
            );
            details.works_alone = self
                .step_notes
                .as_mut()
                .is_some_and(|notes| notes.has_heard_no_step());
            // After a group kill the kernel may go on counting, and that is no news.
            self.kills.take_if(|_| details.ends_step);
            if self.node.wants_ceiling_for(&details) {
                self.learn_ceiling();
            }
            self.feed(Event::OomKill(details));
        }
        has_any
    }

    fn read_pressure(&mut self, ready: PollFlags) {
        let Some((throttle, memory)) = self.throttle.as_ref().zip(self.memory.as_ref()) else {
            return;
        };
        // The kernel has dropped the trigger, with its cgroup.
        if ready.intersects(PollFlags::POLLERR | PollFlags::POLLNVAL) {
            self.throttle = None;
        } else if let Some(report) = throttle.diagnose(memory, &self.prepared.step.origin) {
            self.throttle = None;
            self.feed(Event::Found(When::Run, report));
        }
    }

    pub fn read_kernel_log(&mut self, when: When) -> bool {
        let Some((log, memory)) = self.kernel_log.as_mut().zip(self.memory.as_ref()) else {
            return false;
        };
        let (tasks, threads) = (&self.tasks, &self.inspector.threads);
        let was_known = |pid| threads.contains(&pid) || tasks.iter().any(|task| task.pid == pid);
        // The kernel wakes the log's readers late, so the process is mostly gone by now.
        let is_the_steps = |pid| match memory.shares_the_kernels_pids {
            true => memory
                .has_process(pid)
                .or_else(|| was_known(pid).then_some(true)),
            false => Some(false),
        };
        let findings = log.read(self.prepared, memory, &is_the_steps);
        let has_any = !findings.is_empty();
        findings
            .into_iter()
            .for_each(|finding| self.feed(Event::Found(when, finding)));
        has_any
    }

    fn read_inspection(&mut self) -> bool {
        let Some((kind, answer)) = self.inspector.advance() else {
            return false;
        };
        let event = match self.inspector.take_waiting() {
            Some(next) => self.inspect(next),
            None => Some(Event::Inspected(kind, answer)),
        };
        event.into_iter().for_each(|event| self.feed(event));
        true
    }
}
