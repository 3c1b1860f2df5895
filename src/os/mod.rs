//! The system calls that need `unsafe` or special care, behind safe interfaces.

mod as_user;
mod background;
mod command;
mod detach;
mod fd_channel;
pub mod in_use;
mod keeper;
mod light_process;
mod limiter;
mod mounts;
pub mod port;
mod shared;
mod step_cgroup;
mod task_fds;

pub use as_user::{Identity, call_as_user};
pub use background::{Background, spawn_masked, with_timeout};
pub use command::Command;
pub use detach::{Outside, start_detached};
pub use fd_channel::FdChannel;
pub use keeper::Keeper;
pub use limiter::Limiter;
pub use mounts::is_tmpfs;
pub use shared::SharedWords;
pub use step_cgroup::{CGROUP_MOUNT, StepCgroup, cgroup_of};
pub use task_fds::TaskFd;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use std::io;

/// Lets the signals that cancel a step end this process while `body` runs. Until it execs, a task
/// has slurmstepd's handlers, which would swallow them.
pub fn cancellable(body: impl FnOnce()) {
    let install = |signal, action: &SigAction| {
        // SAFETY: the action is the default one, or the one that was there before.
        unsafe { sigaction(signal, action) }.ok()
    };
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    let previous =
        [Signal::SIGTERM, Signal::SIGINT].map(|signal| Some((signal, install(signal, &default)?)));
    body();
    for (signal, action) in previous.iter().flatten() {
        install(*signal, action);
    }
}

/// Gives this thread, and nothing that it starts, the lowest real-time priority. The kernel may refuse that.
pub fn run_before_other_processes() {
    let policy = libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK;
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: the pointer is valid for the call.
    if unsafe { libc::sched_setscheduler(0, policy, &lowest) } != 0 {
        log::debug!(
            "the watcher gets no real-time priority: {}",
            io::Error::last_os_error()
        );
    }
}
