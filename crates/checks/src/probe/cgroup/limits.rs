//! What a cgroup limits, and the files that v1 and v2 have in common.

use crate::files::{Attributes, Reading, Root, Unreadable, optional};
use protocol::counter;
use protocol::finding::Limit;

/// cgroup v1 writes "no limit" as the largest number of whole pages, which is above this.
const NO_LIMIT_ON_V1: u64 = 1 << 62;

/// The limits of a cgroup and of all its ancestors.
#[derive(Clone, Debug, Default)]
pub struct Cgroups {
    pub memory_on_v1: bool,
    /// Each holds only the levels that set a limit, innermost first.
    pub memory: Vec<Memory>,
    pub cpu: Vec<Quota>,
    pub pids: Vec<Pids>,
    /// The count comes from the innermost cgroup that keeps one.
    pub oom_kills: Option<u64>,
    /// This is the whole machine's.
    pub free_swap: u64,
    pub unreadable: Vec<(Controller, Unreadable)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Controller {
    Memory,
    Cpu,
    Pids,
}

/// One level's memory limits and their use, in bytes.
#[derive(Clone, Debug)]
pub struct Memory {
    pub cgroup: String,
    pub max: Limit,
    pub high: Limit,
    pub used: u64,
    /// File cache and kernel caches, which the kernel gives up before it kills.
    pub reclaimable: u64,
    pub tmpfs: u64,
    pub swap_max: Limit,
    pub swap_used: u64,
}

/// One level's limit on CPU time, and how much it has held processes back.
#[derive(Clone, Debug)]
pub struct Quota {
    pub cgroup: String,
    pub cpus: f64,
    pub throttled_periods: u64,
    pub throttled_seconds: f64,
}

/// One level's limit on processes and threads.
#[derive(Clone, Debug)]
pub struct Pids {
    pub cgroup: String,
    pub max: u64,
    pub current: u64,
}

impl Memory {
    /// What would still be in use after the kernel had dropped every cache.
    pub fn pinned(&self) -> u64 {
        self.used.saturating_sub(self.reclaimable)
    }
}

impl Cgroups {
    /// The lowest hard limit of any level.
    pub fn memory_limit(&self) -> Limit {
        self.memory
            .iter()
            .map(|level| level.max)
            .min()
            .unwrap_or(Limit::Unlimited)
    }

    /// The files in memory that are charged to this job. Slurm's cgroup for all jobs ends in `.scope`.
    pub fn jobs_tmpfs(&self) -> Option<u64> {
        let is_within_job = |level: &&Memory| {
            !level.cgroup.ends_with(".scope") && !level.cgroup.ends_with(".slice")
        };
        self.memory
            .iter()
            .filter(is_within_job)
            .map(|level| level.tmpfs)
            .max()
    }

    /// How much more can be swapped out, within the machine's swap and every level's limit.
    pub fn swap_room(&self) -> u64 {
        let rooms = self
            .memory
            .iter()
            .filter_map(|level| Some(level.swap_max.bytes()?.saturating_sub(level.swap_used)));
        rooms.fold(self.free_swap, u64::min)
    }

    /// How much more fits before an OOM kill, and the level that would kill.
    pub fn headroom(&self) -> Option<(u64, &Memory)> {
        let rooms = self
            .memory
            .iter()
            .filter_map(|level| Some((level.max.bytes()?.saturating_sub(level.pinned()), level)));
        let (room, level) = rooms.min_by_key(|(room, _)| *room)?;
        Some((room.saturating_add(self.swap_room()), level))
    }

    /// The level with the lowest quota.
    pub fn cpu_quota(&self) -> Option<&Quota> {
        self.cpu.iter().min_by(|a, b| a.cpus.total_cmp(&b.cpus))
    }

    /// The level with the least room for more processes.
    pub fn pids_limit(&self) -> Option<&Pids> {
        self.pids
            .iter()
            .min_by_key(|level| level.max.saturating_sub(level.current))
    }

    /// Passes on what was read, or else remembers why the controller is unreadable.
    pub(super) fn note<T>(
        &mut self,
        controller: Controller,
        reading: Reading<Option<T>>,
    ) -> Option<T> {
        match reading {
            Ok(found) => found,
            Err(error) => {
                self.unreadable.push((controller, error));
                None
            }
        }
    }
}

/// One value of /proc/meminfo, in bytes.
pub fn meminfo(root: &Root, key: &str) -> Option<u64> {
    let text = root.read("/proc/meminfo").ok()?;
    let kib = counter(&text, &format!("{key}:"))?;
    kib.checked_mul(1024)
}

/// Parses a number, or either version's way of saying that there is no limit.
pub fn parse_limit(text: &str) -> Option<Limit> {
    let text = text.trim();
    if text == "max" {
        return Some(Limit::Unlimited);
    }
    let bytes: u64 = text.parse().ok()?;
    if bytes >= NO_LIMIT_ON_V1 {
        return Some(Limit::Unlimited);
    }
    Some(Limit::Bytes(bytes))
}

/// A missing file means that the controller is off at this level.
pub fn limit(dir: &Attributes, name: &str) -> Reading<Limit> {
    Ok(optional(dir.parse(name, parse_limit))?.unwrap_or(Limit::Unlimited))
}

/// Adds up the values of `keys` in a file of `key value` lines.
pub(super) fn sum(stat: &str, keys: &[&str]) -> u64 {
    keys.iter()
        .filter_map(|key| counter(stat, key))
        .fold(0, u64::saturating_add)
}

/// Reads memory.stat, which must have the key `needed`.
/// Without the cache figures, a cgroup that is merely full of cache would look doomed.
pub(super) fn memory_stat(dir: &Attributes, needed: &str) -> Reading<String> {
    dir.parse("memory.stat", |text| {
        counter(text, needed).map(|_| text.to_owned())
    })
}

pub(super) fn read_pids(cgroup: &str, dir: &Attributes) -> Reading<Option<Pids>> {
    let Limit::Bytes(max) = limit(dir, "pids.max")? else {
        return Ok(None);
    };
    Ok(Some(Pids {
        cgroup: cgroup.into(),
        max,
        current: dir.number("pids.current")?,
    }))
}

pub(super) fn quota(cgroup: &str, dir: &Attributes, cpus: f64) -> Quota {
    let stat = dir.text("cpu.stat").unwrap_or_default();
    let nanoseconds = counter(&stat, "throttled_time")
        .unwrap_or(sum(&stat, &["throttled_usec"]).saturating_mul(1000));
    Quota {
        cgroup: cgroup.into(),
        cpus,
        throttled_periods: sum(&stat, &["nr_throttled"]),
        throttled_seconds: nanoseconds as f64 / 1e9,
    }
}

/// Parses a rising list such as `0-3,8`.
pub fn parse_cpu_list(text: &str) -> Option<Vec<u64>> {
    const MOST_CPUS: u64 = 1 << 16;
    let mut cpus = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first: u64 = first.parse().ok()?;
        let last: u64 = last.parse().ok()?;
        if first > last
            || last >= MOST_CPUS
            || cpus.last().is_some_and(|previous| *previous >= first)
        {
            return None;
        }
        cpus.extend(first..=last);
    }
    Some(cpus)
}
