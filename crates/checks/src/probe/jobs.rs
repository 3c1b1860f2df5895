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
    Some(an_epilog_may_run(root, &names))
}

/// A job that has no step left still owns its files until the site's Epilog has removed them.
fn an_epilog_may_run(root: &Root, pids: &[String]) -> bool {
    let processes: Vec<Process> = pids
        .iter()
        .filter_map(|pid| Process::read(root, pid))
        .collect();
    let slurmds: Vec<&Process> = processes
        .iter()
        .filter(|process| process.name == "slurmd")
        .collect();
    let is_a_slurmd = |pid: &str| slurmds.iter().any(|slurmd| slurmd.pid == pid);
    let mut others = processes
        .iter()
        .filter(|process| process.name != "slurmstepd");
    others.any(|process| {
        if !is_a_slurmd(&process.parent) {
            return false;
        }
        // The health check is slurmd's child too. Only root can tell the two apart.
        match root.read(format!("/proc/{}/environ", process.pid)) {
            Ok(variables) => variables.contains("SLURM_SCRIPT_CONTEXT=epilog"),
            Err(error) => error.is_denied(),
        }
    })
}

struct Process<'a> {
    pid: &'a str,
    name: String,
    parent: String,
}

impl<'a> Process<'a> {
    fn read(root: &Root, pid: &'a str) -> Option<Self> {
        pid.parse::<u32>().ok()?;
        let stat = root.read(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        Some(Self {
            pid,
            name: name.into(),
            parent: rest.split(' ').nth(1)?.into(),
        })
    }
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
