//! Our options on the command lines of srun, sbatch and salloc.

use super::api::{self, Handle, OptionSpec, Value};
use crate::policy::{BadValue, Flag, Options};
use std::ffi::{CStr, c_char, c_int};
use std::sync::{LazyLock, Mutex, PoisonError};

static GIVEN: LazyLock<Mutex<Options>> = LazyLock::new(Mutex::default);

fn spec(flag: Flag) -> OptionSpec {
    let (name, value, usage) = match flag {
        Flag::Mode => (
            c"preflight",
            Value::Optional(c"MODE"),
            c"check /dev/shm, limits, GPUs, RDMA and MPI before tasks start. MODE is off, warn (print problems), report (print every check) or strict (refuse the step on a FAIL; the default if MODE is left out)",
        ),
        Flag::Require => (
            c"preflight-require",
            Value::Required(c"LIST"),
            c"what the job needs on each node, such as rdma, ports=8, rate=400, shm=16G, memlock=unlimited, gpus=8. An unmet need is a FAIL",
        ),
        Flag::Skip => (c"preflight-skip", Value::Required(c"LIST"), c"findings (memlock-low) or areas (rdma) to leave out; `slurm-preflight explain` lists them"),
        Flag::Fix => (c"preflight-fix", Value::None, c"repair what is safe to repair: raise the soft memlock limit to the hard one"),
        Flag::OomKillStep => (c"oom-kill-step", Value::Optional(c"0|1"), c"end the whole step, on every node, when the kernel kills one of its processes for memory"),
    };
    OptionSpec { name, value, usage }
}

pub fn register(handle: &Handle) {
    for (key, flag) in (0..).zip(Flag::ALL) {
        if !(flag == Flag::OomKillStep && api::HAS_OOM_KILL_STEP) {
            handle.register(&spec(flag), key, option_given);
        }
    }
}

/// The options so far, completed from the user's environment.
pub fn given(variable: impl Fn(&str) -> Option<String>, in_stepd: bool) -> Options {
    let mut options = GIVEN.lock().unwrap_or_else(PoisonError::into_inner).clone();
    if let Err(error) = options.fall_back_on(variable) {
        reject("SLURM_PREFLIGHT", &error, in_stepd);
    }
    options
}

/// # Safety
/// `value` must be null or a C string.
unsafe extern "C" fn option_given(key: c_int, value: *const c_char, remote: c_int) -> c_int {
    // SAFETY: see above.
    let value = (!value.is_null()).then(|| unsafe { CStr::from_ptr(value) });
    super::guard("option", || {
        let flag = Flag::ALL[key as usize];
        let result = GIVEN
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .set(flag, value.map(CStr::to_string_lossy).as_deref());
        if let Err(error) = result {
            reject(&format!("--{}", spec(flag).name.to_string_lossy()), &error, remote != 0);
        }
    })
}

fn reject(source: &str, error: &BadValue, in_stepd: bool) {
    if in_stepd {
        return api::log(&format!("preflight: {source} is ignored: {error}"));
    }
    eprintln!("preflight: {source}: {error}");
    // Slurm would ignore an error from a hook of an optional plugin.
    crate::sys::exit_at_once(2)
}
