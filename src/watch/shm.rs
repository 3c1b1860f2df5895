//! Notes when /dev/shm was last used and last full, since that may explain a task's failure.

use super::directories::Directories;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use protocol::finding::Finding;
use protocol::report::logfmt::Origin;
use std::os::fd::OwnedFd;
use std::time::Instant;
use step::exit::Exit;
use step::signs::shm::{self, Evidence, WasFull};
use step::signs::tmpfs::Room;

pub const PATH: &str = "/dev/shm";
const EVENT_BUFFER_SIZE: usize = 4096;

/// A DataLoader's files are unlinked, so they are gone before its task has exited. But the kernel tells of
/// a file's last close before it frees the pages. A task calls this, so that root's few inotify instances stay free.
pub fn listen_for_closes() -> Option<Inotify> {
    match watch_closes() {
        Ok(inotify) => Some(inotify),
        Err(error) => {
            log::debug!("closes in {PATH} will not be seen: {error}");
            None
        }
    }
}

fn watch_closes() -> nix::Result<Inotify> {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
    inotify.add_watch(PATH, AddWatchFlags::IN_CLOSE_WRITE)?;
    Ok(inotify)
}

#[derive(Default)]
pub struct ShmWatch {
    pub closes: Option<OwnedFd>,
    last_close: Option<Instant>,
    last_full: Option<(Instant, Room)>,
}

impl ShmWatch {
    pub fn listen(&mut self, closes: OwnedFd) {
        self.closes = Some(closes);
        // The job's own processes keep its CPUs busy, and the pages are gone within a time slice.
        crate::os::run_before_other_processes();
    }

    /// A file was closed, and the kernel is still freeing it.
    pub fn note_close(&mut self, directories: &Directories) {
        if let Some(room) = directories.room_in_shm()
            && shm::is_full(room)
        {
            self.last_full = Some((Instant::now(), room));
        }
        self.drain();
    }

    /// The events hold other users' file names, and are only thrown away.
    fn drain(&mut self) {
        let Some(closes) = &self.closes else {
            return;
        };
        if nix::unistd::read(closes, &mut [0; EVENT_BUFFER_SIZE]).is_ok() {
            self.last_close = Some(Instant::now());
        }
    }

    /// Returns a report if the task has failed, and /dev/shm is the likely reason.
    pub fn explain(
        &mut self,
        exit: &Exit,
        directories: &Directories,
        step: &Origin,
    ) -> Option<Finding> {
        if !exit.status.is_a_failure() {
            return None;
        }
        let room = directories.room_in_shm()?;
        self.drain();
        let evidence = Evidence {
            room,
            since_last_close: self.last_close.map(|at| at.elapsed()),
            last_full: self.last_full.map(|(at, room)| WasFull {
                ago: at.elapsed(),
                room,
            }),
        };
        shm::explain_failure(exit, &evidence, step)
    }
}
