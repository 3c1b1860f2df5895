//! Runs work in a process of its own, so that a hang or a crash costs no more than a deadline.

use super::{exit_at_once, wait_for};
use nix::fcntl::OFlag;
use nix::poll::PollFlags;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, pipe2};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

const LARGEST_ANSWER: usize = 1 << 20;

/// Whose child the helper is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reaper {
    Caller,
    /// slurmstepd reaps strays, and the user's program must not inherit one.
    CallersParent,
}

#[derive(Debug, PartialEq)]
pub enum Ending {
    Exited,
    Killed,
}

/// Returns what `work` wrote before it ended or was killed. The caller must have only one thread.
/// `work` may use no descriptor but its own and `keep`.
pub fn isolate(
    deadline: Duration,
    reaper: Reaper,
    keep: Option<BorrowedFd<'_>>,
    work: impl FnOnce(&mut File),
) -> io::Result<(Vec<u8>, Ending)> {
    let until = Instant::now() + deadline;
    let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
    let (mut reader, mut writer) = (File::from(reader), File::from(writer));
    let Some(helper) = fork(reaper)? else {
        let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
        close_all_but([writer.as_raw_fd(), keep.map_or(writer.as_raw_fd(), |fd| fd.as_raw_fd())]);
        let _ = catch_unwind(AssertUnwindSafe(|| work(&mut writer)));
        // Closed by hand, so that the caller need not wait for this process to be torn down.
        drop(writer);
        exit_at_once(0)
    };
    drop(writer);

    let (mut answer, mut chunk) = (Vec::new(), [0; 8192]);
    let ending = loop {
        if answer.len() > LARGEST_ANSWER || !wait_for(reader.as_fd(), PollFlags::POLLIN, until) {
            // Its end of the pipe is open, so it is alive and the pid is still its own.
            let _ = kill(helper, Signal::SIGKILL);
            break Ending::Killed;
        }
        match reader.read(&mut chunk) {
            Ok(0) => break Ending::Exited,
            Ok(length) => answer.extend_from_slice(&chunk[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    };
    if reaper == Reaper::Caller {
        // A process that is stuck in the kernel may never end.
        let _ = waitpid(helper, (ending == Ending::Killed).then_some(WaitPidFlag::WNOHANG));
    }
    Ok((answer, ending))
}

/// The child's pid in the parent, and `None` in the child.
fn fork(reaper: Reaper) -> io::Result<Option<Pid>> {
    let pid = match reaper {
        // SAFETY: the caller has one thread, so the child inherits no lock that another holds.
        Reaper::Caller => unsafe { libc::fork() },
        Reaper::CallersParent => {
            let flags = libc::c_long::from(libc::CLONE_PARENT | libc::SIGCHLD);
            // SAFETY: as above; with no stack and no CLONE_VM, this is a fork.
            unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) as libc::pid_t }
        }
    };
    match pid {
        ..0 => Err(io::Error::last_os_error()),
        0 => Ok(None),
        pid => Ok(Some(Pid::from_raw(pid))),
    }
}

/// A helper that hangs must not hold the step's output or its PMI socket open.
fn close_all_but(mut keep: [RawFd; 2]) {
    keep.sort_unstable();
    let [low, high] = keep;
    for (first, last) in [(0, low - 1), (low + 1, high - 1), (high + 1, RawFd::MAX)] {
        // SAFETY: this process never returns to the code that owns these descriptors.
        if first <= last && unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } != 0 {
            // Linux before 5.9 has no close_range.
            for fd in first..=last.min(255) {
                // SAFETY: as above.
                unsafe { libc::close(fd) };
            }
        }
    }
}
