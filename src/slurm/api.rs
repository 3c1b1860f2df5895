//! Slurm's C API, made safe. The calls to slurmctld are in `controller`.
//! This is the only file that uses slurm-spank's hidden items, which we need
//! because we export the hooks ourselves and have options whose value is optional.

use protocol::policy::NEWEST_CHECKED_SLURM;
use protocol::report::StepId;
pub use slurm_spank::Context;
use slurm_spank::{LogLevel, OptionCache, SpankHandle, spank_sys};
use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod slurm {
    include!(concat!(env!("OUT_DIR"), "/slurm.rs"));
}

pub const VERSION: u32 = slurm::SLURM_VERSION_NUMBER;
const IS_A_CHECKED_RELEASE: bool = VERSION
    < release(
        NEWEST_CHECKED_SLURM.0 as u32,
        NEWEST_CHECKED_SLURM.1 as u32 + 1,
    );
pub const HAS_OOM_KILL_STEP: bool = VERSION >= release(24, 11);

/// The first `VERSION` of a release, such as 24.11.
pub const fn release(year: u32, month: u32) -> u32 {
    year << 16 | month << 8
}

/// A string in one of Slurm's structs.
pub type CText = *mut c_char;

/// # Safety
/// `text` must be null, or a C string that outlives the result.
pub unsafe fn bytes_of<'a>(text: CText) -> &'a [u8] {
    if text.is_null() {
        return &[];
    }
    // SAFETY: see above.
    unsafe { CStr::from_ptr(text) }.to_bytes()
}

/// # Safety
/// `text` must be null or a C string.
pub unsafe fn text_of(text: CText) -> String {
    // SAFETY: see above.
    String::from_utf8_lossy(unsafe { bytes_of(text) }).into_owned()
}

/// # Safety
/// `first` must be null, or the first of `count` records that outlive the result.
pub unsafe fn array<'a, T>(first: *const T, count: u32) -> &'a [T] {
    if first.is_null() {
        return &[];
    }
    // SAFETY: see above.
    unsafe { std::slice::from_raw_parts(first, count as usize) }
}

#[cfg(slurm_takes_step_id)]
pub fn slurms_id(step: StepId) -> slurm::slurm_step_id_t {
    // SAFETY: it is a struct of integers.
    let zeroed = unsafe { std::mem::zeroed() };
    slurm::slurm_step_id_t {
        job_id: step.job,
        step_id: step.step,
        step_het_comp: slurm::C_NO_VAL,
        ..zeroed
    }
}

pub static USES_PRIVATE_SYMBOLS: AtomicBool = AtomicBool::new(IS_A_CHECKED_RELEASE);

pub struct Handle<'a> {
    pub spank: SpankHandle<'a>,
    raw: spank_sys::spank_t,
    settings: &'a [*const c_char],
}

/// # Safety
/// The arguments must be those of the hook that is running.
pub unsafe fn with_handle(
    raw: *mut c_void,
    argc: c_int,
    argv: *const *const c_char,
    body: impl FnOnce(&Handle),
) {
    let settings = match usize::try_from(argc) {
        // SAFETY: argv has argc elements.
        Ok(length @ 1..) => unsafe { std::slice::from_raw_parts(argv, length) },
        _ => &[],
    };
    let mut unused = OptionCache::default();
    let spank = slurm_spank::init_spank_handle(raw.cast(), argc, argv, &mut unused);
    body(&Handle {
        spank,
        raw: raw.cast(),
        settings,
    });
}

pub struct OptionSpec {
    pub name: &'static CStr,
    pub value: Value,
    pub usage: &'static CStr,
}

pub enum Value {
    None,
    Required(&'static CStr),
    Optional(&'static CStr),
}

pub type OptionCallback = unsafe extern "C" fn(c_int, *const c_char, c_int) -> c_int;

impl Handle<'_> {
    pub fn context(&self) -> Option<Context> {
        self.spank.context().ok()
    }

    /// The words after the plugin's path in plugstack.conf.
    pub fn settings(&self) -> Vec<&str> {
        // SAFETY: each is a C string that outlives the hook.
        let words = self
            .settings
            .iter()
            .map(|word| unsafe { CStr::from_ptr(*word) });
        words
            .map(|word| word.to_str().unwrap_or("(not UTF-8)"))
            .collect()
    }

    pub fn register(&self, option: &OptionSpec, key: c_int, callback: OptionCallback) {
        let (has_arg, arginfo) = match option.value {
            Value::None => (0, std::ptr::null()),
            Value::Required(name) => (1, name.as_ptr()),
            Value::Optional(name) => (2, name.as_ptr()),
        };
        let mut option = spank_sys::spank_option {
            name: option.name.as_ptr(),
            arginfo,
            usage: option.usage.as_ptr(),
            has_arg,
            val: key,
            cb: Some(callback),
        };
        // SAFETY: the handle is live, and Slurm copies the option and its strings.
        let error = unsafe { spank_sys::spank_option_register(self.raw, &mut option) };
        if error != 0 {
            log::debug!("an option cannot be registered: SPANK error {error}");
        }
    }

    /// In slurmstepd: a variable of the job, not of the process.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.spank.getenv_lossy(name).ok()?
    }

