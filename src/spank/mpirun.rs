//! In an srun that MPI's own launcher has started for its daemons.

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid, getppid};
use protocol::finding::EXIT_REFUSED;
use protocol::mpirun::{HYDRA_DAEMONS, LAUNCHERS, OPEN_MPI_DAEMONS};
use std::ffi::{OsString, c_int, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::OnceLock;

/// This holds srun's pid, and then mpiexec's.
static FAMILY: OnceLock<(Pid, Pid)> = OnceLock::new();

unsafe extern "C" {
    /// It is like atexit, but passes the exit code, which SPANK does not tell.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

fn starts_one_of(daemons: &[&str], command: &[OsString]) -> bool {
    command.first().is_some_and(|word| {
        daemons
            .iter()
            .any(|daemon| Path::new(word).ends_with(daemon))
    })
}

fn parent_is_a_launcher() -> bool {
    let name = std::fs::read_to_string(format!("/proc/{}/comm", getppid())).unwrap_or_default();
    LAUNCHERS.iter().any(|launcher| name.starts_with(launcher))
}

/// Returns one of the job's variables. From Open MPI 6, mpirun keeps those from its srun, so its own are read.
pub fn job_variable(name: &str) -> Option<String> {
    if let Ok(value) = std::env::var(name) {
        return Some(value);
    }
    if !parent_is_a_launcher() {
        return None;
    }
    let variables = std::fs::read(format!("/proc/{}/environ", getppid())).ok()?;
    let start = format!("{name}=");
    String::from_utf8_lossy(&variables)
        .split('\0')
        .find_map(|entry| entry.strip_prefix(&start))
        .map(String::from)
}

/// Open MPI sends srun's output to /dev/null, so the user hears us only through mpirun's own stderr.
pub fn stderr_of_open_mpi(command: &[OsString]) -> Option<File> {
    if !is_open_mpis(command) || !parent_is_a_launcher() {
        return None;
    }
    share_parents_stderr().or_else(reopen_parents_stderr)
}

/// The copy shares its offset, so that mpirun does not write over us. Yama may forbid this.
fn share_parents_stderr() -> Option<File> {
    let parent = sys::child::pidfd_of(getppid())?;
    // SAFETY: it takes only numbers.
    let copy = unsafe {
        libc::syscall(
            libc::SYS_pidfd_getfd,
            parent.as_raw_fd(),
            libc::STDERR_FILENO,
            0,
        )
    };
    if copy < 0 {
        return None;
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Some(unsafe { File::from_raw_fd(copy as c_int) })
}

fn reopen_parents_stderr() -> Option<File> {
    let mut options = File::options();
    options
        .append(true)
        .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK);
    let opened = options.open(format!("/proc/{}/fd/2", getppid()));
    opened
        .inspect_err(|error| log::debug!("cannot open mpirun's stderr: {error}"))
        .ok()
}

pub fn is_open_mpis(command: &[OsString]) -> bool {
    starts_one_of(&OPEN_MPI_DAEMONS, command)
}

pub fn is_hydras(command: &[OsString]) -> bool {
    starts_one_of(&HYDRA_DAEMONS, command)
}

/// MPICH's mpiexec waits for ever for daemons that never start.
pub fn end_mpiexec_if_refused() {
    if parent_is_a_launcher() && FAMILY.set((getpid(), getppid())).is_ok() {
        // SAFETY: the handler takes no argument, and the plugin is linked so that it is never unloaded.
        unsafe { on_exit(exiting, std::ptr::null_mut()) };
    }
}

extern "C" fn exiting(code: c_int, _: *mut c_void) {
    // srun's forked helpers run this too, and an mpiexec that has ended is no longer the parent.
    if code == c_int::from(EXIT_REFUSED) && FAMILY.get() == Some(&(getpid(), getppid())) {
        let _ = kill(getppid(), Signal::SIGTERM);
    }
}
