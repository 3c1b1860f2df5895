//! What the hooks and the tasks send to the thread.

use super::step::Task;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::mpsc;

/// What a task can hand to the watcher before it execs.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Gift {
    /// Under `--pty`, slurmstepd's own stderr does not reach the user.
    Terminal = 1,
    /// The task's /dev/shm, which need not be the host's.
    Shm = 2,
    /// What `listen_for_closes` returns.
    ShmCloses = 3,
}

pub enum Request {
    Forked(Task),
    Arm,
    Exited { local_id: u32, status: i32 },
    Stop,
}

pub type Envelope = (Request, Option<mpsc::SyncSender<()>>);

#[derive(Default)]
pub struct Shared {
    /// The thread is inside a call to Slurm, or stuck, so hooks must not wait for it.
    pub is_away: AtomicBool,
    /// How many tasks' exit hooks have returned to Slurm.
    pub exits: AtomicU32,
}
