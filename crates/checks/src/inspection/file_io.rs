//! What a step's processes have read and written so far.

use super::census::{Census, read};
use protocol::counter;
use protocol::finding::MIB;
use serde::{Deserialize, Serialize};

/// A monitoring thread reads /proc for ever.
const IDLE_READING: u64 = MIB;

/// The bytes that all of a step's processes have read and written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileIo {
    /// It changes when a process starts or ends.
    sum_of_pids: u64,
    /// This includes pipes and terminals, and what a disk did for mapped files.
    written: u64,
    read: u64,
}

impl FileIo {
    /// Returns `None` if a process hides from us or has just exited.
    pub fn of(census: &Census) -> Option<Self> {
        let mut io = Self::default();
        for process in &census.processes {
            let text = read(format!("/proc/{}/io", process.pid))?;
            io.sum_of_pids += u64::from(process.pid);
            io.read += counter(&text, "rchar:")?;
            io.written += counter(&text, "wchar:")?
                + counter(&text, "read_bytes:")?
                + counter(&text, "write_bytes:")?;
        }
        Some(io)
    }

    /// Whether the same processes have written nothing and read next to nothing.
    pub fn is_still_since(self, before: Self) -> bool {
        self.sum_of_pids == before.sum_of_pids
            && self.written == before.written
            && self.read.abs_diff(before.read) < IDLE_READING
    }
}
