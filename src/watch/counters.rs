//! A cgroup's memory counters, read from files that are already open into a buffer on the stack.

use protocol::counter;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// `memory.events` or `memory.events.local`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Events {
    /// How often the limit was hit with nothing left to reclaim.
    pub oom: Option<u64>,
    pub oom_kill: Option<u64>,
    /// How often memory had to be reclaimed at `memory.max` or `memory.high`.
    pub touches: u64,
}

/// `memory.stat`, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stat {
    pub anon: Option<u64>,
    pub shmem: Option<u64>,
    /// Without `shmem`, so the kernel can drop it.
    pub file_cache: Option<u64>,
    /// The rest are 0 if the kernel lacks them. These are file names and inodes that it can drop.
    pub name_cache: u64,
    pub mapped: u64,
    pub swap_cached: u64,
    /// These four count events or pages.
    pub faults: u64,
    pub major_faults: u64,
    pub file_refaults: u64,
    pub swap_refaults: u64,
}

impl Events {
    pub fn read(file: &File) -> Self {
        with_text(file, |text| Self {
            oom: counter(text, "oom"),
            oom_kill: counter(text, "oom_kill"),
            touches: ["max", "high"]
                .iter()
                .filter_map(|key| counter(text, key))
                .sum(),
        })
    }
}

impl Stat {
    pub fn read(file: &File) -> Self {
        with_text(file, |text| {
            let cache = counter(text, "active_file").zip(counter(text, "inactive_file"));
            let or_zero = |key| counter(text, key).unwrap_or(0);
            Self {
                name_cache: or_zero("slab_reclaimable"),
                mapped: or_zero("file_mapped"),
                swap_cached: or_zero("swapcached"),
                faults: or_zero("pgfault"),
                major_faults: or_zero("pgmajfault"),
                // Before Linux 5.9 it has the shorter name.
                file_refaults: or_zero("workingset_refault_file") + or_zero("workingset_refault"),
                swap_refaults: or_zero("workingset_refault_anon"),
                anon: counter(text, "anon"),
                shmem: counter(text, "shmem"),
                file_cache: cache.map(|(active, inactive)| active.saturating_add(inactive)),
            }
        })
    }
}

/// A file of one size. `None` for `max`.
pub fn read_bytes(file: &File) -> Option<u64> {
    with_text(file, |text| text.trim().parse().ok())
}

/// Of `cgroup.events`.
pub fn is_populated(file: &File) -> bool {
    with_text(file, |text| counter(text, "populated") == Some(1))
}

/// What cannot be read is empty.
pub fn with_text<T>(file: &File, parse: impl FnOnce(&str) -> T) -> T {
    let mut buffer = [0; 4096];
    let length = file.read_at(&mut buffer, 0).unwrap_or(0);
    parse(str::from_utf8(&buffer[..length]).unwrap_or_default())
}
