//! The event loop. Each source has one concern, and none of them may block.

use super::context::Context;
use super::gifts::Gift;
use super::limiter::Limiter;
use super::step::Exit;
use crate::sys::poll_timeout;
use nix::poll::{PollFd, PollFlags, poll};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

const USUAL_PAUSE: Duration = Duration::from_millis(200);

/// What the hooks tell every source.
#[derive(Clone, Copy)]
pub enum Notice {
    TaskExited(Exit),
    /// The user hears nothing after this.
    AllExited,
    /// slurmstepd is about to exit.
    Stop,
}

pub enum Woke {
    Usefully,
    InVain,
    /// The source leaves the loop.
    ForTheLastTime,
}

pub trait Source {
    /// The descriptor to sleep on.
    fn interest<'a>(&'a self, _: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        None
    }

    /// When to wake without it.
    fn due(&self, _: &Context) -> Option<Instant> {
        None
    }

    /// `ready` is empty if only the time has come.
    fn wake(&mut self, ready: PollFlags, context: &mut Context) -> Woke;

    fn hear(&mut self, _: Notice, _: &mut Context) {}

    /// Takes the descriptor if it is meant for this source.
    fn receive(&mut self, _: Gift, _: &mut Option<OwnedFd>) {}

    /// It has something under way that the step's last exit should wait for. That must end by itself.
    fn is_busy(&self, _: &Context) -> bool {
        false
    }

    /// Between two useless wake-ups, once there have been many.
    fn pause(&self) -> Duration {
        USUAL_PAUSE
    }
}

struct Slot {
    source: Box<dyn Source>,
    limiter: Limiter,
    ready: PollFlags,
}

#[derive(Default)]
pub struct Sources(Vec<Slot>);

impl Sources {
    pub fn add(&mut self, source: impl Source + 'static) {
        let limiter = Limiter::new(source.pause(), Instant::now());
        self.0.push(Slot { source: Box::new(source), limiter, ready: PollFlags::empty() });
    }

    /// Until a source is ready or due, the doorbell rings, or `also_due`. Returns the doorbell's state.
    pub fn sleep(
        &mut self,
        doorbell: BorrowedFd<'_>,
        also_due: Option<Instant>,
        context: &Context,
    ) -> nix::Result<PollFlags> {
        let (now, mut due) = (Instant::now(), also_due);
        let mut fds = vec![PollFd::new(doorbell, PollFlags::POLLIN)];
        for Slot { source, limiter, .. } in &self.0 {
            let rests_until = limiter.rests_until(now);
            due = [due, rests_until, source.due(context)].into_iter().flatten().min();
            // The doorbell, asked for nothing, fills the place of a source that is not watched.
            let interest = source.interest(context).filter(|_| rests_until.is_none());
            let (fd, flags) = interest.unwrap_or((doorbell, PollFlags::empty()));
            fds.push(PollFd::new(fd, flags));
        }
        match poll(&mut fds, poll_timeout(due)) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(nix::Error::ENOMEM) => std::thread::sleep(USUAL_PAUSE),
            Err(error) => return Err(error),
        }
        let states: Vec<_> = fds.iter().map(|fd| fd.revents().unwrap_or(PollFlags::empty())).collect();
        for (slot, ready) in self.0.iter_mut().zip(&states[1..]) {
            slot.ready = *ready;
        }
        Ok(states[0])
    }

    pub fn wake(&mut self, context: &mut Context) {
        self.0.retain_mut(|slot| {
            let (ready, now) = (std::mem::replace(&mut slot.ready, PollFlags::empty()), Instant::now());
            if ready.is_empty() && slot.source.due(context).is_none_or(|due| due > now) {
                return true;
            }
            match slot.source.wake(ready, context) {
                Woke::Usefully => slot.limiter.reset(now),
                Woke::InVain => slot.limiter.woke_in_vain(now),
                Woke::ForTheLastTime => return false,
            }
            true
        });
    }

    pub fn tell(&mut self, notice: Notice, context: &mut Context) {
        for slot in &mut self.0 {
            slot.source.hear(notice, context);
        }
    }

    pub fn offer(&mut self, gift: Gift, fd: OwnedFd) {
        let mut fd = Some(fd);
        for slot in &mut self.0 {
            slot.source.receive(gift, &mut fd);
        }
    }

    pub fn are_busy(&self, context: &Context) -> bool {
        self.0.iter().any(|slot| slot.source.is_busy(context))
    }
}
