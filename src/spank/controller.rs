//! The calls to slurmctld. Ids come from Slurm itself, never from the job's environment.

use super::api::{IS_A_CHECKED_RELEASE, VERSION, slurm};
use crate::gate::ending::JobFate;
use crate::report::{StepId, comment, hostlist};
use std::collections::HashSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::time::{Duration, SystemTime};

const NO_VALUE: u32 = 0xffff_fffe;
const SHOW_ALL: u16 = 1;
const STATE_WITHOUT_FLAGS: u32 = 0xff;
const PENDING: u32 = 0;
const RUNNING: u32 = 1;
const CANCELLED: u32 = 4;
const TIMEOUT: u32 = 6;
const PREEMPTED: u32 = 8;

/// What we need of a job's record.
pub struct Job {
    pub id: u32,
    /// Of a heterogeneous job, or 0.
    pub leader: u32,
    state: u32,
    pub start: SystemTime,
    end: SystemTime,
    pub restarts: u32,
    pub is_batch: bool,
    pub may_be_requeued: bool,
    pub admin_comment: Vec<u8>,
    /// These three are host lists.
    pub nodes: String,
    pub required: String,
    pub excluded: String,
    /// `4182`, or `4182_7`. An array's last task has the array's own number, which alone would name all tasks.
    name: String,
    needs: Needs,
}

/// What a node must offer for the job.
struct Needs {
    user: u32,
    group: u32,
    nodes: u32,
    cpus: u16,
    memory: u64,
    minutes: u32,
    /// Partition, account, QOS, reservation, features, and GRES for each node and for the job.
    words: [Option<CString>; 7],
}

