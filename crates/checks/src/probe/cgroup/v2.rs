//! The files of cgroup v2.

use super::limits::{Cgroups, Controller, Memory, limit, memory_stat, quota, read_pids, sum};
use super::locate::Location;
use crate::files::{Attributes, Reading, optional};
use protocol::counter;
use protocol::finding::Limit;

pub(super) fn read(location: &Location, cgroups: &mut Cgroups) -> Reading<()> {
    for level in location.levels() {
        let (cgroup, dir) = level?;
        let memory = cgroups.note(Controller::Memory, read_memory(cgroup, &dir));
        cgroups.memory.extend(memory);
        let cpus = cgroups.note(Controller::Cpu, cpu_max(&dir));
        cgroups.cpu.extend(cpus.map(|cpus| quota(cgroup, &dir, cpus)));
        let pids = cgroups.note(Controller::Pids, read_pids(cgroup, &dir));
        cgroups.pids.extend(pids);
        if cgroups.oom_kills.is_none() {
            cgroups.oom_kills = dir.parse("memory.events", |text| counter(text, "oom_kill")).ok();
        }
    }
    Ok(())
}

/// Until it execs, each task is a copy of slurmstepd. That memory comes back before the program needs any.
pub(super) fn free_waiting_tasks(step: &Location, tasks: u32, cgroups: &mut Cgroups) {
    let held = |level: usize| {
        let (_, dir) = step.levels().nth(level)?.ok()?;
        Some(
            dir.number("memory.current").ok()?.saturating_sub(sum(&dir.text("memory.stat").ok()?, &["file"])),
        )
    };
    // The level above the tasks' also has slurmstepd, which stays.
    let copies = held(1).unwrap_or(0) / (u64::from(tasks) + 1) * u64::from(tasks);
    for level in &mut cgroups.memory {
        level.reclaimable += if level.cgroup == step.path { held(0).unwrap_or(0) } else { copies };
    }
}

fn read_memory(cgroup: &str, dir: &Attributes) -> Reading<Option<Memory>> {
    let limits @ [max, high, swap_max] =
        [limit(dir, "memory.max")?, limit(dir, "memory.high")?, limit(dir, "memory.swap.max")?];
    if limits == [Limit::Unlimited; 3] {
        return Ok(None);
    }
    let stat = memory_stat(dir, "file").or_else(|_| memory_stat(dir, "inactive_file"))?;
    let tmpfs = sum(&stat, &["shmem"]);
    // `file` includes tmpfs, which cannot be dropped.
    let cache = match counter(&stat, "inactive_file") {
        Some(_) => sum(&stat, &["active_file", "inactive_file"]),
        None => sum(&stat, &["file"]).saturating_sub(tmpfs),
    };
    Ok(Some(Memory {
        cgroup: cgroup.into(),
        max,
        high,
        used: dir.number("memory.current")?,
        reclaimable: cache.saturating_add(sum(&stat, &["slab_reclaimable"])),
        tmpfs,
        swap_max,
        swap_used: optional(dir.number("memory.swap.current"))?.unwrap_or(0),
    }))
}

/// `cpu.max` as a number of CPUs.
pub fn cpu_max(dir: &Attributes) -> Reading<Option<f64>> {
    let parse = |text: &str| match text.split_once(' ').unwrap_or((text, "100000")) {
        ("max", _) => Some(None),
        (quota, period) => {
            let (quota, period): (u64, u64) = (quota.parse().ok()?, period.parse().ok()?);
            (quota > 0 && period > 0).then(|| Some(quota as f64 / period as f64))
        }
    };
    Ok(optional(dir.parse("cpu.max", parse))?.flatten())
}
