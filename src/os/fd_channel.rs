//! A socket that carries bytes and descriptors. No call here blocks.

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recv, recvmsg, sendmsg};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

pub struct FdChannel(OwnedFd);

impl From<OwnedFd> for FdChannel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl FdChannel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (outside, inside) = UnixDatagram::pair()?;
        Ok((Self(outside.into()), Self(inside.into())))
    }

    /// It fails if the queue is full.
    pub fn send(&self, bytes: &[u8], fd: Option<BorrowedFd<'_>>) -> nix::Result<usize> {
        let fds = fd.map(|fd| [fd.as_raw_fd()]);
        let rights = fds.as_ref().map(|fds| ControlMessage::ScmRights(fds));
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        sendmsg::<()>(
            self.0.as_raw_fd(),
            &[IoSlice::new(bytes)],
            rights.as_slice(),
            flags,
            None,
        )
    }

    /// Returns the length of the next datagram, if one is waiting.
    pub fn next_length(&self) -> Option<usize> {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC;
        recv(self.0.as_raw_fd(), &mut [], flags).ok()
    }

    /// Takes the next datagram, and returns its descriptor. What does not fit into `bytes` is lost.
    pub fn receive(&self, bytes: &mut [u8]) -> Option<OwnedFd> {
        #[repr(align(8))]
        struct Aligned([u8; 64]);
        let mut control = Aligned([0; 64]);
        let mut data = [IoSliceMut::new(bytes)];
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        let message =
            recvmsg::<()>(self.0.as_raw_fd(), &mut data, Some(&mut control.0), flags).ok()?;
        let mut received = None;
        for part in message.cmsgs().into_iter().flatten() {
            if let ControlMessageOwned::ScmRights(fds) = part {
                for fd in fds {
                    // SAFETY: the kernel has just made this descriptor for us.
                    received = Some(unsafe { OwnedFd::from_raw_fd(fd) });
                }
            }
        }
        received
    }
}

impl AsFd for FdChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
