//! What is in use on the node before any task of the step exists.
//!
//! Outside `strict`, tasks start while the checks run. With these figures, what they take is not held against them.

use super::light_process;
use super::step_cgroup::StepCgroup;
use nix::sys::stat::stat;
use nix::sys::statvfs::statvfs;
use protocol::probe::{CgroupUse, FreeRoom, InUse, MemoryUse};
use std::ffi::CStr;
use std::path::Path;
use std::time::Duration;
use sys::Dir;

pub fn read(cgroup: Option<&StepCgroup>, deadline: Duration) -> InUse {
    // SAFETY: it makes only system calls, on paths that are C strings already.
    let rooms =
        unsafe { light_process::within(deadline, || [free_room(c"/dev/shm"), free_room(c"/tmp")]) };
    InUse {
        file_systems: rooms.into_iter().flatten().flatten().collect(),
        cgroups: cgroup.map(cgroups_above).unwrap_or_default(),
    }
}

#[allow(clippy::useless_conversion, reason = "the types differ by platform")]
fn free_room(directory: &CStr) -> Option<FreeRoom> {
    let room = statvfs(directory).ok()?;
    Some(FreeRoom {
        device: stat(directory).ok()?.st_dev,
        bytes: u64::from(room.blocks_available()).saturating_mul(room.fragment_size().into()),
        inodes: room.files_available().into(),
    })
}

/// Reads the job's cgroup and those above it. The step's own hold no task yet.
fn cgroups_above(step: &StepCgroup) -> Vec<CgroupUse> {
    const LEVELS_OF_THE_STEP: usize = 2;
    let mut levels = Vec::new();
    for path in Path::new(&step.path)
        .ancestors()
        .skip(LEVELS_OF_THE_STEP)
        .filter_map(Path::to_str)
    {
        let Ok(dir) = step.mount.subdir(path) else {
            continue;
        };
        // The statistics are costly to read, and matter only under a limit. Slurm sets the job's limit later.
        let is_the_jobs = levels.is_empty();
        let memory = if is_the_jobs || number(&dir, "memory.max").is_some() {
            memory_use(&dir)
        } else {
            None
        };
        levels.push(CgroupUse {
            path: path.into(),
            memory,
            pids: number(&dir, "pids.current"),
        });
    }
    levels
}

fn memory_use(dir: &Dir) -> Option<MemoryUse> {
    Some(MemoryUse {
        current: number(dir, "memory.current")?,
        stat: dir.text("memory.stat")?,
    })
}

fn number(dir: &Dir, name: &str) -> Option<u64> {
    dir.text(name)?.trim().parse().ok()
}
