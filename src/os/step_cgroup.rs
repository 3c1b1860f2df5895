//! Finds the step's cgroup from slurmstepd's own, and never from a name that a user could choose.

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};
use sys::Dir;

pub const CGROUP_MOUNT: &str = "/sys/fs/cgroup";

/// The cgroup of a step's tasks.
pub struct StepCgroup {
    pub mount: Dir,
    pub path: String,
}

impl StepCgroup {
    /// slurmstepd lives in `JOB/step_N/slurm`, and its tasks will live in `JOB/step_N/user`.
    pub fn of_this_stepd() -> Result<Self, String> {
        let mount = Dir::open(CGROUP_MOUNT.as_ref())
            .map_err(|error| format!("cannot open {CGROUP_MOUNT}: {error}"))?;
        if !fstatfs(&mount).is_ok_and(|stats| stats.filesystem_type() == CGROUP2_SUPER_MAGIC) {
            return Err("the node uses cgroup v1".into());
        }
        let own = cgroup_of("self").unwrap_or_default();
        match own.strip_suffix("/slurm") {
            Some(step) if mount.subdir(step).is_ok() => Ok(Self {
                path: format!("{step}/user"),
                mount,
            }),
            _ => Err("Slurm does not put steps into cgroups here".into()),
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
