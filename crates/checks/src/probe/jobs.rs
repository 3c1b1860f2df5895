//! Whether jobs run on this node, as slurmstepd's titles show: `slurmstepd: [4182.batch]`.

use crate::files::{Root, noted};
use crate::workload::Launch;

/// Whether another job runs here. Returns `None` where processes are hidden from us.
pub fn others_run(root: &Root, launch: &Launch) -> Option<bool> {
    let own = launch.env.get("SLURM_JOB_ID");
    let mut sees_own = false;
    let names = noted(root.list("/proc"))?;
    for pid in names.iter().filter(|name| name.parse::<u32>().is_ok()) {
        let Some(job) = job_of_slurmstepd(root, pid) else {
            continue;
        };
        if own != Some(job.as_str()) {
            return Some(true);
        }
        sees_own = true;
    }
    let sees_all = if own.is_some() {
        sees_own
    } else {
        root.exists("/proc/1/comm")
    };
    if !sees_all {
        return None;
    }
    Some(false)
}

/// The job in a process's title. Returns `None` for any process but a slurmstepd.
fn job_of_slurmstepd(root: &Root, pid: &str) -> Option<String> {
    // Reading a command line can wait for that process, and reading its name cannot.
    let name = root.read(format!("/proc/{pid}/comm")).ok()?;
    if name.trim() != "slurmstepd" {
        return None;
    }
    let title = root.read(format!("/proc/{pid}/cmdline")).ok()?;
    let (_, step) = title.split_once('[')?;
    step.split(['.', '+']).next().map(String::from)
}
