//! The task's directories, as it has handed them over. Root asks only a tmpfs for their room,
//! since any other file system may hang. The rest are for the inspection after a failure.

use crate::os::{TaskFd, is_tmpfs};
use protocol::probe::InUse;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use step::memory::kill::Tmpfs;

#[derive(Clone, Copy)]
pub struct Room {
    pub size: u64,
    pub free: u64,
    pub has_inodes: bool,
}

struct InMemory {
    which: Tmpfs,
    dir: OwnedFd,
    used_at_first: u64,
}

#[derive(Default)]
pub struct Directories {
    in_memory: Vec<InMemory>,
    tmpdir: Option<OwnedFd>,
    cwd: Option<OwnedFd>,
}

fn room(dir: &OwnedFd) -> Option<Room> {
    let stats = nix::sys::statvfs::fstatvfs(dir)
        .ok()
        .filter(|stats| stats.blocks() > 0)?;
    Some(Room {
        size: stats.blocks().saturating_mul(stats.fragment_size()),
        free: stats
            .blocks_available()
            .saturating_mul(stats.fragment_size()),
        has_inodes: stats.files() == 0 || stats.files_available() > 0,
    })
}

fn used(dir: &OwnedFd) -> u64 {
    room(dir).map_or(0, |room| room.size.saturating_sub(room.free))
}

/// The step's other tasks may already have written to it.
fn used_before(dir: &OwnedFd, before: &InUse) -> u64 {
    let earlier = nix::sys::stat::fstat(dir)
        .ok()
        .and_then(|stats| before.room_on(stats.st_dev));
    match (room(dir), earlier) {
        (Some(room), Some(earlier)) => room.size.saturating_sub(earlier.bytes),
        _ => used(dir),
    }
}

impl Directories {
    /// `task` is the pid of the process that has sent it.
    pub fn add(&mut self, kind: TaskFd, dir: OwnedFd, task: i32, before: &InUse) {
        let which = match kind {
            TaskFd::Cwd => return self.cwd = Some(dir),
            TaskFd::Shm if !is_tmpfs(&dir, task) => return,
            TaskFd::Shm => Tmpfs::Shm,
            _ if !is_tmpfs(&dir, task) => return self.tmpdir = Some(dir),
            TaskFd::Tmp => Tmpfs::Tmp,
            _ => Tmpfs::Tmpdir,
        };
        self.in_memory.retain(|known| known.which != which);
        self.in_memory.push(InMemory {
            which,
            used_at_first: used_before(&dir, before),
            dir,
        });
    }

    pub fn room_in_shm(&self) -> Option<Room> {
        room(
            &self
                .in_memory
                .iter()
                .find(|known| known.which == Tmpfs::Shm)?
                .dir,
        )
    }

    /// The one that holds most of the job's files: those of this step, or else those that were there before.
    pub fn holder_of(&self, own: u64, leftover: u64) -> Option<Tmpfs> {
        let amount = |known: &InMemory| {
            if own >= leftover {
                used(&known.dir).saturating_sub(known.used_at_first)
            } else {
                known.used_at_first
            }
        };
        let device = |known: &InMemory| nix::sys::stat::fstat(&known.dir).map(|stats| stats.st_dev);
        let mut likely = self
            .in_memory
            .iter()
            .filter(|known| amount(known) >= own.max(leftover) / 2);
        let first = likely.next()?;
        // Other jobs write there too, so with two file systems it is not known.
        likely
            .all(|other| device(other) == device(first))
            .then_some(first.which)
    }

    /// TMPDIR, and the working directory.
    pub fn for_an_inspection(&self) -> [Option<BorrowedFd<'_>>; 2] {
        let in_memory = |which| {
            self.in_memory
                .iter()
                .find(|known| known.which == which)
                .map(|known| &known.dir)
        };
        let tmpdir = self
            .tmpdir
            .as_ref()
            .or(in_memory(Tmpfs::Tmpdir))
            .or(in_memory(Tmpfs::Tmp));
        [tmpdir, self.cwd.as_ref()].map(|dir| dir.map(AsFd::as_fd))
    }
}
