//! The event loop. It turns what is ready into events, and no source may block.

use super::cgroup::JOB;
use super::handle::{ReleaseAll, Request, mailbox};
use super::watcher::Watcher;
use crate::os::Limiter;
use nix::poll::{PollFd, PollFlags, poll};
use protocol::finding::When;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use step::node::Event;
use step::signs::complaints;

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

impl Source {
    const ALL: [Self; 7] = [
        Self::ShmCloses,
        Self::Srun,
        Self::MemoryEvents,
        Self::JobLimit,
        Self::MemoryPressure,
        Self::KernelLog,
        Self::Inspection,
    ];

    /// Returns the time between two useless wake-ups, once there have been many.
    fn pause(self) -> Duration {
        match self {
            Self::ShmCloses => Duration::from_millis(5),
            Self::Srun => Duration::from_millis(20),
            // A job that churns file cache at its limit changes `memory.events` a hundred times a second.
            _ => Duration::from_millis(200),
        }
    }
}

/// A source, and what the loop knows of it.
struct Watched {
    source: Source,
    limiter: Limiter,
    /// What the latest poll has said of it.
    ready: PollFlags,
}

impl Watcher {
    pub fn run(mut self) {
        let _at_the_end = ReleaseAll;
        let mut sources = Source::ALL.map(|source| Watched {
            source,
            limiter: Limiter::new(source.pause(), self.started),
            ready: PollFlags::empty(),
        });
        loop {
            if let Err(error) = self.sleep(&mut sources) {
                return self.complain(&complaints::poll_fails(&error));
            }
            self.read_channel();
            self.read_stage();
            // The exits come before the sources, so that the pid of a task that is long gone ties no kill to this step.
            while let Some(request) = next_request() {
                if !self.serve(request) {
                    return;
                }
            }
            for watched in &mut sources {
                self.read_if_ready(watched);
            }
            self.feed(Event::Timer);
        }
    }

    fn read_if_ready(&mut self, watched: &mut Watched) {
        let now = Instant::now();
        let is_due = watched.source == Source::Inspection
            && self.inspector.due().is_some_and(|due| due <= now);
        if watched.ready.is_empty() && !is_due {
            return;
        }
        if self.wake(watched.source, watched.ready) {
            watched.limiter.reset(now);
        } else {
            watched.limiter.woke_in_vain(now);
        }
    }

    /// Returns once a source or the channel is ready, or something is due.
    fn sleep(&self, sources: &mut [Watched]) -> nix::Result<()> {
        let now = Instant::now();
        let node_due = self.node.due().map(|due| self.started + due);
        let mut due = earlier(node_due, self.inspector.due());
        let mut fds = Vec::with_capacity(sources.len() + 1);
        for watched in sources.iter() {
            let rests_until = watched.limiter.rests_until(now);
            due = earlier(due, rests_until);
            fds.push(match self.interest(watched.source) {
                Some((fd, flags)) if rests_until.is_none() => PollFd::new(fd, flags),
                // The channel, asked for nothing, fills the place of a source that is not watched.
                _ => PollFd::new(self.channel.as_fd(), PollFlags::empty()),
            });
        }
        fds.push(PollFd::new(self.channel.as_fd(), PollFlags::POLLIN));
        match poll(&mut fds, sys::poll_timeout(due)) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(nix::Error::ENOMEM) => std::thread::sleep(Duration::from_millis(200)),
            Err(error) => return Err(error),
        }
        let state_of = |fd: &PollFd| fd.revents().unwrap_or(PollFlags::empty());
        let channels_errors = state_of(&fds[sources.len()]) - PollFlags::POLLIN;
        if !channels_errors.is_empty() {
            return Err(nix::Error::EBADF);
        }
        for (watched, fd) in sources.iter_mut().zip(&fds) {
            watched.ready = state_of(fd);
        }
        Ok(())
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
        self.prepared.step.policy.inspects || !self.gpus.is_empty()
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
}

/// The mailbox is unlocked again when this returns, since serving a request locks it too.
fn next_request() -> Option<Request> {
    mailbox().requests.pop_front()
}

fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}
