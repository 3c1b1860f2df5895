//! The task's directories, as it has handed them over. Root asks only those in memory for their room,
//! since any other file system may hang. The rest are for the look after a failure.

use super::gifts::Gift;
use crate::files::Access;
use crate::finding::Limit;
use crate::probe::shm::Shm;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

#[derive(Clone, Copy)]
pub struct Room {
    pub size: u64,
    pub free: u64,
    pub has_inodes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tmpfs {
    Shm,
    Tmp,
    Tmpdir,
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
    let shm = Shm::from_statvfs(&nix::sys::statvfs::fstatvfs(dir).ok()?, Access::Granted);
    let (Limit::Bytes(size), Limit::Bytes(free)) = (shm.size, shm.free) else { return None };
    Some(Room { size, free, has_inodes: shm.free_inodes != Some(0) })
}

fn used(dir: &OwnedFd) -> u64 {
    room(dir).map_or(0, |room| room.size.saturating_sub(room.free))
}

impl Directories {
    pub fn add(&mut self, gift: Gift, dir: OwnedFd) {
        let which = match gift {
            Gift::Tmpdir => return self.tmpdir = Some(dir),
            Gift::Cwd => return self.cwd = Some(dir),
            Gift::Shm => Tmpfs::Shm,
            Gift::TmpInMemory => Tmpfs::Tmp,
            _ => Tmpfs::Tmpdir,
        };
        self.in_memory.retain(|known| known.which != which);
        self.in_memory.push(InMemory { which, used_at_first: used(&dir), dir });
    }

    pub fn room_in_shm(&self) -> Option<Room> {
        room(&self.in_memory.iter().find(|known| known.which == Tmpfs::Shm)?.dir)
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
        let mut likely = self.in_memory.iter().filter(|known| amount(known) >= own.max(leftover) / 2);
        // Other jobs write there too, so with two it is not known.
        likely.next().filter(|_| likely.next().is_none()).map(|known| known.which)
    }

    /// TMPDIR, and the working directory.
    pub fn for_a_look(&self) -> [Option<BorrowedFd<'_>>; 2] {
        let in_memory =
            |which| self.in_memory.iter().find(|known| known.which == which).map(|known| &known.dir);
        let tmpdir = self.tmpdir.as_ref().or(in_memory(Tmpfs::Tmpdir)).or(in_memory(Tmpfs::Tmp));
        [tmpdir, self.cwd.as_ref()].map(|dir| dir.map(AsFd::as_fd))
    }
}
