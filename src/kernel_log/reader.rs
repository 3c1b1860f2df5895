//! Reads each record once, and shows it to every parser.

use super::{kills, record};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

const LARGEST_RECORD: usize = 8192;
const MOST_RECORDS: usize = 1 << 20;

pub struct KernelLog {
    file: File,
    buffer: Vec<u8>,
    pub kills: kills::Parser,
}

impl KernelLog {
    /// Reads only what is logged from now on.
    pub fn open(step_cgroup: &str, task_pids: Vec<i32>) -> io::Result<Self> {
        let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        file.seek(SeekFrom::End(0))?;
        // Not zeros, so that the pages exist before memory runs out.
        let buffer = vec![b' '; LARGEST_RECORD];
        Ok(Self { file, buffer, kills: kills::Parser::new(step_cgroup, task_pids) })
    }

    pub fn catch_up(&mut self) {
        for _ in 0..MOST_RECORDS {
            match self.file.read(&mut self.buffer) {
                Ok(length @ 1..) => {
                    if let Some(text) = record::text(&self.buffer[..length]) {
                        self.kills.feed(text);
                    }
                }
                // The next read goes on after the records that were lost.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.kills.note_gap(),
                _ => return,
            }
        }
    }
}

impl AsFd for KernelLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
