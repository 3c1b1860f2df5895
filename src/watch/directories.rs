//! The task's directories, as it has handed them over. Root asks only a tmpfs for their room,
//! since any other file system may hang. The rest are for the inspection after a failure.

use crate::os::{TaskFd, is_tmpfs};
use protocol::probe::InUse;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use step::memory::kill::Tmpfs;
use step::signs::tmpfs::{JobFiles, Room};

/// A directory that lies on a tmpfs.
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
    let stats = nix::sys::statvfs::fstatvfs(dir).ok()?;
    if stats.blocks() == 0 {
        return None;
    }
    Some(Room {
        size: stats.blocks().saturating_mul(stats.fragment_size()),
        free: stats
            .blocks_available()
            .saturating_mul(stats.fragment_size()),
        has_inodes: stats.files() == 0 || stats.files_available() > 0,
    })
}

fn used(dir: &OwnedFd) -> u64 {
    room(dir).map_or(0, Room::used)
}

fn device(dir: &OwnedFd) -> nix::Result<libc::dev_t> {
    Ok(nix::sys::stat::fstat(dir)?.st_dev)
}

/// Returns what was used before the step began. The step's other tasks may already have written to it.
fn used_before(dir: &OwnedFd, before: &InUse) -> u64 {
    let earlier = device(dir).ok().and_then(|device| before.room_on(device));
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

    fn tmpfs(&self, which: Tmpfs) -> Option<&OwnedFd> {
        let known = self.in_memory.iter().find(|known| known.which == which)?;
        Some(&known.dir)
    }

    pub fn room_in_shm(&self) -> Option<Room> {
        room(self.tmpfs(Tmpfs::Shm)?)
    }

    /// Returns the tmpfs that holds most of the job's files, if that is clear.
    pub fn holder_of(&self, files: &JobFiles) -> Option<Tmpfs> {
        let may_hold_them =
            |known: &&InMemory| files.may_lie_in(known.used_at_first, || used(&known.dir));
        let mut likely = self.in_memory.iter().filter(may_hold_them);
        let first = likely.next()?;
        // Other jobs write there too, so with two file systems it is not known.
        if likely.any(|other| device(&other.dir) != device(&first.dir)) {
            return None;
        }
        Some(first.which)
    }

    /// Returns TMPDIR and the working directory, in the order of `Request::directories`.
    pub fn for_an_inspection(&self) -> [Option<BorrowedFd<'_>>; 2] {
        let tmpdir = self
            .tmpdir
            .as_ref()
            .or(self.tmpfs(Tmpfs::Tmpdir))
            .or(self.tmpfs(Tmpfs::Tmp));
        [tmpdir, self.cwd.as_ref()].map(|dir| dir.map(AsFd::as_fd))
    }
}
