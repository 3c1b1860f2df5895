//! A thread in slurmstepd that feeds `step::node::NodeStep` with what happens, and carries out its actions.
//!
//! At a kill, slurmstepd is short of memory as well, and its own allocations could cause a second one. So the watcher
//! opens its files beforehand, waits a moment for room, and calls Slurm last. The figures come from the kernel's log,
//! since the victim's memory has often left `memory.stat` by then.

mod actions;
mod arming;
mod cgroup;
mod counters;
mod directories;
mod exits;
mod gpus;
mod handle;
mod hooks;
mod inspector;
mod kernel_log;
mod level;
pub mod log_lender;
mod messages;
mod oom_kills;
mod processes;
mod readings;
mod requeuer;
mod sampler;
mod shm;
mod sources;
mod stage;
mod step_notes;
mod throttle;
mod user_output;
mod watcher;

pub use handle::{Task, WATCH, Watch};
pub use shm::{PATH as SHM, listen_for_closes};

use crate::os::spawn_masked;
use crate::prepared::Prepared;

/// Starts the watcher's thread, which the hooks then reach through `WATCH`.
pub fn start(prepared: &'static Prepared) -> std::io::Result<()> {
    let (watch, inbox) = Watch::new()?;
    spawn_masked("preflight", move || {
        watcher::Watcher::new(prepared, inbox).run()
    })?;
    WATCH.get_or_init(|| watch);
    Ok(())
}
