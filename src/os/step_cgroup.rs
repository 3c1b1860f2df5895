//! Finds the step's cgroup from slurmstepd's own, and never from a name that a user could choose.

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};
use step::signs::complaints::CgroupError;
use sys::Dir;

pub const CGROUP_MOUNT: &str = "/sys/fs/cgroup";

/// The cgroup of a step's tasks.
pub struct StepCgroup {
    pub mount: Dir,
    pub path: String,
}

impl StepCgroup {
    /// slurmstepd lives in `JOB/step_N/slurm`, and its tasks will live in `JOB/step_N/user`.
    pub fn of_this_stepd() -> Result<Self, CgroupError> {
        let mount = Dir::open(CGROUP_MOUNT.as_ref()).map_err(|error| CgroupError::NoMount {
            path: CGROUP_MOUNT,
            error: error.to_string(),
        })?;
        if !fstatfs(&mount).is_ok_and(|stats| stats.filesystem_type() == CGROUP2_SUPER_MAGIC) {
            return Err(CgroupError::Version1);
        }
        let own = cgroup_of("self").unwrap_or_default();
        match own.strip_suffix("/slurm") {
            Some(step) if mount.subdir(step).is_ok() => Ok(Self {
                path: format!("{step}/user"),
                mount,
            }),
            _ => Err(CgroupError::NotUsedBySlurm),
        }
    }
}

pub fn cgroup_of(pid: impl std::fmt::Display) -> Option<String> {
    let membership = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    membership
        .lines()
        .find_map(|line| line.strip_prefix("0::"))
        .map(String::from)
}
