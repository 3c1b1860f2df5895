//! The source that hears srun, and gives it up when it does not answer.

use super::context::Context;
use super::link::Link;
use super::sources::{Source, Woke};
use crate::gate::wire::Reply;
use nix::poll::PollFlags;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

pub struct Replies;

fn link_due(context: &Context) -> Option<Instant> {
    context.voice.link.as_ref().and_then(Link::due)
}

impl Source for Replies {
    fn interest<'a>(&'a self, context: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((context.voice.link.as_ref()?.as_fd(), PollFlags::POLLIN))
    }

    fn due(&self, context: &Context) -> Option<Instant> {
        [link_due(context), context.voice.due()].into_iter().flatten().min()
    }

    fn wake(&mut self, _: PollFlags, context: &mut Context) -> Woke {
        for reply in context.voice.link.as_mut().map(Link::listen).unwrap_or_default() {
            match reply {
                Reply::AllStalled => context.confirm_stall(),
                Reply::RankHasCopies => context.confirm_copies(),
                Reply::End if !context.has_killed => context.kill_here(),
                Reply::MayComment => context.comment_now(),
                // The task may not have waited for the answer to its own report.
                _ => {}
            }
        }
        if link_due(context).is_some_and(|due| due <= Instant::now()) {
            log::debug!(
                "srun has closed the connection or does not answer, so this node prints its own reports"
            );
            context.lose_srun();
        }
        context.voice.print_what_is_due();
        // Whatever the user's srun sends, it gets only so much of root's time.
        Woke::InVain
    }

    fn is_busy(&self, context: &Context) -> bool {
        link_due(context).is_some()
    }

    fn pause(&self) -> Duration {
        Duration::from_millis(20)
    }
}
