//! Signs of work that moves no byte which we count, such as a phase of `stat` and `unlink`.

use super::census::{Census, Code, read};
use protocol::counter;
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::time::Duration;

/// Most loops that only poll sleep for longer than 5 ms. One that waits for a file server does not.
const IDLE_SLEEPS_IN_A_SECOND: u64 = 200;
/// A busy CPU has 100 ticks in a second.
const IDLE_KERNEL_TICKS_IN_A_SECOND: u64 = 10;
const IDLE_CACHE_CHANGE: u64 = 256 << 10;
/// A busy process must be seen asleep this often, to learn what it sleeps for.
const SIGHTINGS: usize = 8;
/// On a crowded CPU it is mostly waiting to run, so that can take many looks.
const MOST_LOOKS: usize = 400;
const PAUSE_BETWEEN_LOOKS: Duration = Duration::from_micros(300);

/// The counters that rise while a step works without reading or writing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HiddenWork {
    /// These are in the order of their pids.
    processes: Vec<Effort>,
    /// The kernel's cache of names and inodes, which follows the files that are looked up or removed.
    name_cache: u64,
}

/// What one process has done so far. The names are short in the notes, which must stay small.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Effort {
    #[serde(skip)]
    pid: u32,
    #[serde(rename = "s")]
    sleeps: u64,
    #[serde(rename = "k")]
    kernel_ticks: u64,
}

impl HiddenWork {
    /// A hung MPI spins in the kernel too, so the time of the programs in `spinners` says nothing.
    pub fn of(census: &Census, cgroup: &Path, spinners: &[Code]) -> Self {
        let mut processes = Vec::new();
        for process in &census.processes {
            let ticks = if spinners.contains(&process.code) {
                None
            } else {
                kernel_ticks(process.pid)
            };
            processes.push(Effort {
                pid: process.pid,
                sleeps: process.sleeps,
                kernel_ticks: ticks.unwrap_or(0),
            });
        }
        let stat = read(cgroup.join("memory.stat")).unwrap_or_default();
        Self {
            processes,
            name_cache: counter(&stat, "slab_reclaimable").unwrap_or(0),
        }
    }

    /// Whether no counter shows work. `before` must be of the same processes.
    pub fn is_idle_since(&self, before: &Self, seconds: u64) -> bool {
        if self.name_cache.abs_diff(before.name_cache) > IDLE_CACHE_CHANGE {
            return false;
        }
        let seconds = seconds.max(1);
        let mut pairs = self.processes.iter().zip(&before.processes);
        pairs.all(|(now, before)| now.is_idle_since(before, seconds))
    }
}

impl Effort {
    fn is_idle_since(&self, before: &Self, seconds: u64) -> bool {
        let sleeps = self.sleeps.saturating_sub(before.sleeps);
        if sleeps > IDLE_SLEEPS_IN_A_SECOND * seconds {
            return sleeps_only_on_a_timer(self.pid);
        }
        let ticks = self.kernel_ticks.saturating_sub(before.kernel_ticks);
        ticks <= IDLE_KERNEL_TICKS_IN_A_SECOND * seconds
    }
}

fn kernel_ticks(pid: u32) -> Option<u64> {
    /// The place of `stime` among the fields that follow the name.
    const KERNEL_TIME_FIELD: usize = 12;
    let stat = read(format!("/proc/{pid}/stat"))?;
    let (_, after_name) = stat.rsplit_once(')')?;
    let ticks = after_name.split_whitespace().nth(KERNEL_TIME_FIELD)?;
    ticks.parse().ok()
}

/// A loop that polls with short sleeps, as in MPI_Finalize, wakes as often as one that waits for a file server.
/// But the kernel tells where a process sleeps. Linux 5.10 does not, and such a loop then counts as work.
fn sleeps_only_on_a_timer(pid: u32) -> bool {
    let mut sightings = 0;
    for _ in 0..MOST_LOOKS {
        let place = read(format!("/proc/{pid}/wchan")).unwrap_or_default();
        let is_running = place == "0";
        if place.contains("nanosleep") {
            sightings += 1;
        } else if !is_running {
            return false;
        }
        if sightings == SIGHTINGS {
            return true;
        }
        std::thread::sleep(PAUSE_BETWEEN_LOOKS);
    }
    sightings > 0
}
