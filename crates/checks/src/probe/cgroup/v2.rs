//! The files of cgroup v2.

use super::limits::{Cgroups, Controller, Memory, limit, memory_stat, quota, read_pids, sum};
use super::locate::Location;
use crate::files::{Attributes, Reading, optional};
use protocol::counter;
use protocol::finding::Limit;
use protocol::probe::{InUse, MemoryUse};

/// The kernel's period, in microseconds, where `cpu.max` names none.
const DEFAULT_PERIOD: &str = "100000";

pub(super) fn read(location: &Location, cgroups: &mut Cgroups) -> Reading<()> {
    for level in location.levels() {
        let (cgroup, dir) = level?;
        let memory = cgroups.note(Controller::Memory, read_memory(cgroup, &dir));
        cgroups.memory.extend(memory);
        if let Some(cpus) = cgroups.note(Controller::Cpu, cpu_max(&dir)) {
            cgroups.cpu.push(quota(cgroup, &dir, cpus));
        }
        let pids = cgroups.note(Controller::Pids, read_pids(cgroup, &dir));
        cgroups.pids.extend(pids);
        if cgroups.oom_kills.is_none() {
            cgroups.oom_kills = dir
                .parse("memory.events", |text| counter(text, "oom_kill"))
                .ok();
        }
    }
    Ok(())
}

/// Takes out of `cgroups` what the step's own tasks have used since they started.
pub(super) fn go_back_to(before: &InUse, step: &Location, tasks: u32, cgroups: &mut Cgroups) {
    let earlier = |path: &str| before.cgroups.iter().find(|level| level.path == path);
    for level in &mut cgroups.memory {
        if level.cgroup == step.path {
            set_use(level, &MemoryUse::default());
        } else if let Some(memory) = earlier(&level.cgroup).and_then(|level| level.memory.as_ref())
        {
            set_use(level, memory);
        }
    }
    for level in &mut cgroups.pids {
        if let Some(pids) = earlier(&level.cgroup).and_then(|level| level.pids) {
            level.current = pids + u64::from(tasks);
        }
    }
}

fn set_use(level: &mut Memory, MemoryUse { current, stat }: &MemoryUse) {
    level.used = *current;
    level.tmpfs = sum(stat, &["shmem"]);
    // `file` includes tmpfs, which cannot be dropped.
    let cache = match counter(stat, "inactive_file") {
        Some(_) => sum(stat, &["active_file", "inactive_file"]),
        None => sum(stat, &["file"]).saturating_sub(level.tmpfs),
    };
    level.reclaimable = cache.saturating_add(sum(stat, &["slab_reclaimable"]));
}

fn read_memory(cgroup: &str, dir: &Attributes) -> Reading<Option<Memory>> {
    let max = limit(dir, "memory.max")?;
    let high = limit(dir, "memory.high")?;
    let swap_max = limit(dir, "memory.swap.max")?;
    if max == Limit::Unlimited && high == Limit::Unlimited && swap_max == Limit::Unlimited {
        return Ok(None);
    }
    let stat = memory_stat(dir, "file").or_else(|_| memory_stat(dir, "inactive_file"))?;
    let current = dir.number("memory.current")?;
    let swap_used = optional(dir.number("memory.swap.current"))?.unwrap_or(0);
    let mut level = Memory {
        cgroup: cgroup.into(),
        max,
        high,
        used: 0,
        reclaimable: 0,
        tmpfs: 0,
        swap_max,
        swap_used,
    };
    set_use(&mut level, &MemoryUse { current, stat });
    Ok(Some(level))
}

/// `cpu.max` as a number of CPUs.
pub fn cpu_max(dir: &Attributes) -> Reading<Option<f64>> {
    Ok(optional(dir.parse("cpu.max", parse_cpu_max))?.flatten())
}

/// Returns `None` for a malformed text, and `Some(None)` for one that sets no quota.
fn parse_cpu_max(text: &str) -> Option<Option<f64>> {
    let (quota, period) = text.split_once(' ').unwrap_or((text, DEFAULT_PERIOD));
    if quota == "max" {
        return Some(None);
    }
    let quota: u64 = quota.parse().ok()?;
    let period: u64 = period.parse().ok()?;
    if quota == 0 || period == 0 {
        return None;
    }
    Some(Some(quota as f64 / period as f64))
}
