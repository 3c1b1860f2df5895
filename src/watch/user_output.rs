//! The step's own stderr, for when srun does not print for it.

use crate::os::with_timeout;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

/// The user's pipe may be full, and the step must still be ended.
const OUTPUT_TIMEOUT: Duration = Duration::from_millis(500);
const MOST_LATE_WRITES: u32 = 4;

#[derive(Default)]
pub struct UserOutput {
    pub terminal: Option<OwnedFd>,
    /// Each may have left a thread behind.
    late_writes: u32,
}

impl UserOutput {
    pub fn print(&mut self, text: String) {
        if self.late_writes >= MOST_LATE_WRITES {
            return;
        }
        let file = match &self.terminal {
            Some(terminal) => terminal.try_clone(),
            None => io::stderr().as_fd().try_clone_to_owned(),
        };
        // Any write may block: a file's server may hang, and a task can fill a pipe or hold its lock.
        let its_copy = text.clone();
        let write = |file: OwnedFd| {
            with_timeout(OUTPUT_TIMEOUT, move || {
                sys::tell(file.as_fd(), &its_copy, OUTPUT_TIMEOUT)
            })
        };
        match file.and_then(write) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::TimedOut => self.late_writes += 1,
            // With memory at its worst, there may be none for a thread.
            Err(_) => sys::tell(
                self.terminal
                    .as_ref()
                    .map_or(io::stderr().as_fd(), OwnedFd::as_fd),
                &text,
                OUTPUT_TIMEOUT,
            ),
        }
    }
}
