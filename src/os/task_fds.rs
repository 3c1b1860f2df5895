//! The descriptors that a task hands to the watcher before it execs.

use super::mounts::known_stats;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{SockType, SockaddrStorage, getsockname, getsockopt, sockopt};
use serde::{Deserialize, Serialize};
use std::io::IsTerminal;
use std::os::fd::{AsRawFd, OwnedFd};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum TaskFd {
    /// Under `--pty`, slurmstepd's own stderr does not reach the user.
    Terminal,
    /// The task's /dev/shm, which need not be the host's.
    Shm,
    /// What `listen_for_closes` returns.
    ShmCloses,
    /// The task's connection to srun, so that root dials nothing.
    Srun,
    Cwd,
    /// TMPDIR, unless that is /tmp.
    Tmpdir,
    Tmp,
}

impl TaskFd {
    /// Whether `fd` is of this kind. No test here asks a file system, which could hang.
    pub fn is(self, fd: &OwnedFd) -> bool {
        let has_flags = |wanted: OFlag| {
            fcntl(fd, FcntlArg::F_GETFL)
                .is_ok_and(|flags| OFlag::from_bits_truncate(flags).contains(wanted))
        };
        match self {
            // The question whether it is a terminal would reach a file's server.
            Self::Terminal => {
                known_stats(fd)
                    .is_some_and(|file| u32::from(file.stx_mode) & libc::S_IFMT == libc::S_IFCHR)
                    && fd.is_terminal()
            }
            Self::Shm | Self::Cwd | Self::Tmpdir | Self::Tmp => {
                has_flags(OFlag::O_PATH | OFlag::O_DIRECTORY)
            }
            Self::ShmCloses => {
                let target = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()));
                has_flags(OFlag::O_NONBLOCK)
                    && target.is_ok_and(|target| target.as_os_str() == "anon_inode:inotify")
            }
            Self::Srun => {
                let address = getsockname::<SockaddrStorage>(fd.as_raw_fd());
                let is_ip = address.is_ok_and(|own| {
                    own.as_sockaddr_in().is_some() || own.as_sockaddr_in6().is_some()
                });
                is_ip && getsockopt(fd, sockopt::SockType) == Ok(SockType::Stream)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsFd;

    #[test]
    fn a_descriptor_of_the_wrong_kind_is_refused() {
        for kind in [
            TaskFd::Terminal,
            TaskFd::Shm,
            TaskFd::ShmCloses,
            TaskFd::Srun,
        ] {
            assert!(!kind.is(&std::fs::File::open("/dev/null").unwrap().into()));
            assert!(!kind.is(&std::os::unix::net::UnixStream::pair().unwrap().0.into()));
        }
        assert!(
            TaskFd::Shm.is(&sys::Dir::open("/".as_ref())
                .unwrap()
                .as_fd()
                .try_clone_to_owned()
                .unwrap())
        );
    }
}
