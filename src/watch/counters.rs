//! A cgroup's memory counters, read from files that are already open into a buffer on the stack.

use crate::probe::cgroup::counter;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// `memory.events` or `memory.events.local`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Events {
    /// How often the limit was hit with nothing left to reclaim.
    pub oom: Option<u64>,
    pub oom_kill: Option<u64>,
}

/// `memory.stat`, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stat {
    pub anon: Option<u64>,
    pub shmem: Option<u64>,
    /// Without `shmem`, so the kernel can drop it.
    pub file_cache: Option<u64>,
}

impl Events {
    pub fn read(file: &File) -> Self {
        with_text(file, |text| Self { oom: counter(text, "oom"), oom_kill: counter(text, "oom_kill") })
    }
}

impl Stat {
    pub fn read(file: &File) -> Self {
        with_text(file, |text| {
            let cache = counter(text, "active_file").zip(counter(text, "inactive_file"));
            Self {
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

/// What cannot be read is empty.
fn with_text<T>(file: &File, parse: impl FnOnce(&str) -> T) -> T {
    let mut buffer = [0; 4096];
    let length = file.read_at(&mut buffer, 0).unwrap_or(0);
    parse(str::from_utf8(&buffer[..length]).unwrap_or_default())
}
