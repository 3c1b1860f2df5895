//! The calls to slurmctld. Ids come from Slurm itself, never from the job's environment.

use super::api::{self, Configuration, VERSION, slurm};
use crate::os::{Identity, call_as_user};
use protocol::report::{StepId, comment};
use protocol::wire::JobFate;
use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const NO_VALUE: u32 = 0xffff_fffe;
const SHOW_ALL: u16 = 1;
pub const MEMORY_PER_CPU: u64 = 1 << 63;
const STATE_WITHOUT_FLAGS: u32 = 0xff;
pub const PENDING: u32 = 0;
pub const RUNNING: u32 = 1;
const CANCELLED: u32 = 4;
const TIMEOUT: u32 = 6;
const PREEMPTED: u32 = 8;

/// What we need of a job's record.
pub struct Job {
    pub id: u32,
    /// Of a heterogeneous job, or 0.
    pub leader: u32,
    pub state: u32,
    pub start: SystemTime,
    end: SystemTime,
    pub restarts: u32,
    pub is_batch: bool,
    pub may_be_requeued: bool,
    admin_comment: Vec<u8>,
    pub comment: Vec<u8>,
    /// These three are host lists.
    pub nodes: String,
    pub required: String,
    pub excluded: String,
    /// `4182`, or `4182_7`. An array's last task has the array's own number, which alone would name all tasks.
    name: String,
    pub needs: Needs,
}

/// What a node must offer for the job.
pub struct Needs {
    pub user: u32,
    group: u32,
    pub nodes: u32,
    tasks: u32,
    cpus: u16,
    pub all_cpus: u32,
    cpus_per_task: u16,
    pub memory: Memory,
    pub minutes: u32,
    /// Partition, account, QOS, reservation, features, and GRES for each node, job, task and socket.
    words: [Option<CString>; 9],
}

impl Needs {
    fn c_words(&self) -> [*mut c_char; 9] {
        self.words
            .each_ref()
            .map(|word| word.as_ref().map_or(std::ptr::null_mut(), |word| word.as_ptr().cast_mut()))
    }

    fn put_gres_into(&self, wanted: &mut slurm::job_desc_msg_t) {
        [.., wanted.tres_per_node, wanted.tres_per_job, wanted.tres_per_task, wanted.tres_per_socket] =
            self.c_words();
    }

    /// Of a list of partitions, the first is the one in use.
    pub fn partition_account_and_qos(&self) -> [CString; 3] {
        let first = |word: &Option<CString>| {
            CString::new(word.as_ref()?.to_bytes().split(|byte| *byte == b',').next()?).ok()
        };
        std::array::from_fn(|index| first(&self.words[index]).unwrap_or_default())
    }
}

/// As Slurm keeps a request: MiB with a flag for "each CPU", and a text such as `gres/gpu:4096`.
#[derive(Clone)]
pub struct Memory {
    pub mib: u64,
    pub per_gpu: Option<CString>,
}

/// Never with `slurm_terminate_job_step`. If that reaches a slurmstepd just as its step ends, it starts
/// the unkillable-step timer anew, nothing stops it, and Slurm drains the node.
pub fn end_step(step: StepId, in_heterogeneous_job: bool) -> io::Result<()> {
    /// Slurm's `SIG_NODE_FAIL`. slurmctld makes it a SIGKILL for that one step, and blames no node.
    const KILL_IN_ONE_COMPONENT: u16 = 998;
    // From 25.11.0, slurmctld takes a SIGKILL for a step of the first component as one for the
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
        Ok(Some(Job { state: TIMEOUT, end, .. })) => JobFate::TimedOut(end.elapsed().unwrap_or_default()),
        Ok(Some(Job { state: CANCELLED | PREEMPTED, end, .. })) => {
            JobFate::Cancelled(end.elapsed().unwrap_or_default())
        }
        // It has been requeued, which leaves no time.
        Ok(Some(Job { state: PENDING, .. })) => JobFate::Cancelled(Duration::MAX),
        _ => JobFate::Other,
    }
}

pub fn running_job(job: u32) -> io::Result<Option<Job>> {
    Ok(load_one(job)?.filter(|job| job.state == RUNNING))
}

/// Nothing is added if this run of the job has such a line, or has ended.
pub fn comment_once(job: u32, line: &str) -> io::Result<()> {
    let Some(job) = running_job(job)? else { return Ok(()) };
    let (text, run) = (String::from_utf8_lossy(&job.admin_comment), job.restarts.to_string());
    if comment::parse(&text).any(|line| !comment::is_a_requeue(&line) && line.get("run") == Some(&&*run)) {
        return Ok(());
    }
    add_admin_comment(&job, &format!("{line} run={run}"))
}

