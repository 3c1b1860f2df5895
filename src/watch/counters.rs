//! Reads a cgroup's counters, from files that are already open into a buffer on the stack.

use protocol::counter;
use std::fs::File;
use std::os::unix::fs::FileExt;
use step::signs::counters::{Events, Stat};

const BUFFER_SIZE: usize = 4096;

pub fn read_events(file: &File) -> Events {
    with_text(file, Events::parse)
}

pub fn read_stat(file: &File) -> Stat {
    with_text(file, Stat::parse)
}

/// Reads a file that holds one size. It returns `None` for `max`.
pub fn read_bytes(file: &File) -> Option<u64> {
    with_text(file, |text| text.trim().parse().ok())
}

/// Reads from `cgroup.events` whether the cgroup still has a process.
pub fn is_populated(file: &File) -> bool {
    with_text(file, |text| counter(text, "populated") == Some(1))
}

/// Hands the file's text to `parse`. A file that cannot be read counts as empty.
pub fn with_text<T>(file: &File, parse: impl FnOnce(&str) -> T) -> T {
    let mut buffer = [0; BUFFER_SIZE];
    let length = file.read_at(&mut buffer, 0).unwrap_or(0);
    parse(str::from_utf8(&buffer[..length]).unwrap_or_default())
}
