//! The files of cgroup v1, where each controller has a tree of its own.

use super::limits::{
    Cgroups, Controller, Memory, Quota, limit, memory_stat, quota, read_pids, sum,
};
use super::locate::{Hierarchies, Location};
use crate::files::{Attributes, Reading, optional};
use protocol::counter;
use protocol::finding::Limit;

pub(super) fn read(hierarchies: &Hierarchies, cgroups: &mut Cgroups) {
    cgroups.memory_on_v1 = hierarchies.memory.is_some();
    cgroups
        .unreadable
        .extend(hierarchies.unreadable.iter().cloned());
    for level in hierarchies.memory.iter().flat_map(Location::levels) {
        let Some((cgroup, dir)) = cgroups.note(Controller::Memory, level.map(Some)) else {
            continue;
        };
        let memory = cgroups.note(Controller::Memory, read_memory(cgroup, &dir));
        cgroups.memory.extend(memory);
        if cgroups.oom_kills.is_none() {
            cgroups.oom_kills = dir
                .parse("memory.oom_control", |text| counter(text, "oom_kill"))
                .ok();
        }
    }
    for level in hierarchies.cpu.iter().flat_map(Location::levels) {
        let reading = level.and_then(|(cgroup, dir)| read_quota(cgroup, &dir));
        let found = cgroups.note(Controller::Cpu, reading);
        cgroups.cpu.extend(found);
    }
    for level in hierarchies.pids.iter().flat_map(Location::levels) {
        let reading = level.and_then(|(cgroup, dir)| read_pids(cgroup, &dir));
        let pids = cgroups.note(Controller::Pids, reading);
        cgroups.pids.extend(pids);
    }
}

fn read_memory(cgroup: &str, dir: &Attributes) -> Reading<Option<Memory>> {
    let Limit::Bytes(max) = limit(dir, "memory.limit_in_bytes")? else {
        return Ok(None);
    };
    let stat = memory_stat(dir, "total_inactive_file")?;
    Ok(Some(Memory {
        cgroup: cgroup.into(),
        max: Limit::Bytes(max),
        high: Limit::Unlimited,
        used: dir.number("memory.usage_in_bytes")?,
        // v1 does not tell how much of the kernel's memory is cache, and after a `find` nearly all is.
        reclaimable: sum(&stat, &["total_active_file", "total_inactive_file"])
            .saturating_add(dir.number("memory.kmem.usage_in_bytes").unwrap_or(0)),
        tmpfs: sum(&stat, &["total_shmem"]),
        // v1 limits memory and swap together.
        swap_max: match limit(dir, "memory.memsw.limit_in_bytes")? {
            Limit::Bytes(both) => Limit::Bytes(both.saturating_sub(max)),
            Limit::Unlimited => Limit::Unlimited,
        },
        swap_used: sum(&stat, &["total_swap"]),
    }))
}

fn read_quota(cgroup: &str, dir: &Attributes) -> Reading<Option<Quota>> {
    let Some(cpus) = cfs_quota(dir)? else {
        return Ok(None);
    };
    Ok(Some(quota(cgroup, dir, cpus)))
}

/// The quota as a number of CPUs, if there is one.
pub fn cfs_quota(dir: &Attributes) -> Reading<Option<f64>> {
    let microseconds = optional(dir.parse("cpu.cfs_quota_us", |text| text.parse::<i64>().ok()))?;
    let Some(microseconds @ 1..) = microseconds else {
        return Ok(None);
    };
    let period = dir.parse("cpu.cfs_period_us", |text| {
        text.parse::<u32>().ok().filter(|period| *period > 0)
    })?;
    Ok(Some(microseconds as f64 / f64::from(period)))
}
