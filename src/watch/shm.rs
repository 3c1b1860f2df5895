//! Ties a task's failure to a full /dev/shm.

use super::directories::{Directories, Room};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use protocol::finding::{Bytes, Finding, Id, MIB, Owner};
use protocol::report::logfmt::Origin;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use step::exit::Exit;

pub const PATH: &str = "/dev/shm";
/// How long a program may take to fail after its worker has found no room.
const AFTERMATH: Duration = Duration::from_secs(30);

/// A DataLoader's files are unlinked, so they are gone before its task has exited. But the kernel tells of
/// a file's last close before it frees the pages. A task calls this, so that root's few inotify instances stay free.
pub fn listen_for_closes() -> Option<Inotify> {
    let listening =
        Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).and_then(|inotify| {
            inotify
                .add_watch(PATH, AddWatchFlags::IN_CLOSE_WRITE)
                .map(|_| inotify)
        });
    listening
        .inspect_err(|error| log::debug!("closes in {PATH} will not be seen: {error}"))
        .ok()
}

#[derive(Default)]
pub struct ShmWatch {
    pub closes: Option<OwnedFd>,
    last_close: Option<Instant>,
    last_full: Option<(Instant, Room)>,
}

fn is_used_up(room: Room) -> bool {
    !room.has_inodes || room.free <= (room.size / 16).min(16 * MIB)
}

impl ShmWatch {
    pub fn listen(&mut self, closes: OwnedFd) {
        self.closes = Some(closes);
        // The job's own processes keep its CPUs busy, and the pages are gone within a time slice.
        crate::os::run_before_other_processes();
    }

    /// A file was closed, and the kernel is still freeing it.
    pub fn note_close(&mut self, directories: &Directories) {
        // A program may well fill nearly all of it and come to no harm.
        if let Some(room) = directories
            .room_in_shm()
            .filter(|room| room.free == 0 || !room.has_inodes)
        {
            self.last_full = Some((Instant::now(), room));
        }
        self.drain();
    }

    /// The events hold other users' file names, and are only thrown away.
    fn drain(&mut self) {
        if self
            .closes
            .as_ref()
            .is_some_and(|closes| nix::unistd::read(closes, &mut [0; 4096]).is_ok())
        {
            self.last_close = Some(Instant::now());
        }
    }

    pub fn explain(
        &mut self,
        exit: &Exit,
        directories: &Directories,
        step: &Origin,
    ) -> Option<Finding> {
        let now = exit
            .status
            .is_a_failure()
            .then(|| directories.room_in_shm())??;
        self.drain();
        let (rank, is_bus_error) = (exit.rank, exit.status.is_one_of(&["BUS"]));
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
        let fate = if is_bus_error {
            "was killed by a bus error"
        } else {
            "failed"
        };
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
