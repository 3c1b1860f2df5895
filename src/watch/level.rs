//! One cgroup on the way from the step's to the root, with its memory files held open.

use super::counters::{read_bytes, read_events, read_stat};
use std::fs::File;
use step::signs::counters::Stat;
use sys::Dir;

pub struct Level {
    pub cgroup: String,
    pub dir: Dir,
    pub local_events: Option<File>,
    max: Option<File>,
    high: Option<File>,
    current: Option<File>,
    stat: Option<File>,
    /// This level's own limit had been hit this often when we last looked.
    hits: u64,
    first_max: Option<u64>,
}

impl Level {
    /// Opens the files now, since opening a file takes memory, which the job may have none of later.
    pub fn open(cgroup: &str, dir: Dir) -> Self {
        let open = |name: &str| dir.file(name).ok();
        let mut level = Self {
            cgroup: cgroup.into(),
            local_events: open("memory.events.local"),
            max: open("memory.max"),
            high: open("memory.high"),
            current: open("memory.current"),
            stat: open("memory.stat"),
            hits: 0,
            first_max: None,
            dir,
        };
        level.hits = level.read_hits();
        level.first_max = level.max();
        level
    }

    fn read_hits(&self) -> u64 {
        let Some(file) = &self.local_events else {
            return 0;
        };
        read_events(file).oom.unwrap_or(0)
    }

    /// Says whether this level's own limit has been hit since the last call.
    pub fn take_new_hit(&mut self) -> bool {
        let before = self.hits;
        self.hits = self.read_hits();
        self.hits > before
    }

    /// Says whether it had been hit when we last looked.
    pub fn was_ever_hit(&self) -> bool {
        self.hits > 0
    }

    pub fn max(&self) -> Option<u64> {
        read_bytes(self.max.as_ref()?)
    }

    /// Says whether `memory.max` is lower than it was at the step's start.
    pub fn was_lowered(&self) -> bool {
        match (self.max(), self.first_max) {
            (Some(now), Some(first)) => now < first,
            _ => false,
        }
    }

    pub fn high(&self) -> Option<u64> {
        read_bytes(self.high.as_ref()?)
    }

    pub fn stat(&self) -> Stat {
        self.stat.as_ref().map(read_stat).unwrap_or_default()
    }

    pub fn current(&self) -> Option<u64> {
        read_bytes(self.current.as_ref()?)
    }

    /// Returns the size at which the kernel first kills or throttles.
    pub fn tighter_limit(&self) -> Option<u64> {
        [self.max(), self.high()].into_iter().flatten().min()
    }

    /// Returns what is left below the tighter limit, with file cache counted as free.
    pub fn headroom(&self) -> Option<u64> {
        let limit = self.tighter_limit()?;
        let current = self.current()?;
        let pinned = current.saturating_sub(self.stat().file_cache.unwrap_or(0));
        Some(limit.saturating_sub(pinned))
    }

    /// Returns what is left below `memory.max`, with file cache counted as used.
    pub fn room(&self) -> Option<u64> {
        Some(self.max()?.saturating_sub(self.current()?))
    }
}
