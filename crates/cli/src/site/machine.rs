//! What Slurm's configuration files do not say about this machine.

use super::release::Release;
use super::slurmd::Slurmd;
use checks::files::Root;
use checks::probe::{cgroup, rdma, shm};
use log::debug;
use std::path::Path;

pub struct Machine {
    pub root: Root,
    pub slurm_release: Option<Release>,
    /// This is `None` where no slurmd runs, as on a controller or a login node.
    pub slurmd: Option<Slurmd>,
    pub has_cgroup_v1: bool,
    /// The kernel reports pressure stalls (PSI).
    pub has_psi: bool,
    pub has_rdma: bool,
    /// logind deletes a user's files in /dev/shm at their last logout.
    pub removes_ipc: bool,
}

impl Machine {
    pub fn read(root: Root, slurm_release: Option<Release>) -> Self {
        let cgroups =
            cgroup::locate(&root).inspect_err(|error| debug!("assuming cgroup v2: {error}"));
        // Some kernels have the file while PSI is off, and fail only when it is read.
        let pressure = root
            .read("/proc/pressure/memory")
            .inspect_err(|error| debug!("PSI is off: {error}"));
        Self {
            slurm_release,
            slurmd: Slurmd::find(&root),
            has_cgroup_v1: cgroups.is_ok_and(|found| found.memory.is_some()),
            has_psi: pressure.is_ok(),
            has_rdma: !rdma::read(&root, false).ports.is_empty(),
            removes_ipc: shm::logind_removes_ipc(&root),
            root,
        }
    }

    /// Tells whether the file's group, or everybody, may write to it.
    pub fn others_can_write(&self, path: &Path) -> bool {
        let by_others = libc::S_IWGRP | libc::S_IWOTH;
        self.root
            .metadata(path)
            .is_ok_and(|file| file.mode() & by_others != 0)
    }
}
