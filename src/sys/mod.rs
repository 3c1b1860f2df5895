//! The system calls that need `unsafe` or special care, behind safe interfaces.

mod dir;
mod doorbell;
#[cfg(feature = "cli")]
mod glob;
mod isolate;
mod shared;

pub use dir::Dir;
pub use doorbell::Doorbell;
#[cfg(feature = "cli")]
pub use glob::glob;
pub use isolate::{Ending, isolate};
pub use shared::SharedWords;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, Signal, sigaction};
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::thread;
use std::time::{Duration, Instant};

/// Starts a thread that never takes a signal meant for the program that loaded us.
pub fn spawn_deaf(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let previous = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = thread::Builder::new().name(name.into()).stack_size(1 << 20).spawn(body);
    previous.thread_set_mask()?;
    spawned.map(drop)
}

/// Lets the signals that cancel a step end this process while `body` runs. Until it execs, a task
/// has slurmstepd's handlers, which would swallow them.
pub fn cancellable(body: impl FnOnce()) {
    let install = |signal, action: &SigAction| {
        // SAFETY: the action is the default one, or the one that was there before.
        unsafe { sigaction(signal, action) }.ok()
    };
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    let previous = [Signal::SIGTERM, Signal::SIGINT].map(|signal| Some((signal, install(signal, &default)?)));
    body();
    previous.iter().flatten().for_each(|(signal, action)| _ = install(*signal, action));
}

/// Rounded up, so that a loop towards a deadline never spins.
pub fn poll_timeout(until: Option<Instant>) -> PollTimeout {
    until.map_or(PollTimeout::NONE, |until| {
        let millis = until.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX)
    })
}

/// Whether `fd` became ready, or broke, in time.
pub fn wait_for(fd: BorrowedFd<'_>, event: PollFlags, until: Instant) -> bool {
    loop {
        match poll(&mut [PollFd::new(fd, event)], poll_timeout(Some(until))) {
            Err(nix::Error::EINTR) => {}
            result => return result.is_ok_and(|ready| ready > 0),
        }
    }
}

/// Writes to a user's pipe or terminal, and gives up if nobody reads it.
pub fn write_patiently(fd: BorrowedFd<'_>, text: &str, patience: Duration) {
    let until = Instant::now() + patience;
    let mut rest = text.as_bytes();
    while !rest.is_empty() && wait_for(fd, PollFlags::POLLOUT, until) {
        // A writable pipe takes this much without blocking.
        match nix::unistd::write(fd, &rest[..rest.len().min(libc::PIPE_BUF)]) {
            Ok(written) => rest = &rest[written..],
            Err(nix::Error::EINTR | nix::Error::EAGAIN) if Instant::now() < until => {}
            Err(_) => return,
        }
    }
}

/// A copy of the inherited descriptor `number`, if that is an open socket.
pub fn inherited_socket(number: RawFd) -> Option<OwnedFd> {
    // SAFETY: fcntl only fails for a number that is not an open descriptor.
    let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) };
    if copy < 0 {
        return None;
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let copy = unsafe { OwnedFd::from_raw_fd(copy) };
    let mode = nix::sys::stat::fstat(&copy).ok()?.st_mode;
    (mode & libc::S_IFMT == libc::S_IFSOCK).then_some(copy)
}

/// Ends a forked process without running the exit handlers of the program that it was copied from.
pub fn exit_at_once(code: u8) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(code.into()) }
}
