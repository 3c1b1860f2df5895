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

pub fn start_detached(words: &[CString], variable: &CStr, outside: &Outside) -> io::Result<()> {
    let mut words: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
    words.push(std::ptr::null());
    let variables = [variable.as_ptr(), std::ptr::null()];
    let mut all_cpus = CpuSet::new();
    for cpu in 0..CpuSet::count() {
        all_cpus.set(cpu)?;
    }
    if let Some(child) = fork()? {
        return match reap(child) {
            0 => Ok(()),
            _ => Err(io::Error::other("it could not leave the job's cgroup")),
        };
    }
    // This is a fork of a process with threads, so it only makes system calls.
    if leave_the_job(outside, &all_cpus).is_err() {
        exit_at_once(1);
    }
    // After a second fork, the program is no child of slurmstepd.
    match fork() {
        Ok(Some(_)) => exit_at_once(0),
        Ok(None) => {
            // SAFETY: both lists hold C strings, and end with a null pointer.
            unsafe { libc::execve(words[0], words.as_ptr(), variables.as_ptr()) };
            exit_at_once(1)
        }
        Err(_) => exit_at_once(1),
    }
}

fn leave_the_job(Outside { cgroup, mounts }: &Outside, all_cpus: &CpuSet) -> nix::Result<()> {
    close_all_but([0, 1, 2, cgroup.as_raw_fd(), mounts.as_raw_fd()]);
    write(cgroup, b"0")?;
    sched_setaffinity(Pid::from_raw(0), all_cpus)?;
    setns(mounts, CloneFlags::CLONE_NEWNS)?;
    // slurmstepd has taken on the user's umask.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    setsid()?;
    chdir(c"/")?;
    quiet_streams()?;
    SigSet::empty().thread_set_mask()
}
