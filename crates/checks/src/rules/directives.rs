//! A batch job has got what the `#SBATCH` lines of its script ask for.

use super::case::{Case, Concern, Concerning, Fault};
use crate::workload::Launch;
use crate::workload::sbatch::Granted;
use protocol::finding::MIB;
use std::time::Duration;

pub fn check(case: &Case) -> Vec<Fault> {
    for late in &case.facts.workload.late_directives {
        // One finding is enough, since its fix moves all such lines.
        if let Some(lack) = late.lacks(&granted(&case.facts.launch)).first() {
            return vec![late.finding(lack).concerning(Concern::Any)];
        }
    }
    Vec::new()
}

fn granted(launch: &Launch) -> Granted {
    let env = &launch.env;
    Granted {
        memory: memory_on_this_node(launch),
        time: time_limit(launch),
        cpus: env.number("SLURM_CPUS_ON_NODE"),
        has_one_node: env.number("SLURM_JOB_NUM_NODES") == Some(1),
        gpus: Some(env.number("SLURM_GPUS_ON_NODE").unwrap_or(0)),
    }
}

fn memory_on_this_node(launch: &Launch) -> Option<u64> {
    let number = |name| launch.env.number(name).map(u64::from);
    let for_each = |size, count| Some(number(size)? * number(count)?);
    // A job inherits these from the job that submits it, so only the largest is safe to go by.
    let stated = [
        number("SLURM_MEM_PER_NODE"),
        for_each("SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"),
        for_each("SLURM_MEM_PER_GPU", "SLURM_GPUS_ON_NODE"),
    ];
    // A size of 0 stands for all of the node's memory.
    if stated.contains(&Some(0)) {
        return None;
    }
    stated.into_iter().flatten().max()?.checked_mul(MIB)
}

/// Slurm sets these variables from 23.02 on.
fn time_limit(launch: &Launch) -> Option<Duration> {
    let start = launch.env.number("SLURM_JOB_START_TIME")?;
    let end = launch.env.number("SLURM_JOB_END_TIME")?;
    Some(Duration::from_secs(end.checked_sub(start)?.into()))
}
