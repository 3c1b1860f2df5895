//! Runs work in a process of its own, so that a hang or a crash costs no more than a deadline.

use super::exit::exit_at_once;
use super::wait::wait_for;
use nix::errno::Errno;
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
const TIME_TO_DIE: Duration = Duration::from_millis(100);

#[derive(Debug, PartialEq)]
pub enum Ending {
    Exited,
    Killed,
    /// It was killed, and has not ended.
    Stuck,
}

/// Returns what `work` wrote before it ended or was killed. The caller must have only one thread.
/// `work` may use no descriptor but its own and `keep`.
pub fn isolate(
    deadline: Duration,
    keep: Option<BorrowedFd<'_>>,
    work: impl FnOnce(&mut File),
) -> io::Result<(Vec<u8>, Ending)> {
    let until = Instant::now() + deadline;
    let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
    let (mut reader, mut writer) = (File::from(reader), File::from(writer));
    let Some(helper) = fork()? else {
        let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
        close_all_but([writer.as_raw_fd(), keep.map_or(writer.as_raw_fd(), |fd| fd.as_raw_fd())], 255);
        let _ = catch_unwind(AssertUnwindSafe(|| work(&mut writer)));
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
    // A process that is stuck in the kernel may never end, and then its end of the pipe stays open.
    let has_ended = wait_for(reader.as_fd(), PollFlags::empty(), Instant::now() + TIME_TO_DIE);
    while has_ended && waitpid(helper, Some(WaitPidFlag::__WALL)) == Err(Errno::EINTR) {}
    Ok((answer, if has_ended { ending } else { Ending::Stuck }))
}

/// The child's pid in the parent, and `None` in the child.
///
/// The child has no exit signal, so the user's program does not meet it in `wait` even if it is stuck.
/// It must not be slurmstepd's child either: that sleeps for 100 ms after reaping a stranger.
pub(super) fn fork() -> io::Result<Option<Pid>> {
    let clone = |exit_signal: libc::c_int| {
        // SAFETY: with no flags this is a fork. A caller that has other threads takes no lock in the child.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_clone, exit_signal as usize, 0usize, 0usize, 0usize, 0usize)
        })
    };
    let pid = match clone(0) {
        // qemu-user, which runs containers of another architecture, accepts only the usual signal.
        Err(Errno::EINVAL) => clone(libc::SIGCHLD),
        result => result,
    }?;
    Ok((pid != 0).then(|| Pid::from_raw(pid as libc::pid_t)))
}

/// A helper that hangs must not hold the step's output or its PMI socket open.
/// `highest` counts only before Linux 5.9, where each takes a call.
pub(super) fn close_all_but<const N: usize>(mut keep: [RawFd; N], highest: RawFd) {
    keep.sort_unstable();
    let firsts = [0].into_iter().chain(keep.map(|kept| kept + 1));
    for (first, last) in firsts.zip(keep.map(|kept| kept - 1).into_iter().chain([RawFd::MAX])) {
        // SAFETY: this process never returns to the code that owns these descriptors.
        if first <= last && unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } != 0 {
            for fd in first..=last.min(highest) {
                // SAFETY: as above.
                unsafe { libc::close(fd) };
            }
        }
    }
}
