//! Counts how much a batch job's steps have used its other nodes. A short step falls between two
//! looks, so each srun says how many nodes its step has, and a step that also runs here says that.
//!
//! It has a thread of its own. Anyone can send to its socket, also a descriptor that blocks whoever drops it.

use crate::look::protocol::Usage;
use crate::sys::spawn_deaf;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg, setsockopt, sockopt};
use std::io::{self, IoSliceMut};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// A step sends one or two. A job that sends this many is left alone.
const MOST_NOTES: u32 = 16;

pub enum StepNote {
    /// From srun.
    HasNodes(u32),
    /// From the step's first task on its first node.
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
        log::trace!("no batch step on this node is told about this step: {error}");
    }
}

#[derive(Clone, Default)]
pub struct UsedNodes(Arc<Mutex<Option<Usage>>>);

impl UsedNodes {
    /// It gives up after `longest_wait` without a note.
    pub fn listen(job: u32, uid: u32, longest_wait: Duration) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&address(job)?)?;
        setsockopt(&socket, sockopt::PassCred, &true)?;
        socket.set_read_timeout(Some(longest_wait))?;
        let used = Self(Arc::new(Mutex::new(Some(Usage::default()))));
        let its_copy = used.clone();
        spawn_deaf("preflight-steps", move || its_copy.count(&socket, uid))?;
        Ok(used)
    }

    /// `None` if it is not known. The counting ends with this.
    pub fn take(&self) -> Option<Usage> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    fn count(&self, socket: &UnixDatagram, uid: u32) {
        for _ in 0..MOST_NOTES {
            let Some(nodes) = next_note(socket, uid) else { break };
            match self.0.lock().unwrap_or_else(PoisonError::into_inner).as_mut() {
                Some(usage) if nodes == 0 => usage.here += 1,
                Some(usage) => usage.everywhere = usage.everywhere.saturating_add(nodes),
                None => break,
            }
        }
        self.take();
    }
}

/// There is room for credentials alone, so the kernel passes no descriptor.
fn next_note(socket: &UnixDatagram, uid: u32) -> Option<u32> {
    let (mut number, mut control) = ([0; 4], nix::cmsg_space!(UnixCredentials));
    let mut data = [IoSliceMut::new(&mut number)];
    let sender = loop {
        match recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), MsgFlags::empty()) {
            // slurmstepd changes its ids, and libc has every thread follow.
            Err(nix::Error::EINTR) => {}
            message => break message.ok()?.cmsgs().ok()?.next()?,
        }
    };
    let is_the_users = matches!(sender, ControlMessageOwned::ScmCredentials(sender) if sender.uid() == uid);
    is_the_users.then_some(u32::from_ne_bytes(number))
}