    /// Returns a variable of the job, and hides it from the tasks.
    pub fn take_variable(&self, name: &str) -> Option<String> {
        let value = self.variable(name)?;
        if let Err(error) = self.spank.unsetenv(name) {
            log::debug!("{name} stays in the job's environment: {error}");
        }
        Some(value)
    }

    /// In `init_post_opt` of a command, where Slurm has just put the option's last value in both places.
    pub fn replace_forwarded_option(&self, variable: &str, value: &str) {
        set_own_variable(variable, Some(value));
        if let Err(error) = self.spank.job_control_setenv(variable, value, true) {
            log::debug!("the job's sruns will inherit only the last value of {variable}: {error}");
        }
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.variable(name)?.trim().parse().ok()
    }

    /// slurm-spank is not used for this, since it trusts the count: for `--container`, Slurm 22.05 shortens the
    /// list and leaves the count as it was.
    pub fn command(&self) -> Vec<OsString> {
        let (mut count, mut words): (c_int, *const *const c_char) = (0, std::ptr::null());
        let item = spank_sys::spank_item_S_JOB_ARGV;
        // SAFETY: the handle is live, and this item takes these two pointers.
        if unsafe { spank_sys::spank_get_item(self.raw, item, &mut count, &mut words) } != 0
            || words.is_null()
        {
            return Vec::new();
        }
        // SAFETY: we stop at the count, or at the null pointer that ends the list.
        let words = (0..count.max(0) as usize).map(|index| unsafe { *words.wrapping_add(index) });
        // SAFETY: each is a C string.
        let words = words
            .take_while(|word| !word.is_null())
            .map(|word| unsafe { CStr::from_ptr(word) });
        words
            .map(|word| OsStr::from_bytes(word.to_bytes()).into())
            .collect()
    }

    /// Returns a name such as `4182_7`.
    pub fn array_task(&self) -> Option<String> {
        let task = self
            .spank
            .job_array_task_id()
            .ok()
            .filter(|task| *task != slurm::C_NO_VAL)?;
        Some(format!("{}_{task}", self.spank.job_array_id().ok()?))
    }

    /// Returns the user's supplementary groups. slurm-spank would trust that there is a list.
    pub fn groups(&self) -> Vec<libc::gid_t> {
        let (mut groups, mut count): (*const libc::gid_t, c_int) = (std::ptr::null(), 0);
        let item = spank_sys::spank_item_S_JOB_SUPPLEMENTARY_GIDS;
        // SAFETY: the handle is live, and this item takes these two pointers.
        if unsafe { spank_sys::spank_get_item(self.raw, item, &mut groups, &mut count) } != 0
            || groups.is_null()
        {
            return Vec::new();
        }
        // SAFETY: the list has that many entries.
        unsafe { std::slice::from_raw_parts(groups, count.max(0) as usize) }.to_vec()
    }

    pub fn step_id(&self) -> Option<StepId> {
        Some(StepId {
            job: self.spank.job_id().ok()?,
            step: self.spank.job_stepid().ok()?,
        })
    }

    pub fn local_task_id(&self) -> Option<u32> {
        self.spank.task_id().ok()?.try_into().ok()
    }
}

/// Writes to slurmd's log, and not to the user. In srun, it writes to stderr.
pub fn log(line: &str) {
    slurm_spank::spank_log(LogLevel::Info, line);
}

/// Tells the admin of a trouble of the plugin itself.
pub fn complain(step: StepId, what: &str) {
    log(&format!("preflight: step {step}: {what}"));
}

pub fn debug(level: log::Level, line: &str) {
    let level = if level == log::Level::Trace {
        LogLevel::Debug2
    } else {
        LogLevel::Debug
    };
    slurm_spank::spank_log(level, &format!("preflight: {line}"));
}

/// Returns how much of our debug log Slurm would keep, so that no line is worded for nothing.
pub fn debug_level() -> log::LevelFilter {
    let Some(function) = internal(c"get_log_level") else {
        return log::LevelFilter::Off;
    };
    // SAFETY: this has been its signature in every supported release.
    let function =
        unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> c_int>(function) };
    filter_for(function())
}

/// `level` is as Slurm counts them, where `debug` is 5.
pub fn filter_for(level: c_int) -> log::LevelFilter {
    match level {
        ..5 => log::LevelFilter::Off,
        5 => log::LevelFilter::Debug,
        _ => log::LevelFilter::Trace,
    }
}

/// Slurm exports these without promising to, so their absence must not keep the plugin from loading.
/// A newer release may keep a name and change what it means, so there none is used.
fn internal(name: &CStr) -> Option<*mut c_void> {
    if !USES_PRIVATE_SYMBOLS.load(Ordering::Relaxed) {
        return None;
    }
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if address.is_null() {
        log::debug!("this Slurm does not export {name:?}");
        return None;
    }
    Some(address)
}

