//! Ending a forked process.

/// Ends a forked process without running the exit handlers of the program that it was copied from.
pub fn exit_at_once(code: u8) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(code.into()) }
}
