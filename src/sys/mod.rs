//! The system calls that need `unsafe` or special care, behind safe interfaces.

mod clock;
mod detach;
mod dir;
mod doorbell;
mod exit;
#[cfg(feature = "cli")]
mod glob;
mod helper;
mod isolate;
mod names;
mod own_path;
mod shared;
pub mod verbs;
mod wait;

pub use clock::time_of_day;
pub use detach::{Outside, start_detached};
pub use dir::Dir;
pub use doorbell::Doorbell;
pub use exit::exit_at_once;
#[cfg(feature = "cli")]
pub use glob::glob;
pub use helper::{Fate, Helper, Identity};
pub use isolate::{Ending, isolate};
#[cfg(feature = "cli")]
pub use names::name_of;
pub use names::{Lookup, look_up};
pub use own_path::own_path;
pub use shared::SharedWords;
pub use wait::{poll_timeout, wait_for, write_patiently};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, Signal, sigaction};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

/// Starts a thread that never takes a signal meant for the program that loaded us.
pub fn spawn_deaf(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let previous = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = thread::Builder::new().name(name.into()).stack_size(1 << 20).spawn(body);
    previous.thread_set_mask()?;
    spawned.map(drop)
}

/// For work that may block for ever. It is left behind in its thread if it takes longer than `patience`.
pub fn within<T: Send + 'static>(
    patience: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (done, result) = mpsc::sync_channel(1);
    spawn_deaf("preflight-call", move || drop(done.send(work())))?;
    result.recv_timeout(patience).map_err(|_| io::ErrorKind::TimedOut.into())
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