/// Returns `None` on a Slurm whose private symbols are not used.
pub fn own_configuration() -> Option<Configuration> {
    // SAFETY: the type is from this release's headers, and it is filled in before plugins are loaded.
    Some(Configuration::of(unsafe {
        &*internal(c"slurm_conf")?.cast::<slurm::slurm_conf_t>()
    }))
}

/// In slurmstepd, before it opens the step's output: has it append, unless the job has an `--open-mode`.
///
/// A job's open mode cannot be changed after its submission. So this sets `JobFileAppend` in this one
/// process's copy of the configuration. Returns whether that copy was found.
pub fn append_to_the_output() -> bool {
    /// It makes `dladdr1` return the symbol's entry in its library's table.
    const RTLD_DL_SYMENT: c_int = 1;
    // SAFETY: the name is a C string, and the pointers are valid for the calls.
    let (address, symbol) = unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"slurm_conf".as_ptr());
        let mut symbol = std::ptr::null_mut();
        libc::dladdr1(
            address,
            &mut std::mem::zeroed(),
            &mut symbol,
            RTLD_DL_SYMENT,
        );
        (address, symbol.cast::<libc::Elf64_Sym>().as_ref())
    };
    // The size shows that it is the struct of Slurm's public header, also in a release that we have not read.
    if symbol.is_none_or(|symbol| symbol.st_size != size_of::<slurm::slurm_conf_t>() as u64) {
        return false;
    }
    // SAFETY: it has this type, and nothing reads this field before the hook has returned.
    unsafe { (*address.cast::<slurm::slurm_conf_t>()).job_file_append = 1 };
    true
}

#[derive(Clone)]
pub struct Configuration {
    pub has_task_prolog: bool,
    pub requeues_by_default: bool,
    pub srun_ports: Option<RangeInclusive<u16>>,
}

impl Configuration {
    pub fn of(slurms: &slurm::slurm_conf_t) -> Self {
        // SAFETY: it is null, or points to the first and the last port.
        let ports = unsafe { slurms.srun_port_range.cast::<[u16; 2]>().as_ref() };
        Self {
            has_task_prolog: !slurms.task_prolog.is_null(),
            requeues_by_default: slurms.job_requeue != 0,
            srun_ports: ports
                .filter(|[first, _]| *first != 0)
                .map(|[first, last]| *first..=*last),
        }
    }
}

/// Only in srun: whether an option or its variable is set, for the component that srun has just parsed.
pub fn srun_has_option(name: &CStr) -> Option<bool> {
    type IsSet = unsafe extern "C" fn(*mut c_void, *const c_char) -> bool;
    let (function, options) = (internal(c"slurm_option_isset")?, internal(c"opt")?);
    // SAFETY: in every supported release this is its signature, and `opt` holds srun's options.
    Some(unsafe { std::mem::transmute::<*mut c_void, IsSet>(function)(options, name.as_ptr()) })
}

/// Returns whether this is a `SLURM_RLIMIT_…=…` that the node's slurm.conf excludes. srun sends only those that its own
/// slurm.conf includes, so the private table matters only if the two differ.
pub fn is_an_ignored_limit(variable: &[u8]) -> bool {
    #[repr(C)]
    struct Entry {
        resource: c_int,
        name: *const c_char,
        propagate: c_int,
    }
    let Some(limit) = variable.strip_prefix(b"SLURM_RLIMIT_") else {
        return false;
    };
    let Some(function) = internal(c"get_slurm_rlimits_info") else {
        return false;
    };
    // SAFETY: this has been its signature, and that its entries' layout, in every supported release.
    let function =
        unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> *const Entry>(function) };
    let table = function();
    // SAFETY: the table is static, and we stop at the entry without a name that ends it.
    let entries = (0..).map(|index| unsafe { &*table.wrapping_add(index) });
    let mut entries = entries.take_while(|entry| !entry.name.is_null());
    // SAFETY: each name is a C string.
    let value =
        |entry: &Entry| limit.strip_prefix(unsafe { CStr::from_ptr(entry.name) }.to_bytes());
    // A `U` marks the user's own --propagate.
    entries.any(|entry| {
        entry.propagate != 1 && value(entry).is_some_and(|value| !value.starts_with(b"=U"))
    })
}

/// Returns whether `value` is the very string that this process's variable holds, and not just an equal one.
pub fn is_own_variable(name: &str, value: &CStr) -> bool {
    // SAFETY: the name is a C string, and the result is only compared.
    CString::new(name)
        .is_ok_and(|name| std::ptr::eq(unsafe { libc::getenv(name.as_ptr()) }, value.as_ptr()))
}

/// In srun, sbatch or salloc: sets a variable for the step or the job that it is about to launch.
pub fn set_own_variable(name: &str, value: Option<&str>) {
    match value {
        // SAFETY: the command itself changes its environment at these points, from this thread.
        Some(value) => unsafe { std::env::set_var(name, value) },
        // SAFETY: as above.
        None => unsafe { std::env::remove_var(name) },
    }
}
