//! What the hooks send to the thread.

use super::step::Task;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::mpsc;

/// A task rings the doorbell with this. It is no `Gift`, since nothing comes with it.
pub const NODE_IS_AT_FAULT: u8 = u8::MAX;

pub enum Request {
    Forked(Task),
    Arm,
    Exited { local_id: u32, status: i32 },
    Stop,
}

pub type Envelope = (Request, Option<mpsc::SyncSender<()>>);

#[derive(Default)]
pub struct Shared {
    /// The thread has not answered, so hooks must not wait for it.
    pub is_away: AtomicBool,
    /// It is inside a call to slurmctld, which only the last exit waits for.
    pub is_calling: AtomicBool,
    pub is_ending_step: AtomicBool,
    /// How many tasks' exit hooks have returned to Slurm.
    pub exits: AtomicU32,
}