/// Never with `slurm_terminate_job_step`. If that reaches a slurmstepd just as its step ends, it starts
/// the unkillable-step timer anew, nothing stops it, and Slurm drains the node.
pub fn end_step(step: StepId, in_heterogeneous_job: bool) -> io::Result<()> {
    /// Slurm's `SIG_NODE_FAIL`. slurmctld makes it a SIGKILL for that one step, and blames no node.
    const KILL_IN_ONE_COMPONENT: u16 = 998;
    // slurmctld 25.11.0 to 26.05.3 takes a SIGKILL for a step of the first component as one for the
    // whole job. A node cannot see slurmctld's version, which may be three releases ahead of its own.
    let may_cancel_job = in_heterogeneous_job && VERSION >= (24 << 16 | 5 << 8) && IS_A_CHECKED_RELEASE;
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

pub fn running_job(job: u32) -> io::Result<Option<Job>> {
    Ok(load_one(job)?.filter(|job| job.state == RUNNING))
}

/// Nothing is added to a job that has such a line, or that has ended.
pub fn comment_once(job: u32, line: &str) -> io::Result<()> {
    let Some(job) = running_job(job)? else { return Ok(()) };
    if comment::parse(&String::from_utf8_lossy(&job.admin_comment)).any(|line| !comment::is_a_requeue(&line))
    {
        return Ok(());
    }
    set_comment(&job, &comment::append(&job.admin_comment, line))
}

pub fn set_comment(job: &Job, comment: &[u8]) -> io::Result<()> {
    let text = CString::new(comment)?;
    update(job.id, |wanted| wanted.admin_comment = text.as_ptr().cast_mut())
}

/// Asks whether a job with the same needs could run at all. If Slurm has another objection to
/// that job, only the size of the partition tells.
pub fn could_run_without(job: &Job, excluded: &str) -> io::Result<bool> {
    // ESLURM_INVALID_NODE_COUNT, and that the nodes' or the partition's configuration is not available.
    const NEVER: [c_int; 4] = [2006, 2014, 2015, 2068];
    let (needs, excluded_list, mut like_it) = (&job.needs, CString::new(excluded)?, blank_job());
    let [partition, account, qos, reservation, features, per_node, per_job] = needs
        .words
        .each_ref()
        .map(|word| word.as_ref().map_or(std::ptr::null_mut(), |word| word.as_ptr().cast_mut()));
    (like_it.partition, like_it.account, like_it.qos, like_it.reservation) =
        (partition, account, qos, reservation);
    (like_it.features, like_it.tres_per_node, like_it.tres_per_job) = (features, per_node, per_job);
    (like_it.user_id, like_it.group_id, like_it.min_nodes) = (needs.user, needs.group, needs.nodes);
    (like_it.pn_min_cpus, like_it.pn_min_memory, like_it.time_limit) =
        (needs.cpus, needs.memory, needs.minutes);
    (like_it.exc_nodes, like_it.work_dir) = (excluded_list.as_ptr().cast_mut(), c"/".as_ptr().cast_mut());
    // SAFETY: both pointers are valid for the call. The small answer is not freed, since no public function does that.
    let result = unsafe { slurm::slurm_job_will_run2(&mut like_it, &mut std::ptr::null_mut()) };
    let code = nix::Error::last_raw();
    log::debug!("a job like this one without those nodes: {:?}", outcome(result));
    if result == 0 || NEVER.contains(&code) {
        return Ok(result == 0);
    }
    let excluded: HashSet<_> = hostlist::expand(excluded).into_iter().flatten().collect();
    let partition = needs.words[0].clone().unwrap_or_default();
    let others = nodes_of_partition(&partition)?.into_iter().filter(|node| !excluded.contains(node));
    Ok(others.count() >= needs.nodes as usize)
}

/// Of a list of names, the first is the one in use.
fn nodes_of_partition(names: &CStr) -> io::Result<Vec<String>> {
    let (wanted, mut answer) = (names.to_bytes().split(|byte| *byte == b',').next(), std::ptr::null_mut());
    // SAFETY: the pointer is valid for the call.
    outcome(unsafe { slurm::slurm_load_partitions(0, &mut answer, SHOW_ALL) })?;
    // SAFETY: it is null, or an answer that is ours until we free it.
    let Some(all) = (unsafe { answer.as_ref() }) else { return Ok(Vec::new()) };
    let mut nodes = CString::default();
    for index in 0..all.record_count as usize {
        // SAFETY: the array has that many records, and each of their strings is null or a C string.
        let [name, list] = unsafe {
            let partition = &*all.partition_array.add(index);
            [copy(partition.name), copy(partition.nodes)].map(Option::unwrap_or_default)
        };
        if Some(name.as_bytes()) == wanted {
            nodes = list;
        }
    }
    // SAFETY: nothing refers to it any more.
    unsafe { slurm::slurm_free_partition_info_msg(answer) };
    Ok(hostlist::expand(&nodes.to_string_lossy()).unwrap_or_default())
}

/// Only if it still runs, so that a job that has just been cancelled does not come back.
pub fn requeue(job: &Job) -> io::Result<()> {
    let (name, mut per_task) = (CString::new(&*job.name)?, std::ptr::null_mut());
    // SAFETY: both pointers are valid for the call, and Slurm only reads the name.
    outcome(unsafe { slurm::slurm_requeue2(name.as_ptr().cast_mut(), RUNNING, &mut per_task) })?;
    if !per_task.is_null() {
        // SAFETY: it is Slurm's answer, and is not used again.
        unsafe { slurm::slurm_free_job_array_resp(per_task) };
    }
    Ok(())
}

pub fn has_restarted(job: &Job) -> io::Result<bool> {
    Ok(load_one(job.id)?.is_some_and(|now| now.restarts != job.restarts))
}

/// Only a pending job takes this. Slurm would also keep it waiting for two minutes, which its owner may shorten.
pub fn exclude(job: &Job, nodes: &str) -> io::Result<()> {
    const DELAY: Duration = Duration::from_secs(10);
    let (nodes, soon) = (CString::new(nodes)?, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + DELAY);
    update(job.id, |wanted| {
        (wanted.exc_nodes, wanted.begin_time) = (nodes.as_ptr().cast_mut(), soon.as_secs() as _)
    })
}

/// slurmstepd's own copy of the configuration lacks it.
pub fn health_check_program() -> io::Result<Option<String>> {
    let mut configuration = std::ptr::null_mut();
    // SAFETY: the pointer is valid for the call.
    outcome(unsafe { slurm::slurm_load_ctl_conf(0, &mut configuration) })?;
    // SAFETY: it is null, or an answer that is ours until we free it, and whose strings are null or C strings.
    unsafe {
        let program =
            configuration.as_ref().and_then(|configuration| copy(configuration.health_check_program));
        #[cfg(slurm_has_free_conf)]
        slurm::slurm_free_conf(configuration);
        #[cfg(not(slurm_has_free_conf))]
        slurm::slurm_free_ctl_conf(configuration);
        Ok(program.map(|program| program.to_string_lossy().into_owned()))
    }
}

/// # Safety
/// `string` must be null or a C string.
unsafe fn copy(string: *const c_char) -> Option<CString> {
    // SAFETY: see above.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.into())
}

fn blank_job() -> slurm::job_desc_msg_t {
    // SAFETY: it holds only numbers and pointers that may be null, and Slurm then sets each to "not given".
    unsafe {
        let mut blank = std::mem::zeroed();
        slurm::slurm_init_job_desc_msg(&mut blank);
        blank
    }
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
    let mut wanted = blank_job();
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
        // SAFETY: each string of a record is null or a C string.
        let copy = |string: *mut c_char| unsafe { copy(string) };
        let text = |string| copy(string).unwrap_or_default().to_string_lossy().into_owned();
        let time = |seconds: libc::time_t| {
            SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.try_into().unwrap_or(0))
        };
        #[cfg(slurm_takes_step_id)]
        let id = record.step_id.job_id;
        #[cfg(not(slurm_takes_step_id))]
        let id = record.job_id;
        let words = [
            record.partition,
            record.account,
            record.qos,
            record.resv_name,
            record.features,
            record.tres_per_node,
            record.tres_per_job,
        ];
        jobs.push(Job {
            id,
            leader: record.het_job_id,
            state: record.job_state & STATE_WITHOUT_FLAGS,
            start: time(record.start_time),
            end: time(record.end_time),
            restarts: record.restart_cnt.into(),
            is_batch: record.batch_flag != 0,
            may_be_requeued: record.requeue != 0,
            admin_comment: copy(record.admin_comment).unwrap_or_default().into_bytes(),
            nodes: text(record.nodes),
            required: text(record.req_nodes),
            excluded: text(record.exc_nodes),
            name: match record.array_task_id {
                NO_VALUE => id.to_string(),
                task => format!("{}_{task}", record.array_job_id),
            },
            needs: Needs {
                user: record.user_id,
                group: record.group_id,
                nodes: record.num_nodes,
                cpus: record.pn_min_cpus,
                memory: record.pn_min_memory,
                minutes: record.time_limit,
                words: words.map(copy),
            },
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
