//! The C boundary: what Slurm looks up in the plugin, and a guard around each hook.
//!
//! We export the hooks ourselves, not through slurm-spank's macro. The macro also exports the prolog
//! and epilog hooks, which cost every job a helper process, and after one panic it fails every
//! later hook, which drains the node.

mod gate;
mod guard;
mod hand_on;
mod idle_options;
mod leader;
mod mpirun;
mod options;
mod output;
mod probe;
mod restart;
mod stepd;
mod submit;
mod task;
mod to_watcher;

use crate::slurm::api::{self, Context, Handle};
use crate::slurm::fault;
use guard::guard;
use protocol::policy::Site;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

#[unsafe(no_mangle)]
static plugin_name: [u8; 10] = *b"preflight\0";
#[unsafe(no_mangle)]
static plugin_type: [u8; 6] = *b"spank\0";
#[unsafe(no_mangle)]
static plugin_version: c_uint = api::VERSION;

// slurm-spank exports this callback, which we do not use, and another Rust plugin might bind to our copy.
std::arch::global_asm!(".hidden spank_option_callback");

/// By `disable=1`. Every hook after the first then returns at once.
static IS_DISABLED: AtomicBool = AtomicBool::new(false);

macro_rules! hooks {
    ($($symbol:ident: $($context:pat => $function:path),+;)+) => {$(
        /// # Safety
        /// Slurm passes its handle, and `argc` strings in `argv`.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol(spank: *mut c_void, argc: c_int, argv: *const *const c_char) -> c_int {
            if IS_DISABLED.load(Ordering::Relaxed) {
                return 0;
            }
            guard(stringify!($symbol), || {
                // SAFETY: these are the hook's own arguments, and the handle does not outlive it.
                unsafe {
                    api::with_handle(spank, argc, argv, |handle| match handle.context() {
                        $(Some($context) => $function(handle),)+
                        _ => {}
                    });
                }
            })
        }
    )+};
}

hooks! {
    slurm_spank_init: Context::Local | Context::Allocator | Context::Remote => init, Context::Slurmd => stepd::vet_settings;
    slurm_spank_init_post_opt: Context::Local | Context::Allocator => options_parsed, Context::Remote => stepd::prepare;
    slurm_spank_local_user_init: Context::Local => submit::step_created;
    slurm_spank_task_post_fork: Context::Remote => stepd::task_forked;
    slurm_spank_task_init: Context::Remote => task::init;
    slurm_spank_task_exit: Context::Remote => stepd::task_exited;
    slurm_spank_exit: Context::Local => submit::exit, Context::Remote => stepd::exit;
}

/// Only now does srun know of its `-v`.
fn options_parsed(handle: &Handle) {
    start_debug_log();
    submit::options_parsed(handle);
}

fn start_debug_log() {
    let level = api::debug_level();
    if level > log::max_level() {
        sys::debug::send_to(level, api::debug);
    }
}

fn init(handle: &Handle) {
    if Site::is_disabled_everywhere(&handle.settings()) {
        IS_DISABLED.store(true, Ordering::Relaxed);
        return options::accept_and_ignore(handle);
    }
    // The plugin has a standard library of its own, so this hook is nobody else's.
    std::panic::set_hook(Box::new(|panic| {
        let text = protocol::finding::text::printable(&panic.to_string());
        api::log(&format!(
            "preflight: internal error, ignored so that the job can run: {text}"
        ));
    }));
    fault::choose(handle);
    if fault::point("newer-slurm") {
        api::USES_PRIVATE_SYMBOLS.store(false, Ordering::Relaxed);
    }
    start_debug_log();
    options::register(handle);
    fault::point("slurm_spank_init");
}
