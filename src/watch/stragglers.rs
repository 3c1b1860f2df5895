//! The source that gives srun a moment to finish its account when the batch script around it is terminated.
//! Slurm would kill it as soon as the shell is dead.

use super::context::Context;
use super::sources::{Notice, Source, Woke};
use crate::probe::cgroup::counter;
use nix::poll::PollFlags;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(3);

/// The step's `cgroup.events`, and until when to wait for it to say that no process is left.
#[derive(Default)]
pub struct Stragglers(Option<(File, Instant)>);

fn is_populated(events: &File) -> bool {
    let mut text = [0; 256];
    let length = events.read_at(&mut text, 0).unwrap_or(0);
    counter(str::from_utf8(&text[..length]).unwrap_or_default(), "populated") == Some(1)
}

impl Source for Stragglers {
    fn interest<'a>(&'a self, _: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((self.0.as_ref()?.0.as_fd(), PollFlags::POLLPRI))
    }

    fn due(&self, _: &Context) -> Option<Instant> {
        Some(self.0.as_ref()?.1)
    }

    fn wake(&mut self, _: PollFlags, _: &mut Context) -> Woke {
        self.0.take_if(|(events, until)| !is_populated(events) || *until <= Instant::now());
        Woke::InVain
    }

    fn hear(&mut self, notice: Notice, context: &mut Context) {
        if matches!(notice, Notice::TaskExited(exit) if exit.signal() == Some(libc::SIGTERM))
            && context.runs_srun
        {
            let events = context.memory.as_ref().and_then(|memory| memory.open_cgroup_events());
            self.0 = events.filter(is_populated).map(|events| (events, Instant::now() + PATIENCE));
        }
    }

    fn is_busy(&self, _: &Context) -> bool {
        self.0.is_some()
    }
}
