//! In slurmstepd, as root: runs the site's HealthCheckProgram ahead of its time. That program decides about draining.

use super::controller;
use crate::os::{Outside, start_detached};
use nix::fcntl::{Flock, FlockArg};
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, SystemTime};
use step::signs::complaints;

/// An attribute with the time of the last run. It is on a file of slurmd's own cgroup, which all steps share.
const STAMP: &CStr = c"trusted.slurm-preflight.health";
const PAUSE: Duration = Duration::from_secs(60);
/// As slurmd gives it.
const TIME_LIMIT: &str = "60";
const TIMEOUT_PROGRAMS: [&str; 2] = ["/usr/bin/timeout", "/bin/timeout"];

/// Starts the program, and returns its path. Returns `None` if it has run within the last minute.
pub fn run(node: &str, outside: &Outside) -> io::Result<Option<String>> {
    if !is_our_turn(&outside.cgroup)? {
        return Ok(None);
    }
    let program = controller::health_check_program()?;
    if program.is_empty() {
        return Err(io::Error::other(complaints::NO_HEALTH_CHECK_PROGRAM));
    }
    let timeout = TIMEOUT_PROGRAMS
        .into_iter()
        .find(|path| Path::new(path).exists())
        .ok_or(io::Error::other(complaints::NO_TIMEOUT_PROGRAM))?;
    let words = [timeout, "-s", "KILL", TIME_LIMIT, &program]
        .into_iter()
        .map(CString::new)
        .collect::<Result<Vec<_>, _>>()?;
    // slurmd gives it this variable and no other.
    start_detached(
        &words,
        &CString::new(format!("SLURMD_NODENAME={node}"))?,
        outside,
    )?;
    Ok(Some(program))
}

fn is_our_turn(shared_file: &File) -> io::Result<bool> {
    let Ok(file) = Flock::lock(shared_file.try_clone()?, FlockArg::LockExclusiveNonblock) else {
        return Ok(false);
    };
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs();
    // It stays zero if there has been no run.
    let mut stamp = [0; 8];
    // SAFETY: the name is a C string, and the buffer has that length.
    unsafe {
        libc::fgetxattr(
            file.as_raw_fd(),
            STAMP.as_ptr(),
            stamp.as_mut_ptr().cast(),
            stamp.len(),
        )
    };
    if now.abs_diff(u64::from_ne_bytes(stamp)) < PAUSE.as_secs() {
        return Ok(false);
    }
    stamp = now.to_ne_bytes();
    // SAFETY: as above.
    let result = unsafe {
        libc::fsetxattr(
            file.as_raw_fd(),
            STAMP.as_ptr(),
            stamp.as_ptr().cast(),
            stamp.len(),
            0,
        )
    };
    nix::Error::result(result)?;
    Ok(true)
}
