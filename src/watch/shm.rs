//! Ties a task's failure to a full /dev/shm.

use super::context::Context;
use super::gifts::Gift;
use super::sources::{Notice, Source, Woke};
use super::step::Exit;
use crate::files::Access;
use crate::finding::{Bytes, EXIT_REFUSED, Finding, Id, Limit, MIB, Owner, When};
use crate::probe::shm::{PATH, Shm};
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
    dir: Option<OwnedFd>,
    closes: Option<OwnedFd>,
    last_full: Option<(Instant, Room)>,
}

#[derive(Clone, Copy)]
struct Room {
    size: u64,
    free: u64,
    has_inodes: bool,
}

impl Room {
    fn is_used_up(&self) -> bool {
        !self.has_inodes || self.free <= (self.size / 16).min(16 * MIB)
    }
}

impl ShmWatch {
    fn room(&self) -> Option<Room> {
        let shm = Shm::from_statvfs(&nix::sys::statvfs::fstatvfs(self.dir.as_ref()?).ok()?, Access::Granted);
        let (Limit::Bytes(size), Limit::Bytes(free)) = (shm.size, shm.free) else { return None };
        Some(Room { size, free, has_inodes: shm.free_inodes != Some(0) })
    }

    fn explain_exit(&self, Exit { status, rank, .. }: Exit, step: StepId) -> Option<Finding> {
        // A shell passes its child's signal on as 128 plus its number.
        let is_bus_error = libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == libc::SIGBUS
            || libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == 128 + libc::SIGBUS;
        let has_failed = libc::WIFEXITED(status)
            && ![0, EXIT_REFUSED.into()].contains(&libc::WEXITSTATUS(status))
            || libc::WIFSIGNALED(status) && [libc::SIGABRT, libc::SIGSEGV].contains(&libc::WTERMSIG(status));
        if !is_bus_error && !has_failed {
            return None;
        }
        let now = self.room()?;
        let (room, when) = match self.last_full {
            _ if now.is_used_up() => (now, "with /dev/shm"),
            Some((at, room)) if at.elapsed() < AFTERMATH => (room, "just after /dev/shm was"),
            // The task's unlinked files are gone by now, so a bus error needs less evidence.
            _ if is_bus_error && now.free <= 128 * MIB => (now, "with /dev/shm"),
            _ => return None,
        };
        let state = match room.has_inodes {
            true => format!("down to {} free of {}", Bytes(room.free), Bytes(room.size)),
            false => "out of inodes".into(),
        };
        let fate = if is_bus_error { "died of a bus error" } else { "failed" };
        let mut report =
            Finding::fail(Id::ShmExhausted, Owner::Job, format!("rank {rank} of step {step} {fate} {when} {state}"))
                .cause("a write to shared memory that finds no room ends in a bus error or 'No space left on device'")
                .fix("remove files from /dev/shm, use fewer workers or smaller batches, or enlarge it (containers: --shm-size)");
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
    fn wake(&mut self, _: PollFlags, _: &mut Context) -> Woke {
        // A program may well fill nearly all of it and come to no harm.
        if let Some(room) = self.room().filter(|room| room.free == 0 || !room.has_inodes) {
            self.last_full = Some((Instant::now(), room));
        }
        // The events hold other users' file names, and are only thrown away.
        self.closes.take_if(|closes| nix::unistd::read(&*closes, &mut [0; 4096]).is_err());
        Woke::InVain
    }

    fn hear(&mut self, notice: Notice, context: &mut Context) {
        match notice {
            Notice::TaskExited(exit) if !context.is_ending => {
                if let Some(report) = self.explain_exit(exit, context.step.origin.step) {
                    *self = Self::default();
                    context.publish("finding", When::End, report);
                }
            }
            _ => *self = Self::default(),
        }
    }

    fn receive(&mut self, gift: Gift, fd: &mut Option<OwnedFd>) {
        match gift {
            Gift::Shm => self.dir = fd.take(),
            Gift::ShmCloses => self.closes = fd.take(),
            Gift::Terminal | Gift::Srun => {}
        }
    }

    fn pause(&self) -> Duration {
        Duration::from_millis(5)
    }
}
