//! Asks slurmctld whether a job like the step's own could run, as `sbatch --test-only` does.
//!
//! Only such a job passes through the site's rules for submissions, so it must be as like the real one as can be.

use super::api::{self, slurm};
use super::error::SlurmError;
use super::job::{Job, Request, is_the_users};
use crate::os::{Identity, call_as_user};
use protocol::memory::MemoryRequest;
use std::time::Duration;
use step::controller::{CallError, Change, TestResult};

const TIMEOUT: Duration = Duration::from_secs(10);

pub fn run(
    job: Job,
    memory: Option<MemoryRequest>,
    partition: &str,
    change: Option<&Change>,
    owner: &Identity,
) -> Result<TestResult, CallError> {
    let mut request = Request::blank();
    request.fields.partition = request.keep(partition.as_bytes());
    copy_names(job, &mut request);
    copy_shape(job, &mut request);
    match memory {
        Some(memory) => request.set_memory(memory, job),
        None => request.fields.pn_min_memory = 0,
    }
    if let Some(change) = change {
        request.set(change, job);
    }
    // Slurm answers for whoever makes this call, so a fork with the owner's uid makes it.
    let answer = call_as_user(owner, TIMEOUT, || will_run(&mut request))
        .map_err(|error| CallError::NoAnswer(error.to_string()))?;
    let (code, partition) = answer.split_once(' ').unwrap_or_default();
    log::debug!("a test job with {change:?} gets Slurm's error number {code}");
    // An answer that cannot be read counts as none.
    match code.parse().unwrap_or(libc::EAGAIN) {
        0 => Ok(TestResult::Runs {
            partition: partition.into(),
        }),
        slurm::C_ESLURM_REQUESTED_NODE_CONFIG_UNAVAILABLE => Ok(TestResult::NoNodes),
        code if (SlurmError { code }).is_no_answer() => Err(SlurmError { code }.into()),
        code => Ok(TestResult::Rejected {
            words: SlurmError { code }.to_string(),
        }),
    }
}

/// Returns Slurm's error number, a space, and the partition. It runs in a process that ends at once.
fn will_run(request: &mut Request) -> String {
    let mut answer = std::ptr::null_mut();
    // SAFETY: both pointers are valid for the call.
    let result = unsafe { slurm::slurm_job_will_run2(&mut request.fields, &mut answer) };
    if let Err(error) = SlurmError::check(result) {
        return format!("{} ", error.code);
    }
    // SAFETY: the answer is null or Slurm's, and each of the two strings is null or a C string.
    let partition = unsafe {
        api::text_of(
            answer
                .as_ref()
                .map_or(request.fields.partition, |it| it.part_name),
        )
    };
    format!("0 {partition}")
}

/// Copies who the job belongs to, and all that a site's job_submit may tell jobs apart by.
fn copy_names(job: Job, request: &mut Request) {
    request.fields.user_id = job.0.user_id;
    request.fields.group_id = job.0.group_id;
    request.fields.name = request.keep_if_set(job.bytes(|record| record.name));
    request.fields.account = request.keep_if_set(job.bytes(|record| record.account));
    request.fields.qos = request.keep_if_set(job.bytes(|record| record.qos));
    request.fields.reservation = request.keep_if_set(job.bytes(|record| record.resv_name));
    request.fields.comment = request.keep_if_set(job.bytes(|record| record.comment));
    request.fields.licenses = request.keep_if_set(job.bytes(|record| record.licenses));
    request.fields.work_dir = request.keep_if_set(job.bytes(|record| record.work_dir));
    // A star marks the default one, which the job did not name.
    let wckey = job.bytes(|record| record.wckey);
    if !wckey.starts_with(b"*") {
        request.fields.wckey = request.keep_if_set(wckey);
    }
    // Without a script, it would count as an interactive job.
    request.fields.script = request.keep(b"#!/bin/sh\n");
}

/// Copies what the job needs of its nodes.
fn copy_shape(job: Job, request: &mut Request) {
    let record = job.0;
    request.fields.features = request.keep_if_set(job.bytes(|record| record.features));
    request.fields.req_nodes = request.keep_if_set(job.bytes(|record| record.req_nodes));
    request.fields.exc_nodes = request.keep_if_set(job.bytes(|record| record.exc_nodes));
    request.copy_gres(job);
    request.fields.time_limit = record.time_limit;
    request.fields.min_nodes = job.nodes();
    request.fields.max_nodes = job.nodes();
    request.fields.shared = record.shared;
    request.fields.contiguous = record.contiguous;
    request.fields.core_spec = record.core_spec;
    request.fields.pn_min_tmp_disk = record.pn_min_tmp_disk;
    copy_cpus(job, request);
}

fn copy_cpus(job: Job, request: &mut Request) {
    let record = job.0;
    let if_set = |number: u16| {
        if (1..slurm::C_NO_VAL16).contains(&number) {
            number
        } else {
            slurm::C_NO_VAL16
        }
    };
    request.fields.pn_min_cpus = record.pn_min_cpus;
    request.fields.ntasks_per_node = if_set(record.ntasks_per_node);
    request.fields.threads_per_core = if_set(record.threads_per_core);

    let per_gpu = job.bytes(|record| record.cpus_per_tres);
    if is_the_users(per_gpu) {
        request.fields.cpus_per_tres = request.keep(per_gpu);
    } else if job.has_flag(slurm::C_JOB_CPUS_SET) || record.cpus_per_task > 1 {
        request.fields.cpus_per_task = if_set(record.cpus_per_task);
    }

    let mut tasks = job.nodes();
    if record.num_tasks != slurm::C_NO_VAL {
        tasks = tasks.max(record.num_tasks);
    }
    request.fields.num_tasks = tasks;
    // The job may have got more CPUs than it asked for, as with --exclusive, or fewer, with --overcommit.
    let asked_for = tasks.saturating_mul(record.cpus_per_task.max(1).into());
    request.fields.min_cpus = asked_for.min(record.num_cpus);
    if asked_for > record.num_cpus {
        request.fields.overcommit = 1;
    }
}
