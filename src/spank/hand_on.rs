//! In srun, sbatch and salloc, as the user: passes on to the nodes what Slurm itself would not.
//!
//! sbatch sees an srun's option for a requeue only in `--wrap`, or in the first 64 KiB of the script's own file.
//! It knows a job's other partitions only from its arguments, that file, and `SBATCH_PARTITION`.

use super::mpirun;
use super::options::{self, Given};
use crate::slurm::api::{self, Context, Handle};
use crate::slurm::controller;
use protocol::policy::Flag;
use std::fs::File;
use std::io::Read;
use step::requeue::submission::{Obstacle, Submission};

/// So much of a batch script is read.
const LONGEST_HEADER: u64 = 64 << 10;

/// It ends the command if `--oom-requeue` cannot work.
pub fn all(handle: &Handle) {
    let given = options::so_far();
    let in_srun = handle.context() == Some(Context::Local);
    sums_of_the_lists(handle, &given, in_srun);

    let arguments: Vec<String> = options::arguments().collect();
    let submission = Submission::of(&arguments, script_at, |name| std::env::var(name).ok());
    if let Some(submission) = &submission {
        api::set_own_variable(options::PARTITIONS, submission.several_partitions());
        set_switch(
            options::SRUN_REQUEUES,
            submission.has_an_srun_that_requeues(),
        );
    }

    let most = given.options.oom_requeue;
    if most > 0 && !given.oom_requeue_is_inherited {
        vet_oom_requeue(submission.as_ref(), most, in_srun);
    } else if most > 0 && !in_srun {
        // A job that this one submits may not be fit to run twice.
        handle.replace_forwarded_option(&options::slurms_variable(Flag::OomRequeue), "0");
    }
    origin_of_the_needs(&given, in_srun);
}

fn sums_of_the_lists(handle: &Handle, given: &Given, in_srun: bool) {
    for (flag, variable) in options::LISTS {
        let list = &given.lists[flag as usize];
        let supplement = list.supplement();
        if supplement.is_some() {
            handle.replace_forwarded_option(&options::slurms_variable(flag), &list.sum());
        }
        // srun also sends the last value itself, and slurmstepd prefers that to the environment's.
        if in_srun {
            api::set_own_variable(variable, supplement.as_deref());
        } else {
            api::set_own_variable(variable, None);
        }
    }
}

fn vet_oom_requeue(submission: Option<&Submission>, most: u64, in_srun: bool) {
    let obstacle = match submission {
        Some(submission) => {
            let site = controller::configuration();
            let requeues_by_default = site.is_none_or(|site| site.requeues_by_default);
            submission.obstacle_to_oom_requeue(most, requeues_by_default)
        }
        None if in_srun && mpirun::job_variable("SLURM_JOB_ID").is_some() => None,
        None => Some(Obstacle::NotABatchJob),
    };
    if let Some(obstacle) = obstacle {
        options::reject("--oom-requeue", &obstacle, false);
    }
}

fn origin_of_the_needs(given: &Given, in_srun: bool) {
    let is_inherited = given.lists[Flag::Require as usize].is_inherited();
    set_switch(options::NEEDS_ARE_THE_JOBS, in_srun && is_inherited);
    if in_srun {
        return;
    }
    let mut job = None;
    if is_inherited {
        let first_job = std::env::var(options::NEEDS_FROM_JOB);
        job = first_job.or_else(|_| std::env::var("SLURM_JOB_ID")).ok();
    }
    api::set_own_variable(options::NEEDS_FROM_JOB, job.as_deref());
}

fn set_switch(variable: &str, is_on: bool) {
    api::set_own_variable(variable, if is_on { Some("1") } else { None });
}

fn script_at(path: &str) -> Option<String> {
    // Reading a pipe would take the script away from sbatch.
    if !std::fs::metadata(path).ok()?.is_file() {
        return None;
    }
    let mut bytes = Vec::new();
    let file = File::open(path).ok()?;
    file.take(LONGEST_HEADER).read_to_end(&mut bytes).ok()?;
    if !bytes.starts_with(b"#!") {
        return None;
    }
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
