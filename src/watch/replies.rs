//! The source that hears srun, and gives it up when it does not answer.

use super::context::Context;
use super::link::Link;
use super::sources::{Source, Woke};
use nix::poll::PollFlags;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

pub struct Replies;

impl Source for Replies {
    fn interest<'a>(&'a self, context: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((context.voice.link.as_ref()?.as_fd(), PollFlags::POLLIN))
    }

    fn due(&self, context: &Context) -> Option<Instant> {
        context.voice.link.as_ref().and_then(Link::due)
    }

    fn wake(&mut self, _: PollFlags, context: &mut Context) -> Woke {
        if context.voice.link.as_mut().is_some_and(Link::listen) {
            context.confirm_stall();
        }
        if self.due(context).is_some_and(|due| due <= Instant::now()) {
            log::debug!("srun has hung up or does not answer, so this node speaks for itself");
            context.voice.hang_up();
            context.confirm_stall();
        }
        // Whatever the user's srun sends, it gets only so much of root's time.
        Woke::InVain
    }

    fn is_busy(&self, context: &Context) -> bool {
        self.due(context).is_some()
    }

    fn pause(&self) -> Duration {
        Duration::from_millis(20)
    }
}