/// The only update that is made with root's rights.
pub fn add_admin_comment(job: &Job, line: &str) -> io::Result<()> {
    let text = CString::new(comment::append(&job.admin_comment, line))?;
    update(job.id, None, |wanted| wanted.admin_comment = text.as_ptr().cast_mut())
}

pub fn set_comment(job: &Job, text: Vec<u8>) -> io::Result<()> {
    let text = CString::new(text)?;
    update(job.id, Some(job.needs.user), |wanted| wanted.comment = text.as_ptr().cast_mut())
}

/// Asks, as its owner, whether a job like this one could run at all. `None` if Slurm has another objection to that job.
pub fn could_run(job: &Job, memory: &Memory, excluded: &str, owner: &Identity) -> io::Result<Option<bool>> {
    // A wrong node count or memory size, and that the nodes' or the partition's configuration is not available.
    const NEVER: [c_int; 5] = [2006, 2044, 2014, 2015, 2068];
    let (needs, excluded_list, mut like_it) = (&job.needs, CString::new(excluded)?, blank_job());
    let [partition, account, qos, reservation, features, ..] = needs.c_words();
    (like_it.partition, like_it.account, like_it.qos, like_it.reservation) =
        (partition, account, qos, reservation);
    like_it.features = features;
    needs.put_gres_into(&mut like_it);
    // Slurm needs these to add up what each task or CPU asks for.
    if !like_it.tres_per_task.is_null() || memory.mib & MEMORY_PER_CPU != 0 {
        (like_it.num_tasks, like_it.max_nodes) = (needs.tasks.max(needs.nodes), needs.nodes);
        (like_it.cpus_per_task, like_it.min_cpus) = (needs.cpus_per_task.max(1), needs.all_cpus);
    }
    let required = CString::new(&*job.required)?;
    if !required.is_empty() {
        like_it.req_nodes = required.as_ptr().cast_mut();
    }
    memory.put_into(&mut like_it);
    (like_it.user_id, like_it.group_id, like_it.min_nodes) = (needs.user, needs.group, needs.nodes);
    (like_it.pn_min_cpus, like_it.time_limit, like_it.work_dir) =
        (needs.cpus, needs.minutes, c"/".as_ptr().cast_mut());
    if !excluded.is_empty() {
        like_it.exc_nodes = excluded_list.as_ptr().cast_mut();
    }
    let code = call_as_user(owner, CALL_TIMEOUT, || {
        // SAFETY: both pointers are valid for the call.
        let result = unsafe { slurm::slurm_job_will_run2(&mut like_it, &mut std::ptr::null_mut()) };
        if result == 0 { 0 } else { nix::Error::last_raw() }
    })?;
    log::debug!("a job like this one gets Slurm's error number {code}");
    Ok((code == 0 || NEVER.contains(&code)).then_some(code == 0))
}

impl Memory {
    /// `self` must outlive the use of `wanted`.
    fn put_into(&self, wanted: &mut slurm::job_desc_msg_t) {
        match &self.per_gpu {
            Some(text) => wanted.mem_per_tres = text.as_ptr().cast_mut(),
            None => wanted.pn_min_memory = self.mib,
        }
    }
}

#[derive(Default)]
pub struct Partition {
    pub nodes: CString,
    pub qos: CString,
    /// As in `Memory::mib`. 0 leaves it to the cluster's own limit.
    pub most_memory: u64,
}

