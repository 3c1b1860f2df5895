//! The calls to slurmctld. Ids come from Slurm itself, never from the job's environment.

use super::api::{VERSION, slurm};
use crate::gate::ending::JobFate;
use crate::report::{StepId, comment};
use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::time::{Duration, SystemTime};

#[cfg(slurm_takes_step_id)]
const NO_VALUE: u32 = 0xffff_fffe;
const STATE_WITHOUT_FLAGS: u32 = 0xff;
const PENDING: u32 = 0;
const RUNNING: u32 = 1;
const CANCELLED: u32 = 4;
const TIMEOUT: u32 = 6;
const PREEMPTED: u32 = 8;

/// What we need of a job's record.
pub struct Job {
    id: u32,
    leader: u32,
    state: u32,
    end: SystemTime,
    admin_comment: Vec<u8>,
}

/// Never with `slurm_terminate_job_step`. If that reaches a slurmstepd just as its step ends, it starts
/// the unkillable-step timer anew, nothing stops it, and Slurm drains the node.
pub fn end_step(step: StepId, in_heterogeneous_job: bool) -> io::Result<()> {
    /// Slurm's `SIG_NODE_FAIL`. slurmctld makes it a SIGKILL for that one step, and blames no node.
    const KILL_IN_ONE_COMPONENT: u16 = 998;
    // slurmctld 25.11.0 to 26.05.3 takes a SIGKILL for a step of the first component as one for the
    // whole job. A node cannot see slurmctld's version, which may be three releases ahead of its own.
    let may_cancel_job = in_heterogeneous_job && VERSION >= (24 << 16 | 5 << 8);
    if !may_cancel_job {
        return signal_step(step, libc::SIGKILL as u16);
    }
    let mut result = signal_step(step, KILL_IN_ONE_COMPONENT);
    for job in load(step.job)? {
        if job.leader == step.job && job.id != step.job {
            result = result.and(signal_step(StepId { job: job.id, ..step }, KILL_IN_ONE_COMPONENT));
        }
    }
    result
}

pub fn fate(job: u32) -> JobFate {
    match load_one(job) {
        Ok(Some(Job { state: TIMEOUT, end, .. })) => JobFate::TimedOut(end),
        Ok(Some(Job { state: CANCELLED | PREEMPTED, end, .. })) => JobFate::Cancelled(end),
        // It has been requeued, which leaves no time.
        Ok(Some(Job { state: PENDING, .. })) => JobFate::Cancelled(SystemTime::UNIX_EPOCH),
        _ => JobFate::Other,
    }
}

/// Nothing is added to a job that has such a line, or that has ended.
pub fn comment_once(job: u32, line: &str) -> io::Result<()> {
    let Some(job) = load_one(job)?.filter(|job| job.state == RUNNING) else { return Ok(()) };
    if comment::parse(&String::from_utf8_lossy(&job.admin_comment)).next().is_some() {
        return Ok(());
    }
    let text = CString::new(comment::append(&job.admin_comment, line))?;
    update(job.id, |wanted| wanted.admin_comment = text.as_ptr().cast_mut())
}

#[cfg(slurm_takes_step_id)]
fn slurms_id(step: StepId) -> slurm::slurm_step_id_t {
    // SAFETY: it is a struct of integers.
    let zeroed = unsafe { std::mem::zeroed() };
    slurm::slurm_step_id_t { job_id: step.job, step_id: step.step, step_het_comp: NO_VALUE, ..zeroed }
}

fn signal_step(step: StepId, signal: u16) -> io::Result<()> {
    #[cfg(slurm_takes_step_id)]
    // SAFETY: the pointer is valid for the call.
    let result = unsafe { slurm::slurm_kill_job_step(&mut slurms_id(step), signal, 0) };
    #[cfg(all(slurm_kill_takes_flags, not(slurm_takes_step_id)))]
    // SAFETY: it takes only numbers.
    let result = unsafe { slurm::slurm_kill_job_step(step.job, step.step, signal, 0) };
    #[cfg(not(slurm_kill_takes_flags))]
    // SAFETY: as above.
    let result = unsafe { slurm::slurm_kill_job_step(step.job, step.step, signal) };
    outcome(result)
}

/// `change` may only point to what outlives this call.
fn update(job: u32, change: impl FnOnce(&mut slurm::job_desc_msg_t)) -> io::Result<()> {
    // SAFETY: it holds only numbers and pointers that may be null, and Slurm then sets each to "unchanged".
    let mut wanted = unsafe {
        let mut wanted = std::mem::zeroed();
        slurm::slurm_init_job_desc_msg(&mut wanted);
        wanted
    };
    // As a number: with `job_id_str`, Slurm prints its errors to the user.
    #[cfg(slurm_takes_step_id)]
    let id = &mut wanted.step_id.job_id;
    #[cfg(not(slurm_takes_step_id))]
    let id = &mut wanted.job_id;
    *id = job;
    change(&mut wanted);
    // SAFETY: the pointer is valid for the call, and Slurm only reads the strings.
    outcome(unsafe { slurm::slurm_update_job(&mut wanted) })
}

fn load_one(job: u32) -> io::Result<Option<Job>> {
    Ok(load(job)?.into_iter().find(|record| record.id == job))
}

/// Also the other components of a heterogeneous job, or the other tasks of an array, if `job` is the first.
fn load(job: u32) -> io::Result<Vec<Job>> {
    const SHOW_ALL: u16 = 1;
    #[cfg(slurm_loads_by_step_id)]
    let id = slurms_id(StepId { job, step: NO_VALUE });
    #[cfg(not(slurm_loads_by_step_id))]
    let id = job;
    let mut answer = std::ptr::null_mut();
    // SAFETY: the pointer is valid for the call.
    outcome(unsafe { slurm::slurm_load_job(&mut answer, id, SHOW_ALL) })?;
    // SAFETY: it is null, or an answer that is ours until we free it.
    let Some(records) = (unsafe { answer.as_ref() }) else { return Ok(Vec::new()) };
    let mut jobs = Vec::new();
    for index in 0..records.record_count as usize {
        // SAFETY: the array has that many records.
        let record = unsafe { &*records.job_array.add(index) };
        let text = |string: *mut c_char| match string.is_null() {
            true => Vec::new(),
            // SAFETY: each string of a record is null or a C string.
            false => unsafe { CStr::from_ptr(string) }.to_bytes().to_vec(),
        };
        jobs.push(Job {
            #[cfg(slurm_takes_step_id)]
            id: record.step_id.job_id,
            #[cfg(not(slurm_takes_step_id))]
            id: record.job_id,
            leader: record.het_job_id,
            state: record.job_state & STATE_WITHOUT_FLAGS,
            end: SystemTime::UNIX_EPOCH + Duration::from_secs(record.end_time.try_into().unwrap_or(0)),
            admin_comment: text(record.admin_comment),
        });
    }
    // SAFETY: nothing refers to it any more.
    unsafe { slurm::slurm_free_job_info_msg(answer) };
    Ok(jobs)
}

/// Of the call to Slurm that has just returned `result`.
fn outcome(result: c_int) -> io::Result<()> {
    // ESLURM_INVALID_JOB_ID and ESLURM_ALREADY_DONE: another node was quicker.
    match (result, nix::Error::last_raw()) {
        (0 | 2017 | 2021, _) | (_, 2017 | 2021) => Ok(()),
        (_, code) => {
            // SAFETY: it takes any number, and returns a C string that lives for ever.
            let words = unsafe { CStr::from_ptr(slurm::slurm_strerror(code)) };
            Err(io::Error::other(words.to_string_lossy()))
        }
    }
}
