//! Whether jobs run on this node, as slurmstepd's titles show: `slurmstepd: [4182.batch]`.

use crate::files::{Root, noted};
use crate::workload::Launch;

/// `None` where processes are hidden from us.
pub fn others_run(root: &Root, launch: &Launch) -> Option<bool> {
    let own = launch.env.get("SLURM_JOB_ID");
    let mut sees_own = false;
    for pid in noted(root.list("/proc"))?
        .iter()
        .filter(|name| name.parse::<u32>().is_ok())
    {
        // Reading a command line can wait for that process, and reading its name cannot.
        if !root
            .read(format!("/proc/{pid}/comm"))
            .is_ok_and(|name| name.trim() == "slurmstepd")
        {
            continue;
        }
        let title = root
            .read(format!("/proc/{pid}/cmdline"))
            .unwrap_or_default();
        match title
            .split_once('[')
            .and_then(|(_, step)| step.split(['.', '+']).next())
        {
            Some(job) if Some(job) == own => sees_own = true,
            Some(_) => return Some(true),
            None => {}
        }
    }
    let sees_all = if own.is_some() {
        sees_own
    } else {
        root.exists("/proc/1/comm")
    };
    sees_all.then_some(false)
}
