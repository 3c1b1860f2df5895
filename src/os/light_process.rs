//! A vfork with a deadline, for system calls that may hang on a file server.
//!
//! A fork would copy slurmstepd's page tables at each launch. A thread would not do either: if one hangs
//! in the kernel, so does slurmstepd's next change of its user id, which waits for all threads.

use super::shared::SharedWords;
use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::unistd::Pid;
use protocol::command::Failure;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

const STACK_SIZE: usize = 32 << 10;
const SHARES_OUR_MEMORY: u32 = 1;

/// Runs `body` in a new process that shares our memory, and sleeps until that process has called exec or
/// has ended. Returns its pid, and what `body` has returned, if it has. At the deadline, the process is killed.
///
/// # Safety
/// `body` may only make system calls. It must not allocate, free, lock or panic, since it may be killed anywhere.
pub(super) unsafe fn run<T: Copy + 'static>(
    flags: CloneFlags,
    deadline: Duration,
    body: impl Fn() -> T + 'static,
) -> Result<(Pid, Option<T>), Failure> {
    extern "C" fn enter(work: *mut c_void) -> c_int {
        // SAFETY: this is `work` from below, which outlives the process.
        unsafe { (*work.cast::<Box<dyn Fn()>>())() };
        0
    }
    // A process that hangs may use these after we have given up on it, so they are never freed.
    let result: &Cell<Option<T>> = Box::leak(Box::new(Cell::new(None)));
    let work: &mut Box<dyn Fn()> = Box::leak(Box::new(Box::new(move || result.set(Some(body())))));
    let stack = Box::leak(Box::<[u128]>::new_uninit_slice(
        STACK_SIZE / size_of::<u128>(),
    ));
    let state = SharedWords(Box::leak(Box::new([AtomicU32::new(SHARES_OUR_MEMORY)])));

    // The kernel clears the state at the exec or the end, and wakes us. Without an exit signal,
    // slurmstepd's own `wait` does not meet this process.
    let flags = flags.bits() | libc::CLONE_VM | libc::CLONE_CHILD_CLEARTID;
    let top_of_stack = stack.as_mut_ptr_range().end;
    let unused = std::ptr::null_mut::<c_void>();
    // SAFETY: the stack is aligned and is the process's alone, and the caller answers for `body`.
    let pid = unsafe {
        libc::clone(
            enter,
            top_of_stack.cast(),
            flags,
            std::ptr::from_mut(work).cast(),
            unused,
            unused,
            state.0[0].as_ptr(),
        )
    };
    let pid = Pid::from_raw(Errno::result(pid).map_err(io::Error::from)?);

    state.wait_while(0, SHARES_OUR_MEMORY, Instant::now() + deadline);
    if state.0[0].load(Ordering::Acquire) == SHARES_OUR_MEMORY {
        // It is not waited for, since it may be stuck where no signal reaches it.
        let _ = kill(pid, Signal::SIGKILL);
        return Err(Failure::Late(deadline));
    }
    Ok((pid, result.get()))
}

/// Returns what `work` returns, unless the deadline comes first. The descriptors that it opens are ours too.
///
/// # Safety
/// As for `run`.
pub(super) unsafe fn within<T: Copy + 'static>(
    deadline: Duration,
    work: impl Fn() -> T + 'static,
) -> Result<T, Failure> {
    // The handlers of the program that loaded us must not run in that process.
    let mask = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .map_err(io::Error::from)?;
    // SAFETY: the caller answers for `work`.
    let outcome = unsafe { run(CloneFlags::CLONE_FILES, deadline, work) };
    mask.thread_set_mask().map_err(io::Error::from)?;
    let (pid, result) = outcome?;
    let code = sys::child::reap(pid);
    result.ok_or(Failure::of_exit(code))
}
