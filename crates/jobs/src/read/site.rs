//! Asks Slurm what it records, and how much a partition allows.

use super::command::ask;
use super::slurm::Slurm;
use crate::clock;
use crate::record::Record;
use crate::resources::{Accounting, Ceiling};
use protocol::finding::MIB;
use std::collections::HashMap;

/// This is Slurm's default, in seconds.
const USUAL_INTERVAL: u64 = 30;
/// From this release on, `jobacct_gather/cgroup` reads the kernel's own peak.
const FIRST_WITH_TRUE_PEAK: &str = "24.11";

pub fn accounting(slurm: &Slurm) -> Accounting {
    let text = ask(
        "scontrol",
        slurm.with_cluster(&["show".into(), "config".into()]),
    );
    accounting_in(&text.unwrap_or_default())
}

fn accounting_in(configuration: &str) -> Accounting {
    let lines = configuration
        .lines()
        .filter_map(|line| line.split_once('='));
    let settings: HashMap<&str, &str> = lines
        .map(|(name, value)| (name.trim(), value.trim()))
        .collect();
    let setting = |name| settings.get(name).copied().unwrap_or_default();
    let has_true_peak = setting("JobAcctGatherType").ends_with("cgroup")
        && setting("SLURM_VERSION") >= FIRST_WITH_TRUE_PEAK
        && !setting("JobAcctGatherParams").contains("no_file_cache");
    let mut sample_interval = None;
    if !has_true_peak && !settings.is_empty() {
        let mut intervals = setting("JobAcctGatherFrequency").split(',');
        let for_tasks =
            intervals.find_map(|interval| interval.trim_start_matches("task=").parse().ok());
        sample_interval = Some(for_tasks.unwrap_or(USUAL_INTERVAL));
    }
    Accounting {
        sample_interval,
        hides_gpus: setting("GresTypes").contains("gpu")
            && !setting("AccountingStorageTRES").contains("gres/gpu"),
    }
}

/// Gives each of `jobs` the limits of its partition, so that no advice goes beyond them.
pub fn add_ceilings<'a>(jobs: impl IntoIterator<Item = &'a mut Record>, slurm: &Slurm) {
    let options = ["-ahe".into(), "--format=%R %l %m".into()];
    let text = ask("sinfo", slurm.with_cluster(&options)).unwrap_or_default();
    let mut ceilings: HashMap<&str, Ceiling> = HashMap::new();
    for line in text.lines() {
        let [partition, time, memory] = line.split(' ').collect::<Vec<_>>()[..] else {
            continue;
        };
        let ceiling = ceilings.entry(partition).or_default();
        ceiling.time = clock::seconds_in(time).map(|seconds| seconds as u64);
        let memory = memory.parse::<u32>().ok().map(|mib| u64::from(mib) * MIB);
        ceiling.memory = ceiling.memory.max(memory);
    }
    for job in jobs {
        job.ceiling = ceilings
            .get(job.partition.as_str())
            .copied()
            .unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_newer_cgroup_plugin_has_a_true_peak() {
        let interval = |kind: &str, version: &str| {
            let text = format!(
                "JobAcctGatherFrequency = energy=9,task=15\nJobAcctGatherType = {kind}\nSLURM_VERSION = {version}"
            );
            accounting_in(&text).sample_interval
        };
        assert_eq!(interval("jobacct_gather/cgroup", "25.05.1"), None);
        assert_eq!(interval("jobacct_gather/cgroup", "24.05.8"), Some(15));
        assert_eq!(interval("jobacct_gather/linux", "26.05.0"), Some(15));
    }
}
