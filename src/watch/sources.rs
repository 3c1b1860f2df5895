//! The event loop. It turns what is ready into events, and no source may block.

use super::cgroup::JOB;
use super::handle::{NODE_IS_AT_FAULT, ReleaseAll, mailbox};
use super::watcher::Watcher;
use crate::os::{FdChannel, Limiter, TaskFd};
use nix::poll::{PollFd, PollFlags, poll};
use protocol::finding::When;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use step::node::Event;

/// Something that can wake the watcher, apart from its channel and its timers.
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

/// Each source is listed with the milliseconds between two useless wake-ups, once there have been many.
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

    /// Returns what to poll for a source, unless it is not watched now.
    fn interest(&self, source: Source) -> Option<(BorrowedFd<'_>, PollFlags)> {
        match source {
            Source::ShmCloses => Some((self.shm.closes.as_ref()?.as_fd(), PollFlags::POLLIN)),
            Source::Srun => {
                let (stream, _) = self.srun.as_ref()?;
                Some((stream.as_fd(), PollFlags::POLLIN))
            }
            Source::MemoryEvents if self.kills.is_some() => {
                Some((self.memory.as_ref()?.events.as_fd(), PollFlags::POLLPRI))
            }
            Source::JobLimit if self.node.awaits_its_limit() => {
                let job = &self.memory.as_ref()?.levels[JOB];
                Some((job.local_events.as_ref()?.as_fd(), PollFlags::POLLPRI))
            }
            Source::MemoryPressure => {
                Some((self.throttle.as_ref()?.trigger.as_fd(), PollFlags::POLLPRI))
            }
            Source::KernelLog if self.follows_the_kernels_log() => {
                Some((self.kernel_log.as_ref()?.as_fd(), PollFlags::POLLIN))
            }
            Source::Inspection => Some((self.inspector.interest()?, PollFlags::POLLIN)),
            Source::MemoryEvents | Source::JobLimit | Source::KernelLog => None,
        }
    }

    /// With `watch=off`, only a GPU's error is worth a wake-up.
    fn follows_the_kernels_log(&self) -> bool {
        self.prepared.step.policy.inspects || self.prepared.page.has_gpus()
    }

    /// Reads a source, and returns whether that has brought news. A source without news is slowed down.
    fn wake(&mut self, source: Source, ready: PollFlags) -> bool {
        match source {
            Source::ShmCloses => self.shm.note_close(&self.directories),
            // Whatever the user's srun sends, it gets only so much of root's time.
            Source::Srun => self.read_srun(),
            Source::MemoryEvents => return self.read_memory_events(),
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

    /// Passes on what the node's first task has decided, once it has.
    pub fn read_verdict(&mut self) {
        if self.has_verdict {
            return;
        }
        if let Some(start) = self.prepared.page.start() {
            self.has_verdict = true;
            self.feed(Event::Decided(start));
        }
    }
}