pub fn partition(wanted: &CStr) -> io::Result<Partition> {
    let (mut answer, mut found) = (std::ptr::null_mut(), Default::default());
    // SAFETY: the pointer is valid for the call.
    outcome(unsafe { slurm::slurm_load_partitions(0, &mut answer, SHOW_ALL) })?;
    // SAFETY: it is null, or an answer that is ours until we free it.
    let Some(all) = (unsafe { answer.as_ref() }) else { return Ok(found) };
    for index in 0..all.record_count as usize {
        // SAFETY: the array has that many records, and each of their strings is null or a C string.
        unsafe {
            let partition = &*all.partition_array.add(index);
            let [name, nodes, qos] = [partition.name, partition.nodes, partition.qos_char]
                .map(|text| copy(text).unwrap_or_default());
            if *name == *wanted {
                found = Partition { nodes, qos, most_memory: partition.max_mem_per_cpu };
            }
        }
    }
    // SAFETY: nothing refers to it any more.
    unsafe { slurm::slurm_free_partition_info_msg(answer) };
    Ok(found)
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

/// Slurm would keep a requeued job waiting for two minutes, which its owner may shorten.
fn soon() -> libc::time_t {
    const DELAY: Duration = Duration::from_secs(10);
    (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + DELAY).as_secs() as _
}

/// Only a pending job takes this.
pub fn exclude(job: &Job, nodes: &str) -> io::Result<()> {
    let nodes = CString::new(nodes)?;
    update(job.id, Some(job.needs.user), |wanted| {
        (wanted.exc_nodes, wanted.begin_time) = (nodes.as_ptr().cast_mut(), soon())
    })
}

pub fn resize(job: &Job, memory: &Memory) -> io::Result<()> {
    update(job.id, Some(job.needs.user), |wanted| {
        memory.put_into(wanted);
        // Older releases refuse memory for each GPU unless the GPUs are named again.
        if memory.per_gpu.is_some() {
            job.needs.put_gres_into(wanted);
        }
        wanted.begin_time = if job.state == PENDING { soon() } else { 0 };
    })
}

pub fn cancel(job: &Job) -> io::Result<()> {
    let name = CString::new(&*job.name)?;
    // SAFETY: the name is a C string, and the last may be null.
    outcome(unsafe { slurm::slurm_kill_job2(name.as_ptr(), libc::SIGKILL as u16, 0, std::ptr::null()) })
}

/// slurmstepd's own copy of the configuration lacks it.
pub fn health_check_program() -> io::Result<Option<String>> {
    // SAFETY: it is null or a C string.
    let program = with_configuration(|configuration| unsafe { copy(configuration.health_check_program) })?;
    Ok(program.map(|program| program.to_string_lossy().into_owned()))
}

pub fn with_configuration<T>(read: impl FnOnce(&slurm::slurm_conf_t) -> T) -> io::Result<T> {
    let mut configuration = std::ptr::null_mut();
    // SAFETY: the pointer is valid for the call.
    outcome(unsafe { slurm::slurm_load_ctl_conf(0, &mut configuration) })?;
    // SAFETY: it is null, or an answer that is ours until we free it.
    unsafe {
        let answer = configuration.as_ref().map(read);
        #[cfg(slurm_has_free_conf)]
        slurm::slurm_free_conf(configuration);
        #[cfg(not(slurm_has_free_conf))]
        slurm::slurm_free_ctl_conf(configuration);
        answer.ok_or(io::ErrorKind::InvalidData.into())
    }
}

/// # Safety
/// `string` must be null or a C string.
pub unsafe fn copy(string: *const c_char) -> Option<CString> {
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

/// slurmctld applies the limits and the job_submit rules of `as_user`. `change` may only point to what outlives this call.
fn update(job: u32, as_user: Option<u32>, change: impl FnOnce(&mut slurm::job_desc_msg_t)) -> io::Result<()> {
    let mut wanted = blank_job();
    // As a number: with `job_id_str`, Slurm prints its errors to the user.
    #[cfg(slurm_takes_step_id)]
    let id = &mut wanted.step_id.job_id;
    #[cfg(not(slurm_takes_step_id))]
    let id = &mut wanted.job_id;
    *id = job;
    wanted.user_id = as_user.unwrap_or(wanted.user_id);
    change(&mut wanted);
    // SAFETY: the pointer is valid for the call, and Slurm only reads the strings.
    outcome(unsafe { slurm::slurm_update_job(&mut wanted) })
}

pub fn load_one(job: u32) -> io::Result<Option<Job>> {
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
            record.tres_per_task,
            record.tres_per_socket,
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
            comment: copy(record.comment).unwrap_or_default().into_bytes(),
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
                tasks: record.num_tasks,
                cpus: record.pn_min_cpus,
                all_cpus: record.num_cpus,
                cpus_per_task: record.cpus_per_task,
                memory: Memory { mib: record.pn_min_memory, per_gpu: copy(record.mem_per_tres) },
                minutes: record.time_limit,
                words: words.map(copy),
            },
        });
    }
    // SAFETY: nothing refers to it any more.
    unsafe { slurm::slurm_free_job_info_msg(answer) };
    Ok(jobs)
}

#[derive(Debug, thiserror::Error)]
#[error("{words}")]
pub struct SlurmError {
    pub code: c_int,
    words: String,
}

/// Of the call to Slurm that has just returned `result`.
pub fn outcome(result: c_int) -> io::Result<()> {
    // ESLURM_INVALID_JOB_ID and ESLURM_ALREADY_DONE: another node was quicker.
    match (result, nix::Error::last_raw()) {
        (0 | 2017 | 2021, _) | (_, 2017 | 2021) => Ok(()),
        (_, code) => {
            // SAFETY: it takes any number, and returns a C string that lives for ever.
            let words = unsafe { CStr::from_ptr(slurm::slurm_strerror(code)) };
            Err(io::Error::other(SlurmError { code, words: words.to_string_lossy().into_owned() }))
        }
    }
}

/// In srun, sbatch and salloc. Without Slurm's private symbols, it costs a call to slurmctld.
pub fn configuration() -> Option<Configuration> {
    static KNOWN: Mutex<Option<Configuration>> = Mutex::new(None);
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    *known =
        known.take().or_else(api::own_configuration).or_else(|| with_configuration(Configuration::of).ok());
    known.clone()
}
