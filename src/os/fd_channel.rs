//! Wakes a thread of slurmstepd from a hook or a task, and can hand it a descriptor.

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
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

    /// Never blocks: if the queue is full, the other side has enough to wake it.
    pub fn send(&self, tag: u8, fd: Option<BorrowedFd<'_>>) {
        let fds = fd.map(|fd| [fd.as_raw_fd()]);
        let rights = fds.as_ref().map(|fds| ControlMessage::ScmRights(fds));
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let _ = sendmsg::<()>(
            self.0.as_raw_fd(),
            &[IoSlice::new(&[tag])],
            rights.as_slice(),
            flags,
            None,
        );
    }

    /// The next message, if one is waiting.
    pub fn receive(&self) -> Option<(u8, Option<OwnedFd>)> {
        #[repr(align(8))]
        struct Aligned([u8; 64]);
        let (mut tag, mut control) = ([0], Aligned([0; 64]));
        let mut data = [IoSliceMut::new(&mut tag)];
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
        Some((tag[0], received))
    }
}

impl AsFd for FdChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
