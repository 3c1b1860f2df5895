//! The calls to slurmctld that are no part of a requeue. Ids come from Slurm itself, never from the job's environment.

use super::api::{self, Configuration, VERSION, slurm};
use super::cluster::with_configuration;
use super::error::SlurmError;
use super::job::{Job, Records, Request};
use protocol::report::{StepId, comment};
use protocol::wire::JobFate;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// This never uses `slurm_terminate_job_step`. If that reaches a slurmstepd just as its step ends, it starts
/// the unkillable-step timer anew, nothing stops it, and Slurm drains the node.
pub fn end_step(step: StepId, in_heterogeneous_job: bool) -> Result<(), SlurmError> {
    /// Slurm's `SIG_NODE_FAIL`. slurmctld makes it a SIGKILL for that one step, and blames no node.
    const KILL_IN_ONE_COMPONENT: u16 = 998;
    // From 25.11.0, slurmctld takes a SIGKILL for a step of the first component as one for the
    // whole job. A node cannot see slurmctld's version, which may be three releases ahead of its own.
    let may_cancel_job = in_heterogeneous_job && VERSION >= api::release(24, 5);
    if !may_cancel_job {
        return signal_step(step, libc::SIGKILL as u16);
    }
    let mut result = signal_step(step, KILL_IN_ONE_COMPONENT);
    for job in Records::load(step.job)?.all() {
        if job.0.het_job_id == step.job && job.id() != step.job {
            result = result.and(signal_step(
                StepId {
                    job: job.id(),
                    ..step
                },
                KILL_IN_ONE_COMPONENT,
            ));
        }
    }
    result
}

fn signal_step(step: StepId, signal: u16) -> Result<(), SlurmError> {
    #[cfg(slurm_takes_step_id)]
    // SAFETY: the pointer is valid for the call.
    let result = unsafe { slurm::slurm_kill_job_step(&mut api::slurms_id(step), signal, 0) };
    #[cfg(all(slurm_kill_takes_flags, not(slurm_takes_step_id)))]
    // SAFETY: it takes only numbers.
    let result = unsafe { slurm::slurm_kill_job_step(step.job, step.step, signal, 0) };
    #[cfg(not(slurm_kill_takes_flags))]
    // SAFETY: as above.
    let result = unsafe { slurm::slurm_kill_job_step(step.job, step.step, signal) };
    SlurmError::check_unless_over(result)
}

pub fn fate(id: u32) -> JobFate {
    let Ok(records) = Records::load(id) else {
        return JobFate::Other;
    };
    let Some(job) = records.find(id) else {
        return JobFate::Other;
    };
    let ago = job.end().elapsed().unwrap_or_default();
    match job.state() {
        slurm::C_JOB_TIMEOUT => JobFate::TimedOut(ago),
        slurm::C_JOB_CANCELLED | slurm::C_JOB_PREEMPTED => JobFate::Cancelled(ago),
        // The job has been requeued, and its record does not say when.
        slurm::C_JOB_PENDING => JobFate::Cancelled(Duration::MAX),
        _ => JobFate::Other,
    }
}

/// Adds `line` to the job's AdminComment, unless this run of the job has such a line, or has ended.
pub fn comment_once(id: u32, line: &str) -> Result<(), SlurmError> {
    let records = Records::load(id)?;
    let Some(job) = records
        .find(id)
        .filter(|job| job.state() == slurm::C_JOB_RUNNING)
    else {
        return Ok(());
    };
    let text = job.text(|record| record.admin_comment);
    let run = job.0.restart_cnt.to_string();
    if comment::parse(&text)
        .any(|line| !comment::is_a_requeue(&line) && line.get("run") == Some(&&*run))
    {
        return Ok(());
    }
    add_admin_comment(job, &format!("{line} run={run}"))
}

pub(super) fn add_admin_comment(job: Job, line: &str) -> Result<(), SlurmError> {
    let mut request = Request::by_root(job);
    let text = comment::append(job.bytes(|record| record.admin_comment), line);
    request.fields.admin_comment = request.keep(&text);
    request.update_job()
}

/// slurmstepd's own copy of the configuration lacks this setting. It is empty if the site has none.
pub fn health_check_program() -> Result<String, SlurmError> {
    // SAFETY: it is null or a C string.
    with_configuration(|configuration| unsafe { api::text_of(configuration.health_check_program) })
}

/// This is for srun, sbatch and salloc. Without Slurm's private symbols, it costs a call to slurmctld.
pub fn configuration() -> Option<Configuration> {
    static KNOWN: Mutex<Option<Configuration>> = Mutex::new(None);
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if known.is_none() {
        *known = api::own_configuration().or_else(|| with_configuration(Configuration::of).ok());
    }
    known.clone()
}
