//! The ways to die that leave no kill: a full /dev/shm, and a stall at `memory.high`.

use super::explain::Report;
use super::memory::{JOB, Level, Memory, STEP};
use crate::finding::{Bytes, Finding, Id, Limit, MIB, Owner};
use crate::probe::root::Access;
use crate::probe::shm::Shm;
use crate::report::StepId;
use nix::fcntl::OFlag;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;

/// Stalled for a fifth of two seconds, the shortest window that needs no real-time thread.
const TRIGGER: &[u8] = b"some 400000 2000000\0";

pub fn shm_exhausted(shm: &OwnedFd, status: i32, rank: u32, step: StepId) -> Option<Report> {
    // A shell passes its child's signal on as 128 plus its number.
    let is_bus_error = libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == libc::SIGBUS
        || libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == 128 + libc::SIGBUS;
    let has_failed = libc::WIFEXITED(status)
        && ![0, crate::finding::EXIT_REFUSED.into()].contains(&libc::WEXITSTATUS(status))
        || libc::WIFSIGNALED(status) && [libc::SIGABRT, libc::SIGSEGV].contains(&libc::WTERMSIG(status));
    if !is_bus_error && !has_failed {
        return None;
    }
    let shm = Shm::from_statvfs(&nix::sys::statvfs::fstatvfs(shm).ok()?, Access::Granted);
    let (Limit::Bytes(size), Limit::Bytes(free)) = (shm.size, shm.free) else { return None };
    // A dying task's unlinked files are gone by now, so a bus error needs less evidence.
    let nearly_none = if is_bus_error { 128 * MIB } else { (size / 16).min(16 * MIB) };
    let state = match shm.free_inodes {
        Some(0) => "out of inodes".into(),
        _ if free <= nearly_none => format!("down to {} free of {}", Bytes(free), Bytes(size)),
        _ => return None,
    };
    let fate = if is_bus_error { "died of a bus error" } else { "failed" };
    let mut report = Report::new(
        Finding::fail(Id::ShmExhausted, Owner::Job, format!("rank {rank} of step {step} {fate} with /dev/shm {state}"))
            .cause("a write to shared memory that finds no room ends in a bus error or 'No space left on device'")
            .fix("remove files from /dev/shm, use fewer workers or smaller batches, or enlarge it (containers: --shm-size)"),
    );
    report.field("rank", rank);
    report.field("size", size);
    report.field("free", free);
    Some(report)
}

pub struct Throttle {
    pub trigger: File,
    level: usize,
    high: u64,
    max: Option<u64>,
}

impl Throttle {
    /// `None` unless the step can be throttled before it is killed.
    pub fn arm(memory: &Memory) -> Option<Self> {
        let lowest = |limit_of: fn(&Level) -> Option<u64>| {
            [JOB, STEP]
                .into_iter()
                .filter_map(|level| Some((level, limit_of(&memory.levels[level])?)))
                .min_by_key(|(_, limit)| *limit)
        };
        let (level, high) = lowest(Level::high)?;
        let max = lowest(Level::max).map(|(_, max)| max);
        if max.is_some_and(|max| max <= high) {
            return None;
        }
        let mut trigger = memory.levels[STEP].dir.dir.file_with("memory.pressure", OFlag::O_RDWR).ok()?;
        trigger.write_all(TRIGGER).ok()?;
        Some(Self { trigger, level, high, max })
    }

    /// File cache also causes pressure at the limit, but is simply dropped.
    pub fn diagnose(&self, memory: &Memory, step: StepId) -> Option<Report> {
        let pinned = memory.stat(self.level, "anon")?.saturating_add(memory.stat(self.level, "shmem")?);
        if pinned < self.high / 10 * 9 {
            return None;
        }
        let kill = self.max.map_or(String::new(), |max| format!(", and kills only at {}", Bytes(max)));
        let mut report = Report::new(
            Finding::warn(
                Id::MemoryThrottled,
                Owner::Job,
                format!("step {step} is stalled: it holds {} that cannot be reclaimed", Bytes(pinned)),
            )
            .cause(format!("the kernel slows it to a crawl above {} (memory.high){kill}", Bytes(self.high)))
            .fix(format!(
                "use less memory, or ask for more than --mem={}",
                Bytes(pinned.max(self.high)).slurm_syntax()
            )),
        );
        report.field("high", self.high);
        report.field("held", pinned);
        Some(report)
    }
}
