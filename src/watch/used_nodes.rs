//! Counts how much a batch job's steps have used its other nodes. A short step falls between two
//! looks, so each srun says how many nodes its step has, and a step that also runs here says that.

use super::context::Context;
use super::sources::{Source, Woke};
use crate::look::protocol::Usage;
use nix::poll::PollFlags;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg, setsockopt, sockopt};
use std::cell::Cell;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// `None` if it is not known, or no longer wanted.
pub type UsedNodes = Rc<Cell<Option<Usage>>>;

pub enum StepNote {
    /// From srun.
    HasNodes(u32),
    /// From the step's first task on a node.
    RunsHere,
}

fn address(job: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("slurm-preflight/{job}"))
}

/// As the user. Nobody listens but on the first node of a young batch job that has several.
pub fn tell_batch_step(job: u32, note: StepNote) {
    let nodes = match note {
        StepNote::HasNodes(nodes) => nodes,
        StepNote::RunsHere => 0,
    };
    let send = || {
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(Duration::from_millis(50)))?;
        socket.send_to_addr(&nodes.to_ne_bytes(), &address(job)?)
    };
    if let Err(error) = send() {
        log::trace!("no batch step here hears of this step: {error}");
    }
}

pub struct StepListener {
    socket: UnixDatagram,
    used: UsedNodes,
    closes_at: Instant,
    notes: u32,
}

impl StepListener {
    /// A job with more steps than this is left alone, so that its launches never wait for us.
    const MOST_NOTES: u32 = 16;

    pub fn open(job: u32, used: UsedNodes, closes_at: Instant) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&address(job)?)?;
        setsockopt(&socket, sockopt::PassCred, &true)?;
        used.set(Some(Usage::default()));
        Ok(Self { socket, used, closes_at, notes: 0 })
    }

    /// There is room for credentials alone, so the kernel passes no descriptor.
    fn next_note(&self, uid: u32) -> Option<u32> {
        let (mut number, mut control) = ([0; 4], nix::cmsg_space!(UnixCredentials));
        let mut data = [IoSliceMut::new(&mut number)];
        let message =
            recvmsg::<()>(self.socket.as_raw_fd(), &mut data, Some(&mut control), MsgFlags::MSG_DONTWAIT)
                .ok()?;
        let Some(ControlMessageOwned::ScmCredentials(sender)) = message.cmsgs().ok()?.next() else {
            return None;
        };
        (sender.uid() == uid).then_some(u32::from_ne_bytes(number))
    }
}

impl Source for StepListener {
    fn interest<'a>(&'a self, _: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((self.socket.as_fd(), PollFlags::POLLIN))
    }

    fn due(&self, _: &Context) -> Option<Instant> {
        Some(self.closes_at)
    }

    fn wake(&mut self, _: PollFlags, context: &mut Context) -> Woke {
        let is_open = Instant::now() < self.closes_at && self.notes < Self::MOST_NOTES;
        let Some(mut usage) = self.used.take().filter(|_| is_open) else { return Woke::ForTheLastTime };
        match self.next_note(context.step.origin.uid) {
            Some(0) => usage.here += 1,
            Some(nodes) => usage.everywhere = usage.everywhere.saturating_add(nodes),
            None => {}
        }
        self.notes += 1;
        self.used.set(Some(usage));
        Woke::Usefully
    }
}
