//! In slurmstepd, as root: runs the site's HealthCheckProgram ahead of its time. That program decides about draining.

use super::controller;
use crate::os::{Outside, start_detached};
use nix::fcntl::{Flock, FlockArg};
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

/// Its time is that of the last run, for all steps of the node.
const STAMP: &str = "/run/slurm-preflight.health";
const PAUSE: Duration = Duration::from_secs(60);
/// As slurmd gives it.
const TIME_LIMIT: &str = "60";
const TIMEOUT: [&str; 2] = ["/usr/bin/timeout", "/bin/timeout"];

/// Returns the program, unless it is too soon.
pub fn run(node: &str, outside: &Outside) -> io::Result<Option<String>> {
    if !is_our_turn()? {
        return Ok(None);
    }
    let program = controller::health_check_program()?
        .ok_or(io::Error::other("slurm.conf has no HealthCheckProgram"))?;
    let timeout = TIMEOUT
        .into_iter()
        .find(|path| Path::new(path).exists())
        .ok_or(io::Error::other("coreutils' timeout is missing"))?;
    let words = [timeout, "-s", "KILL", TIME_LIMIT, &program]
        .into_iter()
        .map(CString::new)
        .collect::<Result<Vec<_>, _>>()?;
    // slurmd gives it this variable and no other.
    start_detached(&words, &CString::new(format!("SLURMD_NODENAME={node}"))?, outside)?;
    Ok(Some(program))
}

fn is_our_turn() -> io::Result<bool> {
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW)
        .open(STAMP)?;
    let Ok(stamp) = Flock::lock(file, FlockArg::LockExclusiveNonblock) else { return Ok(false) };
    let metadata = stamp.metadata()?;
    // A new file is empty.
    if metadata.len() > 0 && metadata.modified()?.elapsed().is_ok_and(|since| since < PAUSE) {
        return Ok(false);
    }
    stamp.set_len(1)?;
    stamp.set_modified(SystemTime::now())?;
    Ok(true)
}
