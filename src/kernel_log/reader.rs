//! Reads each record once, and shows it to every parser.

use super::crashes::{self, Crash};
use super::gpu_errors::{self, GpuError};
use super::{kills, record};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

const LARGEST_RECORD: usize = 8192;
const MOST_KEPT: usize = 32;
const MOST_RECORDS: usize = 1 << 20;

pub struct KernelLog {
    file: File,
    buffer: Vec<u8>,
    pub kills: kills::Parser,
    /// These two are of the whole node, and only the latest are kept.
    pub crashes: VecDeque<Crash>,
    pub gpu_errors: VecDeque<GpuError>,
}

impl KernelLog {
    /// Reads only what is logged from now on.
    pub fn open(step_cgroup: &str, task_pids: Vec<i32>) -> io::Result<Self> {
        let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        file.seek(SeekFrom::End(0))?;
        // Not zeros, so that the pages exist before memory runs out.
        let buffer = vec![b' '; LARGEST_RECORD];
        Ok(Self {
            file,
            buffer,
            kills: kills::Parser::new(step_cgroup, task_pids),
            crashes: VecDeque::new(),
            gpu_errors: VecDeque::new(),
        })
    }

    pub fn catch_up(&mut self) {
        for _ in 0..MOST_RECORDS {
            match self.file.read(&mut self.buffer) {
                Ok(length @ 1..) => {
                    if let Some(text) = record::text(&self.buffer[..length]) {
                        self.kills.feed(text);
                        keep(&mut self.crashes, crashes::parse(text));
                        keep(&mut self.gpu_errors, gpu_errors::parse(text));
                    }
                }
                // The next read goes on after the records that were lost.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.kills.note_gap(),
                _ => return,
            }
        }
    }
}

fn keep<T: PartialEq>(latest: &mut VecDeque<T>, new: Option<T>) {
    latest.extend(new.filter(|new| !latest.contains(new)));
    if latest.len() > MOST_KEPT {
        latest.pop_front();
    }
}

impl AsFd for KernelLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
