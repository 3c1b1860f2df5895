//! The step's own stderr, for when srun does not print for it.

use crate::os::with_timeout;
use protocol::report::fields;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

/// The user's pipe may be full, and the step must still be ended.
const OUTPUT_TIMEOUT: Duration = Duration::from_millis(500);
const MOST_LATE_WRITES: u32 = 4;

#[derive(Default)]
pub struct UserOutput {
    pub terminal: Option<OwnedFd>,
    /// Each write that timed out may have left a thread behind.
    late_writes: u32,
}

impl UserOutput {
    pub fn print(&mut self, mut text: String) {
        if self.terminal.is_some() {
            text = fields::removed_from(&text);
        }
        if self.late_writes >= MOST_LATE_WRITES {
            return;
        }
        match self.print_in_a_thread(text.clone()) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::TimedOut => self.late_writes += 1,
            // With memory at its worst, there may be none for a thread.
            Err(_) => self.print_here(&text),
        }
    }

    /// Any write may block: a file's server may hang, and a task can fill a pipe or hold its lock.
    fn print_in_a_thread(&self, text: String) -> io::Result<()> {
        let file = match &self.terminal {
            Some(terminal) => terminal.try_clone()?,
            None => io::stderr().as_fd().try_clone_to_owned()?,
        };
        with_timeout(OUTPUT_TIMEOUT, move || {
            sys::tell(file.as_fd(), &text, OUTPUT_TIMEOUT)
        })
    }

    fn print_here(&self, text: &str) {
        match &self.terminal {
            Some(terminal) => sys::tell(terminal.as_fd(), text, OUTPUT_TIMEOUT),
            None => sys::tell(io::stderr().as_fd(), text, OUTPUT_TIMEOUT),
        }
    }
}
