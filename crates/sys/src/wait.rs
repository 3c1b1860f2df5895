//! Waiting for a descriptor, and writing to one, up to a deadline.

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::io::IsTerminal;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

/// The time is rounded up, so that a loop towards a deadline never spins.
pub fn poll_timeout(until: Option<Instant>) -> PollTimeout {
    let Some(until) = until else {
        return PollTimeout::NONE;
    };
    let left = until.saturating_duration_since(Instant::now());
    PollTimeout::try_from(left.as_micros().div_ceil(1000)).unwrap_or(PollTimeout::MAX)
}

/// Returns whether `fd` became ready, or broke, in time.
pub fn wait_for(fd: BorrowedFd<'_>, event: PollFlags, until: Instant) -> bool {
    loop {
        match poll(&mut [PollFd::new(fd, event)], poll_timeout(Some(until))) {
            Err(nix::Error::EINTR) => {}
            result => return result.is_ok_and(|ready| ready > 0),
        }
    }
}

/// Writes to the user, and gives up if nobody reads it. A terminal may be in raw mode.
pub fn tell(fd: BorrowedFd<'_>, text: &str, timeout: Duration) {
    let until = Instant::now() + timeout;
    let text = if fd.is_terminal() {
        &text.replace('\n', "\r\n")
    } else {
        text
    };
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
