//! Reads the counters that tell what a job needs, and whether its step thrashes.

use super::cgroup::{JOB, Memory, STEP};
use super::counters::{read_bytes, with_text};
use crate::os::with_timeout;
use nix::fcntl::OFlag;
use nix::unistd::{SysconfVar, sysconf};
use protocol::counter;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::time::Duration;
use step::memory::sample::{Paging, Sample};
use step::signs::counters::{Stat, size_of_mapped_file};

const MOST_PROCESSES: usize = 32;
const LONGEST_MAPS: u64 = 1 << 20;
const MAPS_TIMEOUT: Duration = Duration::from_secs(1);
const USUAL_PAGE_SIZE: u64 = 4096;

/// The files that only samples need, held open from the first sample on.
pub struct Sampler {
    /// A write resets it, for this descriptor alone.
    peak: Option<File>,
    job_swap: Option<File>,
    step_swap: Option<File>,
    cpu: Option<File>,
}

impl Sampler {
    pub fn open(memory: &Memory) -> Self {
        let job = &memory.levels[JOB].dir;
        let step = &memory.levels[STEP].dir;
        Self {
            peak: job
                .file_with("memory.peak", OFlag::O_RDWR)
                .or_else(|_| job.file("memory.peak"))
                .ok(),
            job_swap: job.file("memory.swap.current").ok(),
            step_swap: step.file("memory.swap.current").ok(),
            cpu: step.file("cpu.stat").ok(),
        }
    }

    pub fn read(&self, memory: &Memory) -> Option<Sample> {
        let job = &memory.levels[JOB];
        // The kernel adds up its statistics late, so the cache is read on both sides of the total.
        let earlier = job.stat();
        let peak = self.peak.as_ref().and_then(read_bytes);
        let peak_was_reset = self.reset_peak();
        let charged = job.current()?;
        let stat = job.stat();
        let step_stat = memory.levels[STEP].stat();
        Some(Sample {
            charged,
            cache: stat.file_cache?.max(earlier.file_cache?) + stat.name_cache,
            mapped_files: stat.mapped.saturating_sub(stat.shmem?),
            unmapped_tmpfs: stat.shmem?.saturating_sub(stat.mapped),
            swapped: bytes_or_zero(&self.job_swap).saturating_sub(stat.swap_cached),
            peak,
            peak_was_reset,
            limit_hits: memory.limit_touches(),
            step: self.read_paging(memory, &step_stat)?,
        })
    }

    /// Returns whether the kernel has accepted the reset.
    fn reset_peak(&self) -> bool {
        let Some(mut peak) = self.peak.as_ref() else {
            return false;
        };
        peak.write_all(b"0").is_ok()
    }

    fn read_paging(&self, memory: &Memory, stat: &Stat) -> Option<Paging> {
        let limit_of = |level: usize| {
            let is_the_steps = level == STEP;
            Some((memory.levels[level].tighter_limit()?, is_the_steps))
        };
        Some(Paging {
            limit: [JOB, STEP].into_iter().filter_map(limit_of).min(),
            pinned: stat.pinned()?,
            swapped: bytes_or_zero(&self.step_swap),
            mappings: 0,
            faults: stat.faults,
            major_faults: stat.major_faults,
            file_refaults: stat.file_refaults,
            swap_refaults: stat.swap_refaults,
            user_microseconds: with_text(self.cpu.as_ref()?, |text| counter(text, "user_usec"))?,
        })
    }
}

fn bytes_or_zero(file: &Option<File>) -> u64 {
    file.as_ref().and_then(read_bytes).unwrap_or(0)
}

pub fn page_size() -> u64 {
    match sysconf(SysconfVar::PAGE_SIZE) {
        Ok(Some(size)) => size.unsigned_abs(),
        _ => USUAL_PAGE_SIZE,
    }
}

/// A process, and how much of files it has mapped.
pub struct Mapper {
    pub name: String,
    pub bytes: u64,
}

/// Finds the process that has mapped most of files. The work is done in a thread, since `maps` waits for a lock of the process.
pub fn largest_mapper(memory: &Memory) -> Option<Mapper> {
    let threads = memory.threads();
    let find = move || {
        let mappers = threads
            .iter()
            .take(MOST_PROCESSES)
            .filter_map(|pid| mapper(*pid));
        mappers.max_by_key(|mapper| mapper.bytes)
    };
    with_timeout(MAPS_TIMEOUT, find).ok()?
}

fn mapper(pid: i32) -> Option<Mapper> {
    let file = File::open(format!("/proc/{pid}/maps")).ok()?;
    let maps = BufReader::new(file.take(LONGEST_MAPS));
    let bytes = maps
        .lines()
        .map_while(Result::ok)
        .filter_map(|line| size_of_mapped_file(&line))
        .sum();
    let name = std::fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
    Some(Mapper {
        name: name.trim_end().into(),
        bytes,
    })
}
