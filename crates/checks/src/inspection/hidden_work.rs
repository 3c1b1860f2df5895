//! Signs of work that moves no byte which we count, such as a phase of `stat` and `unlink`.

use super::census::{Census, Code, read};
use protocol::counter;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// A loop that only polls sleeps for longer than 5 ms. One that waits for a file server does not.
const IDLE_SLEEPS_IN_A_SECOND: u64 = 200;
/// Of a CPU's 100 ticks.
const IDLE_KERNEL_TICKS_IN_A_SECOND: u64 = 10;
const IDLE_CACHE_CHANGE: u64 = 256 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HiddenWork {
    /// For each process, in the order of their pids: its sleeps, and its ticks in the kernel.
    processes: Vec<(u64, u64)>,
    /// The kernel's cache of names and inodes, which follows the files that are looked up or removed.
    name_cache: u64,
}

impl HiddenWork {
    /// A hung MPI spins in the kernel too, so the time of the programs in `spinners` says nothing.
    pub fn of(census: &Census, cgroup: &Path, spinners: &[Code]) -> Self {
        let kernel_ticks = |pid: u32| {
            let stat = read(format!("/proc/{pid}/stat"))?;
            stat.rsplit_once(')')?.1.split_whitespace().nth(12)?.parse().ok()
        };
        let processes = census.processes.iter().map(|process| {
            let ticks = (!spinners.contains(&process.code)).then(|| kernel_ticks(process.pid));
            (process.sleeps, ticks.flatten().unwrap_or(0))
        });
        let stat = read(cgroup.join("memory.stat")).unwrap_or_default();
        Self { processes: processes.collect(), name_cache: counter(&stat, "slab_reclaimable").unwrap_or(0) }
    }

    /// Of the same processes.
    pub fn is_idle_since(&self, before: &Self, seconds: u64) -> bool {
        let is_idle = |(now, before): (&(u64, u64), &(u64, u64))| {
            now.0.saturating_sub(before.0) <= IDLE_SLEEPS_IN_A_SECOND * seconds.max(1)
                && now.1.saturating_sub(before.1) <= IDLE_KERNEL_TICKS_IN_A_SECOND * seconds.max(1)
        };
        self.processes.iter().zip(&before.processes).all(is_idle)
            && self.name_cache.abs_diff(before.name_cache) <= IDLE_CACHE_CHANGE
    }
}
