//! Our options on the command lines of srun, sbatch and salloc.

use crate::slurm::api::{self, Handle, OptionCallback, OptionSpec, Value};
use protocol::policy::{BadValue, Flag, NeedsOrigin, Options};
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use step::given_list::{GivenList, Source};

/// Each list option, and the variable in which srun tells slurmstepd its sum.
pub const LISTS: [(Flag, &str); 3] = [
    (Flag::Require, "SLURM_PREFLIGHT_ALL_NEEDS"),
    (Flag::Skip, "SLURM_PREFLIGHT_ALL_SKIPS"),
    (Flag::End, "SLURM_PREFLIGHT_ALL_ENDS"),
];
/// srun sets this if it has no needs of its own, but has its job's.
pub const NEEDS_ARE_THE_JOBS: &str = "SLURM_PREFLIGHT_NEEDS_INHERITED";
/// The job that this job's needs were stated for, if that is another. It stays in the job's environment.
pub const NEEDS_FROM_JOB: &str = "SLURM_PREFLIGHT_NEEDS_FROM_JOB";

/// sbatch sets this to the job's list of partitions, if it was given several.
pub const PARTITIONS: &str = "SLURM_PREFLIGHT_PARTITIONS";
/// sbatch sets this if an srun in the script may requeue the job.
pub const SRUN_REQUEUES: &str = "SLURM_PREFLIGHT_SRUN_REQUEUES";

/// The options that Slurm has passed to this process.
#[derive(Default)]
pub struct Given {
    pub options: Options,
    flags: Vec<Flag>,
    pub lists: [GivenList; Flag::ALL.len()],
    pub oom_requeue_is_inherited: bool,
}

pub fn so_far() -> MutexGuard<'static, Given> {
    static GIVEN: LazyLock<Mutex<Given>> = LazyLock::new(Mutex::default);
    GIVEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spec(flag: Flag) -> OptionSpec {
    let spec = |name, value, usage| OptionSpec { name, value, usage };
    match flag {
        Flag::Mode => spec(
            c"preflight",
            Value::Optional(c"MODE"),
            c"check /dev/shm, limits, GPUs, RDMA and MPI before tasks start. MODE is off, \
              warn (print problems), report (print every check) or strict (refuse the step on \
              a FAIL; the default if MODE is left out)",
        ),
        Flag::Require => spec(
            c"preflight-require",
            Value::Required(c"LIST"),
            c"what the job needs on each node, such as rdma, ping, ports=8, rate=400, shm=16G, \
              memlock=unlimited, gpus=8. A requirement that is not met is a FAIL",
        ),
        Flag::Skip => spec(
            c"preflight-skip",
            Value::Required(c"LIST"),
            c"findings (memlock-low) or areas (rdma) to leave out; `slurm-preflight explain` \
              lists them",
        ),
        Flag::Fix => spec(
            c"preflight-fix",
            Value::None,
            c"repair what is safe to repair: raise the soft memlock limit to the hard limit",
        ),
        Flag::End => spec(
            c"preflight-end",
            Value::Required(c"LIST"),
            c"end the running step, on every node, when one of these findings (tcp-fallback) \
              or areas (rdma) is reported",
        ),
        Flag::Stall => spec(
            c"preflight-stall",
            Value::Required(c"TIME"),
            c"report step-stalled after this long without output, file I/O or traffic, such as 20m",
        ),
        Flag::Requeue => spec(
            c"preflight-requeue",
            Value::Optional(c"N"),
            c"if strict refuses a batch job only for faults of its nodes, requeue it without \
              those nodes, at most N times (default 3)",
        ),
        Flag::OomRequeue => spec(
            c"oom-requeue",
            Value::Required(c"MAX"),
            c"if a batch job runs out of memory, requeue it with twice as much, up to MAX for \
              each node. Its script runs again from the start",
        ),
        Flag::Usage => spec(
            c"preflight-usage",
            Value::None,
            c"at the end, print the memory that the job really needed, and what to ask for \
              next time",
        ),
        Flag::OomKillStep => spec(
            c"oom-kill-step",
            Value::Optional(c"0|1"),
            c"end the whole step, on every node, when the kernel kills one of its processes \
              for lack of memory",
        ),
    }
}

pub fn register(handle: &Handle) {
    register_with(handle, option_given);
}

/// Job scripts that use the options keep working while the plugin is disabled.
pub fn accept_and_ignore(handle: &Handle) {
    extern "C" fn ignore(_: c_int, _: *const c_char, _: c_int) -> c_int {
        0
    }
    register_with(handle, ignore);
}

fn register_with(handle: &Handle, callback: OptionCallback) {
    for (key, flag) in (0..).zip(Flag::ALL) {
        if !(flag == Flag::OomKillStep && api::HAS_OOM_KILL_STEP) {
            handle.register(&spec(flag), key, callback);
        }
    }
}

/// Returns the options so far, completed from the user's environment.
pub fn given(variable: impl Fn(&str) -> Option<String>, in_stepd: bool) -> Options {
    let mut options = so_far().options.clone();
    if let Err(error) = options.fall_back_on(variable) {
        reject("SLURM_PREFLIGHT", &error, in_stepd);
    }
    options
}

