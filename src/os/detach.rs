//! Starts a program as root that outlives slurmstepd, with nothing of the job's.

use super::keeper::quiet_streams;
use nix::sched::{CloneFlags, CpuSet, sched_setaffinity, setns};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, chdir, setsid, write};
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use sys::child::{exit_at_once, fork, reap};
use sys::close_all_but;

/// Where slurmd's own children live.
pub struct Outside {
    /// A `cgroup.procs`. Moving there also leaves the job's device filter.
    pub cgroup: File,
    /// A mount namespace, since slurmstepd may be in the job's.
    pub mounts: File,
}

pub fn start_detached(
    words: &[CString],
    variable: &CStr,
    Outside { cgroup, mounts }: &Outside,
) -> io::Result<()> {
    let words: Vec<_> = words
        .iter()
        .map(|word| word.as_ptr())
        .chain([std::ptr::null()])
        .collect();
    let variables = [variable.as_ptr(), std::ptr::null()];
    let mut all_cpus = CpuSet::new();
    (0..CpuSet::count()).try_for_each(|cpu| all_cpus.set(cpu))?;
    if let Some(child) = fork()? {
        return match reap(child) {
            0 => Ok(()),
            _ => Err(io::Error::other("it could not leave the job's cgroup")),
        };
    }
    // This is a fork of a process with threads, so it only makes system calls.
    close_all_but([0, 1, 2, cgroup.as_raw_fd(), mounts.as_raw_fd()]);
    let leave = || {
        write(cgroup, b"0")?;
        sched_setaffinity(Pid::from_raw(0), &all_cpus)?;
        setns(mounts, CloneFlags::CLONE_NEWNS)?;
        // slurmstepd has taken on the user's.
        umask(Mode::S_IWGRP | Mode::S_IWOTH);
        setsid()?;
        chdir(c"/")?;
        quiet_streams()?;
        SigSet::empty().thread_set_mask()
    };
    match leave().map(|()| fork()) {
        Ok(Ok(Some(_))) => exit_at_once(0),
        Ok(Ok(None)) => {
            // SAFETY: both lists hold C strings, and end with a null pointer.
            unsafe { libc::execve(words[0], words.as_ptr(), variables.as_ptr()) };
            exit_at_once(1)
        }
        _ => exit_at_once(1),
    }
}
