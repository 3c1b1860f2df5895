//! Giving up root's rights, in a child of slurmstepd.

use nix::errno::Errno;
use nix::unistd::{ForkResult, fork};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use sys::child::{collect, exit_at_once};

#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub uid: libc::uid_t,
    pub gid: libc::gid_t,
    pub groups: Vec<libc::gid_t>,
}

impl Identity {
    /// This cannot be undone. It does not go through libc, which would wait for the threads of the process that this was forked from.
    pub(super) fn assume(&self) -> nix::Result<()> {
        // SAFETY: the list has that length, and the other calls take only numbers.
        unsafe {
            Errno::result(libc::syscall(
                libc::SYS_setgroups,
                self.groups.len(),
                self.groups.as_ptr(),
            ))?;
            Errno::result(libc::syscall(
                libc::SYS_setresgid,
                self.gid,
                self.gid,
                self.gid,
            ))?;
            Errno::result(libc::syscall(
                libc::SYS_setresuid,
                self.uid,
                self.uid,
                self.uid,
            ))?;
        }
        // This process still holds a copy of slurmstepd's memory, which the user must not read.
        nix::sys::prctl::set_dumpable(false)
    }
}

/// This is for a call to Slurm that has no way to say on whose behalf it is made. Returns what `call` returns.
pub fn call_as_user(
    user: &Identity,
    timeout: Duration,
    call: impl FnOnce() -> String,
) -> io::Result<String> {
    let (answer, mut its_answer) = io::pipe()?;
    // SAFETY: libc and Slurm reset their locks after this kind of fork, which is how tasks are made too.
    // If the child meets a lock all the same, it is killed at the timeout.
    let ForkResult::Parent { child } = unsafe { fork() }? else {
        if user.assume().is_ok()
            && let Ok(result) = catch_unwind(AssertUnwindSafe(call))
        {
            let _ = its_answer.write_all(result.as_bytes());
        }
        exit_at_once(0)
    };
    drop(its_answer);
    let (bytes, failure) = collect(child, answer, timeout);
    if bytes.is_empty() {
        return Err(io::Error::other(format!("the call {failure}")));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
