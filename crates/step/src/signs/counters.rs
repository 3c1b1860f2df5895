//! Parsers for a cgroup's memory counters, and for a process's mappings. They do not allocate.

use protocol::counter;

/// The counters in `memory.events` or `memory.events.local`.
pub struct Events {
    /// The limit was hit this often with nothing left to reclaim.
    pub oom: Option<u64>,
    pub oom_kill: Option<u64>,
    /// Memory had to be reclaimed this often at `memory.max` or `memory.high`.
    pub touches: u64,
}

/// The figures in `memory.stat`. Sizes are in bytes, and a plain number is 0 if the kernel lacks it.
#[derive(Default)]
pub struct Stat {
    pub anon: Option<u64>,
    pub shmem: Option<u64>,
    /// This leaves out `shmem`, so the kernel can drop all of it.
    pub file_cache: Option<u64>,
    /// These are file names and inodes that the kernel can drop.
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
    pub fn parse(text: &str) -> Self {
        Self {
            oom: counter(text, "oom"),
            oom_kill: counter(text, "oom_kill"),
            touches: counter(text, "max").unwrap_or(0) + counter(text, "high").unwrap_or(0),
        }
    }
}

impl Stat {
    pub fn parse(text: &str) -> Self {
        let or_zero = |key| counter(text, key).unwrap_or(0);
        Self {
            anon: counter(text, "anon"),
            shmem: counter(text, "shmem"),
            file_cache: file_cache(text),
            name_cache: or_zero("slab_reclaimable"),
            mapped: or_zero("file_mapped"),
            swap_cached: or_zero("swapcached"),
            faults: or_zero("pgfault"),
            major_faults: or_zero("pgmajfault"),
            // Before Linux 5.9 this counter has the shorter name.
            file_refaults: or_zero("workingset_refault_file") + or_zero("workingset_refault"),
            swap_refaults: or_zero("workingset_refault_anon"),
        }
    }

    /// Returns what the kernel cannot simply drop: process memory and tmpfs files.
    pub fn pinned(&self) -> Option<u64> {
        Some(self.anon?.saturating_add(self.shmem?))
    }
}

fn file_cache(stat: &str) -> Option<u64> {
    let active = counter(stat, "active_file")?;
    let inactive = counter(stat, "inactive_file")?;
    Some(active.saturating_add(inactive))
}

/// Reads a line of `/proc/PID/maps`. Plain memory and whatever lies in /dev do not count as files.
pub fn size_of_mapped_file(line: &str) -> Option<u64> {
    let (range, rest) = line.split_once(' ')?;
    if !rest.contains('/') || rest.contains(" /dev/") {
        return None;
    }
    let (start, end) = range.split_once('-')?;
    let start = u64::from_str_radix(start, 16).ok()?;
    let end = u64::from_str_radix(end, 16).ok()?;
    end.checked_sub(start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_limits_count_as_touches() {
        let events = Events::parse("low 0\nhigh 2\nmax 3\noom 1\noom_kill 4\n");
        assert_eq!(events.touches, 5);
        assert_eq!(events.oom, Some(1));
        assert_eq!(events.oom_kill, Some(4));
    }

    #[test]
    fn a_sum_is_unknown_if_one_of_its_parts_is() {
        let stat = Stat::parse("anon 5\nshmem 2\nactive_file 1\nworkingset_refault 9\n");
        assert_eq!(stat.pinned(), Some(7));
        assert_eq!(stat.file_cache, None);
        assert_eq!(stat.file_refaults, 9);
    }

    #[test]
    fn only_mapped_files_have_a_size() {
        let size = |name| size_of_mapped_file(&format!("1000-3000 r--p 0 08:01 7 {name}"));
        assert_eq!(size("/data/index"), Some(0x2000));
        assert_eq!(size("/dev/nvidia0"), None);
        assert_eq!(size("[heap]"), None);
    }
}
