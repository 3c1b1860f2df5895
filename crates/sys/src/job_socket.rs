//! How the steps of a job reach each other on a node.
//!
//! The sockets have abstract names, so nothing is left behind however a step ends. Anyone can reach such
//! a name, or take it first, so each side asks the kernel who the other is.

use nix::sys::socket::{
    AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr, bind, connect, getsockopt,
    listen, send, socket, sockopt,
};
use protocol::wire::StepNote;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

#[derive(Clone, Copy)]
pub enum Purpose {
    /// The batch step hears of the job's other steps.
    StepNotes,
    /// The extern step lends the kernel's log.
    KernelLog,
}

fn address(job: u32, purpose: Purpose) -> nix::Result<UnixAddr> {
    let ending = match purpose {
        Purpose::StepNotes => "steps",
        Purpose::KernelLog => "kmsg",
    };
    UnixAddr::new_abstract(format!("slurm-preflight.{job}.{ending}").as_bytes())
}

fn new_socket() -> nix::Result<OwnedFd> {
    socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
        None,
    )
}

/// The listener does not block.
pub fn listen_for(job: u32, purpose: Purpose) -> io::Result<UnixListener> {
    let listener = new_socket()?;
    bind(listener.as_raw_fd(), &address(job, purpose)?)?;
    listen(&listener, Backlog::MAXALLOWABLE)?;
    Ok(listener.into())
}

/// It fails unless root is listening, and it never blocks.
pub fn connect_to(job: u32, purpose: Purpose) -> io::Result<UnixStream> {
    let stream = UnixStream::from(new_socket()?);
    connect(stream.as_raw_fd(), &address(job, purpose)?)?;
    if peer_of(&stream) != Some(0) {
        return Err(io::Error::other("it is not root that listens"));
    }
    Ok(stream)
}

/// Returns the user id of the other side.
pub fn peer_of(stream: &UnixStream) -> Option<u32> {
    getsockopt(stream, sockopt::PeerCredentials)
        .ok()
        .map(|peer| peer.uid())
}

/// Returns whether the job has a batch step on this node that listens.
pub fn tell_batch_step(job: u32, note: &StepNote) -> bool {
    let deliver = || -> io::Result<usize> {
        let message = serde_json::to_vec(note)?;
        let stream = connect_to(job, Purpose::StepNotes)?;
        Ok(send(stream.as_raw_fd(), &message, MsgFlags::MSG_NOSIGNAL)?)
    };
    deliver()
        .inspect_err(|error| {
            log::trace!("no batch step on this node is told about this step: {error}")
        })
        .is_ok()
}
