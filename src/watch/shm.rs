//! Ties a task's failure to a full /dev/shm.

use super::context::Context;
use super::directories::Room;
use super::gifts::Gift;
use super::sources::{Notice, Source, Woke};
use super::step::Exit;
use crate::finding::{Bytes, Finding, Id, MIB, Owner, When};
use crate::probe::shm::PATH;
use crate::report::StepId;
use nix::poll::PollFlags;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// How long a program may take to fail after its worker has found no room.
const AFTERMATH: Duration = Duration::from_secs(30);

/// A DataLoader's files are unlinked, so they are gone before its task has exited. But the kernel tells of
/// a file's last close before it frees the pages. A task calls this, so that root's few inotify instances stay free.
pub fn listen_for_closes() -> Option<Inotify> {
    let listening = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
        .and_then(|inotify| inotify.add_watch(PATH, AddWatchFlags::IN_CLOSE_WRITE).map(|_| inotify));
    listening.inspect_err(|error| log::debug!("closes in {PATH} will not be seen: {error}")).ok()
}

#[derive(Default)]
pub struct ShmWatch {
    closes: Option<OwnedFd>,
    last_close: Option<Instant>,
    last_full: Option<(Instant, Room)>,
    has_told: bool,
}

fn is_used_up(room: Room) -> bool {
    !room.has_inodes || room.free <= (room.size / 16).min(16 * MIB)
}

impl ShmWatch {
    /// The events hold other users' file names, and are only thrown away.
    fn drain(&mut self) {
        if self.closes.as_ref().is_some_and(|closes| nix::unistd::read(closes, &mut [0; 4096]).is_ok()) {
            self.last_close = Some(Instant::now());
        }
    }

    fn explain_exit(&self, exit: Exit, now: Room, step: StepId) -> Option<Finding> {
        let (rank, is_bus_error) = (exit.rank, exit.signal() == Some(libc::SIGBUS));
        let was_in_use = self.last_close.is_some_and(|at| at.elapsed() < AFTERMATH);
        let (room, when) = match self.last_full {
            _ if is_used_up(now) => (now, "with /dev/shm"),
            Some((at, room)) if at.elapsed() < AFTERMATH => (room, "just after /dev/shm was"),
            // The task's unlinked files are gone by now, so a bus error needs less evidence.
            _ if is_bus_error && was_in_use && now.free <= 128 * MIB => (now, "with /dev/shm"),
            _ => return None,
        };
        let state = match room.has_inodes {
            true => format!("down to {} free of {}", Bytes(room.free), Bytes(room.size)),
            false => "out of inodes".into(),
        };
        let fate = if is_bus_error { "was killed by a bus error" } else { "failed" };
        let mut report =
            Finding::fail(Id::ShmExhausted, Owner::Job, format!("rank {rank} of step {step} {fate} {when} {state}"))
                .cause("when shared memory is full, a write to it fails with a bus error or 'No space left on device'")
                .fix("remove files from /dev/shm, use fewer workers or smaller batches, or make /dev/shm larger (containers: --shm-size)");
        report.add_figure("rank", rank);
        report.add_figure("size", room.size);
        report.add_figure("free", room.free);
        Some(report)
    }
}

impl Source for ShmWatch {
    fn interest<'a>(&'a self, _: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((self.closes.as_ref()?.as_fd(), PollFlags::POLLIN))
    }

    /// A file was closed, and the kernel is still freeing it.
    fn wake(&mut self, _: PollFlags, context: &mut Context) -> Woke {
        // A program may well fill nearly all of it and come to no harm.
        if let Some(room) =
            context.directories.room_in_shm().filter(|room| room.free == 0 || !room.has_inodes)
        {
            self.last_full = Some((Instant::now(), room));
        }
        self.drain();
        Woke::InVain
    }

    fn hear(&mut self, notice: Notice, context: &mut Context) {
        let Notice::TaskExited(exit) = notice else { return self.closes = None };
        if !exit.is_a_failure() || self.has_told || context.is_ending {
            return;
        }
        self.drain();
        let room = context.directories.room_in_shm();
        if let Some(report) = room.and_then(|room| self.explain_exit(exit, room, context.step.origin.step)) {
            (self.has_told, self.closes, context.has_a_cause) = (true, None, true);
            context.publish("finding", When::End, report);
        }
    }

    fn receive(&mut self, gift: Gift, fd: &mut Option<OwnedFd>) {
        if gift == Gift::ShmCloses {
            self.closes = fd.take();
        }
    }

    fn pause(&self) -> Duration {
        Duration::from_millis(5)
    }
}
