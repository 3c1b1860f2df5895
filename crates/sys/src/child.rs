//! Work in a process of its own, so that a hang or a crash costs no more than a deadline.

use super::wait::wait_for;
use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use protocol::command::Failure;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};

const LARGEST_ANSWER: usize = 1 << 20;
const TIME_TO_DIE: Duration = Duration::from_millis(100);

/// Returns what `child` has written by the deadline, and what to say if that is not a whole answer.
/// The child must keep its end of the pipe open until it ends.
pub fn collect(child: Pid, mut pipe: PipeReader, deadline: Duration) -> (Vec<u8>, Failure) {
    let until = Instant::now() + deadline;
    let mut answer = Vec::new();
    let mut chunk = [0; 4096];
    while answer.len() <= LARGEST_ANSWER && wait_for(pipe.as_fd(), PollFlags::POLLIN, until) {
        match pipe.read(&mut chunk) {
            Ok(0) if !has_ended(child, until + TIME_TO_DIE) => {
                return (answer, Failure::Stuck(deadline));
            }
            Ok(0) => return (answer, Failure::of_exit(reap(child))),
            Ok(length) => answer.extend_from_slice(&chunk[..length]),
            Err(_) => {}
        }
    }
    // Its end of the pipe is open, so it is alive and the pid is still its own.
    let _ = kill(child, Signal::SIGKILL);
    let until = Instant::now() + TIME_TO_DIE;
    if !wait_for(pipe.as_fd(), PollFlags::empty(), until) || !has_ended(child, until) {
        return (answer, Failure::Stuck(deadline));
    }
    reap(child);
    let failure = if answer.len() > LARGEST_ANSWER {
        Failure::Unreadable
    } else {
        Failure::Late(deadline)
    };
    (answer, failure)
}

/// A process closes its pipe before its devices, whose driver may hang. Before Linux 5.3 that is not seen.
fn has_ended(child: Pid, until: Instant) -> bool {
    match pidfd_of(child) {
        Some(process) => wait_for(process.as_fd(), PollFlags::POLLIN, until),
        None => true,
    }
}

pub fn pidfd_of(process: Pid) -> Option<OwnedFd> {
    // SAFETY: it takes only numbers.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, process.as_raw(), 0) };
    if fd < 0 {
        return None;
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Waits for the child, and returns its exit code as a shell would give it. That is 0 if someone else was quicker.
pub fn reap(child: Pid) -> u8 {
    loop {
        match waitpid(child, Some(WaitPidFlag::__WALL)) {
            Err(Errno::EINTR) => {}
            Ok(WaitStatus::Exited(_, code)) => return code as u8,
            Ok(WaitStatus::Signaled(_, signal, _)) => return 128 + signal as u8,
            _ => return 0,
        }
    }
}

/// Returns the child's pid in the parent, and `None` in the child. If the caller has threads, the child must take no lock.
///
/// Until it execs, the child has no exit signal, so a plain `wait` does not meet it. That matters in
/// slurmstepd, which sleeps for 100 ms after reaping a stranger.
pub fn fork() -> io::Result<Option<Pid>> {
    let clone = |exit_signal: libc::c_int| {
        // SAFETY: with no flags this is a fork.
        Errno::result(unsafe {
            libc::syscall(
                libc::SYS_clone,
                exit_signal as usize,
                0usize,
                0usize,
                0usize,
                0usize,
            )
        })
    };
    let pid = match clone(0) {
        // qemu-user, which runs containers of another architecture, accepts only the usual signal.
        Err(Errno::EINVAL) => clone(libc::SIGCHLD),
        result => result,
    }?;
    if pid == 0 {
        return Ok(None);
    }
    Ok(Some(Pid::from_raw(pid as libc::pid_t)))
}

/// Ends a forked process without running the exit handlers of the program that it was copied from.
pub fn exit_at_once(code: u8) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(code.into()) }
}
