//! Reads the counters that tell what a job needs, and whether its step thrashes.

use super::cgroup::{JOB, Memory, STEP};
use super::counters::{read_bytes, with_text};
use crate::os::with_timeout;
use nix::fcntl::OFlag;
use protocol::counter;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::time::Duration;
use step::memory::sample::{Paging, Sample};

const MOST_PROCESSES: usize = 32;
const LONGEST_MAPS: u64 = 1 << 20;

pub struct Sampler {
    /// A write resets it, for this descriptor alone.
    peak: Option<File>,
    job_swap: Option<File>,
    step_swap: Option<File>,
    cpu: Option<File>,
}

impl Sampler {
    pub fn open(memory: &Memory) -> Self {
        let (job, step) = (&memory.levels[JOB].dir, &memory.levels[STEP].dir);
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
        let (job, bytes) = (&memory.levels[JOB], |file: &Option<File>| {
            file.as_ref().and_then(read_bytes)
        });
        // The kernel adds up its statistics late, so the cache is read on both sides of the total.
        let (earlier, peak) = (job.stat(), bytes(&self.peak));
        let peak_was_reset = self
            .peak
            .as_ref()
            .is_some_and(|mut peak| peak.write_all(b"0").is_ok());
        let (charged, stat, own) = (job.current()?, job.stat(), memory.levels[STEP].stat());
        let limit_of = |level: usize| Some((memory.levels[level].tighter_limit()?, level == STEP));
        let user_time = |file| with_text(file, |text| counter(text, "user_usec"));
        Some(Sample {
            charged,
            cache: stat.file_cache?.max(earlier.file_cache?) + stat.name_cache,
            mapped_files: stat.mapped.saturating_sub(stat.shmem?),
            swapped: bytes(&self.job_swap)
                .unwrap_or(0)
                .saturating_sub(stat.swap_cached),
            peak,
            peak_was_reset,
            limit_hits: memory.limit_touches(),
            step: Paging {
                limit: [JOB, STEP].into_iter().filter_map(limit_of).min(),
                pinned: own.anon? + own.shmem?,
                swapped: bytes(&self.step_swap).unwrap_or(0),
                mappings: 0,
                faults: own.faults,
                major_faults: own.major_faults,
                file_refaults: own.file_refaults,
                swap_refaults: own.swap_refaults,
                user_microseconds: self.cpu.as_ref().and_then(user_time)?,
            },
        })
    }
}

pub fn page_size() -> u64 {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)
        .ok()
        .flatten()
        .map_or(4096, |size| size.unsigned_abs())
}

/// A process, and how much of files it has mapped.
pub struct Mapper {
    pub name: String,
    pub bytes: u64,
}

/// The process that has mapped most of files. The work is done in a thread, since `maps` waits for a lock of the process.
pub fn largest_mapper(memory: &Memory) -> Option<Mapper> {
    let threads = memory.threads();
    let find = move || {
        let mappers = threads
            .iter()
            .take(MOST_PROCESSES)
            .filter_map(|pid| mapper(*pid));
        mappers.max_by_key(|mapper| mapper.bytes)
    };
    with_timeout(Duration::from_secs(1), find).ok()?
}

fn mapper(pid: i32) -> Option<Mapper> {
    let maps = BufReader::new(
        File::open(format!("/proc/{pid}/maps"))
            .ok()?
            .take(LONGEST_MAPS),
    );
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

fn size_of_mapped_file(line: &str) -> Option<u64> {
    let (range, rest) = line.split_once(' ')?;
    if !rest.contains('/') || rest.contains(" /dev/") {
        return None;
    }
    let (start, end) = range.split_once('-')?;
    u64::from_str_radix(end, 16)
        .ok()?
        .checked_sub(u64::from_str_radix(start, 16).ok()?)
}