/// In slurmstepd: takes what `hand_on` has passed on.
pub fn take_over(handle: &Handle) {
    if handle.step_id().is_some_and(|step| step.is_batch()) {
        recover_dropped_options(handle);
    }
    let given = &mut *so_far();
    for (flag, variable) in LISTS {
        let Some(supplement) = handle.take_variable(variable) else {
            continue;
        };
        let Some(sum) = given.lists[flag as usize].sum_in(&supplement) else {
            log::debug!("{variable} is ignored: it was set for another step");
            continue;
        };
        if let Err(error) = given.options.set(flag, Some(sum)) {
            reject(variable, &error, true);
        }
    }
    let are_the_jobs = handle.take_variable(NEEDS_ARE_THE_JOBS).is_some();
    let is_shell = handle.step_id().is_some_and(|step| step.is_shell());
    let other_job = handle
        .variable(NEEDS_FROM_JOB)
        .and_then(|job| job.parse().ok());
    given.options.needs_origin = match other_job {
        Some(job) if is_shell || are_the_jobs => NeedsOrigin::OtherJob(job),
        None if are_the_jobs && !is_shell => NeedsOrigin::OwnJob,
        _ => NeedsOrigin::OwnOption,
    };
}

/// Under `--export`, sbatch before 24.05 drops the variables that carry options to the batch step.
/// It keeps the copies that are meant for the job's sruns.
fn recover_dropped_options(handle: &Handle) {
    for flag in Flag::ALL {
        let Some(value) = jobs_value(handle, flag) else {
            continue;
        };
        if so_far().flags.contains(&flag) {
            continue;
        }
        let value = CString::new(value).unwrap_or_default();
        if let Err(error) = note(flag, Some(&value), true) {
            reject(&name(flag), &error, true);
        }
    }
}

/// In slurmstepd: the value that sbatch or salloc was given.
fn jobs_value(handle: &Handle, flag: Flag) -> Option<String> {
    handle.variable(&format!("SLURM_SPANK_{}", slurms_variable(flag)))
}

/// In slurmstepd: whether the user has turned this option on for this step, and not for an earlier one of its job.
pub fn is_new_in_this_step(handle: &Handle, flag: Flag) -> bool {
    let options = &so_far().options;
    let is_on = match flag {
        Flag::OomRequeue => options.oom_requeue > 0,
        Flag::Usage => options.usage,
        Flag::Stall => options.stall.is_some_and(|time| !time.is_zero()),
        Flag::End => !options.ends_for.is_empty(),
        _ => false,
    };
    let is_shell = handle.step_id().is_some_and(|step| step.is_shell());
    // Only a batch job is sure to have had a step of its own before its sruns.
    let was_told_before = jobs_value(handle, flag).is_some()
        && handle.variable("ENVIRONMENT").as_deref() == Some("BATCH");
    is_on && (is_shell || !was_told_before)
}

/// As in `--oom-requeue`.
pub fn name(flag: Flag) -> String {
    format!("--{}", spec(flag).name.to_string_lossy())
}

/// The variable in which Slurm forwards an option. A job's commands get it with `SLURM_SPANK_` in front.
pub fn slurms_variable(flag: Flag) -> String {
    format!(
        "_SLURM_SPANK_OPTION_preflight_{}",
        spec(flag).name.to_string_lossy().replace('-', "_")
    )
}

pub fn arguments() -> impl ExactSizeIterator<Item = String> {
    std::env::args_os().map(|word| word.to_string_lossy().into_owned())
}

/// Slurm does not say where it found a value.
fn source_of(flag: Flag, value: &CStr) -> Source {
    if api::is_own_variable(&format!("SLURM_SPANK_{}", slurms_variable(flag)), value) {
        return Source::Inherited;
    }
    let option = name(flag);
    let value = value.to_string_lossy();
    let words: Vec<_> = arguments().collect();
    let is_typed = words.iter().enumerate().any(|(at, word)| {
        let next = words.get(at + 1).map_or("", String::as_str);
        let (name, typed) = word.split_once('=').unwrap_or((word, next));
        name.starts_with("--preflight-") && option.starts_with(name) && typed == value
    });
    if is_typed {
        Source::CommandLine
    } else {
        Source::Script
    }
}

fn note(flag: Flag, value: Option<&CStr>, in_stepd: bool) -> Result<(), BadValue> {
    let given = &mut *so_far();
    let text = value.map(CStr::to_string_lossy);
    given.options.set(flag, text.as_deref())?;
    given.flags.push(flag);
    if flag == Flag::OomRequeue && !in_stepd {
        given.oom_requeue_is_inherited =
            value.is_some_and(|value| source_of(flag, value) == Source::Inherited);
    }
    if !LISTS.iter().any(|(list, _)| *list == flag) {
        return Ok(());
    }
    let source = match value {
        Some(value) if !in_stepd => source_of(flag, value),
        _ => Source::Inherited,
    };
    let list = &mut given.lists[flag as usize];
    list.add(source, &text.unwrap_or_default());
    given.options.set(flag, Some(&list.sum()))
}

/// # Safety
/// `value` must be null or a C string.
unsafe extern "C" fn option_given(key: c_int, value: *const c_char, remote: c_int) -> c_int {
    let value = if value.is_null() {
        None
    } else {
        // SAFETY: see above.
        Some(unsafe { CStr::from_ptr(value) })
    };
    super::guard::guard("option", || {
        let flag = Flag::ALL[key as usize];
        if let Err(error) = note(flag, value, remote != 0) {
            reject(&name(flag), &error, remote != 0);
        }
    })
}

pub fn reject(source: &str, error: &dyn std::fmt::Display, in_stepd: bool) {
    if in_stepd {
        return api::log(&format!("preflight: {source} is ignored: {error}"));
    }
    eprintln!("preflight: {source}: {error}");
    // Slurm would ignore an error from a hook of an optional plugin.
    sys::child::exit_at_once(2)
}
