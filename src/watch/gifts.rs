//! The descriptors that a task hands to the watcher before it execs.

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{SockType, SockaddrStorage, UnixAddr, getsockname, getsockopt, sockopt};
use std::io::IsTerminal;
use std::os::fd::{AsRawFd, OwnedFd};

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Gift {
    /// Under `--pty`, slurmstepd's own stderr does not reach the user.
    Terminal = 1,
    /// The task's /dev/shm, which need not be the host's.
    Shm,
    /// What `listen_for_closes` returns.
    ShmCloses,
    /// The task's connection to srun, so that root dials nothing.
    Srun,
    Cwd,
    /// TMPDIR or /tmp, on a file system that may hang.
    Tmpdir,
    /// The same, on a tmpfs.
    TmpdirInMemory,
    TmpInMemory,
    /// What `questions::pose` returns.
    Question,
}

impl Gift {
    pub fn from_tag(tag: u8) -> Option<Self> {
        use Gift::*;
        [Terminal, Shm, ShmCloses, Srun, Cwd, Tmpdir, TmpdirInMemory, TmpInMemory, Question]
            .into_iter()
            .find(|gift| *gift as u8 == tag)
    }

    /// Whether `fd` is of this kind. No test here asks a file system, which could hang.
    pub fn is(self, fd: &OwnedFd) -> bool {
        let has_flags = |wanted: OFlag| {
            fcntl(fd, FcntlArg::F_GETFL).is_ok_and(|flags| OFlag::from_bits_truncate(flags).contains(wanted))
        };
        match self {
            Self::Terminal => fd.is_terminal(),
            Self::Shm | Self::Cwd | Self::Tmpdir | Self::TmpdirInMemory | Self::TmpInMemory => {
                has_flags(OFlag::O_PATH | OFlag::O_DIRECTORY)
            }
            Self::ShmCloses => {
                let target = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()));
                has_flags(OFlag::O_NONBLOCK)
                    && target.is_ok_and(|target| target.as_os_str() == "anon_inode:inotify")
            }
            Self::Question => getsockname::<UnixAddr>(fd.as_raw_fd()).is_ok(),
            Self::Srun => {
                let address = getsockname::<SockaddrStorage>(fd.as_raw_fd());
                let is_ip = address
                    .is_ok_and(|own| own.as_sockaddr_in().is_some() || own.as_sockaddr_in6().is_some());
                is_ip && getsockopt(fd, sockopt::SockType) == Ok(SockType::Stream)
            }
        }
    }
}
