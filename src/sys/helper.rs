//! Starts a program as the job's user from a thread of slurmstepd, and never waits for it.
//!
//! Its parent is a keeper, a fork that stays root. The keeper kills it when the leash is let go, so
//! the user cannot keep it alive. And slurmstepd, which sleeps after reaping a stranger, never sees it.
//! Both are forks of a process with threads, so they only make system calls.

use super::exit::exit_at_once;
use super::isolate::{close_all_but, fork};
use super::wait::wait_for;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::poll::PollFlags;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::stat::Mode;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, pipe2, read, write};
use std::ffi::{CStr, CString};
use std::fmt;
use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Instant;

const CANNOT_START: u8 = 126;
const NOT_FOUND: u8 = 127;
const SIGNALLED: u8 = 128;

#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub uid: libc::uid_t,
    pub gid: libc::gid_t,
    pub groups: Vec<libc::gid_t>,
}

/// How the program ended: an exit code, as a shell would give it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fate(pub u8);

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            CANNOT_START => f.write_str("could not be started"),
            NOT_FOUND => f.write_str("was not found"),
            code @ SIGNALLED.. => write!(f, "was killed by signal {}", code - SIGNALLED),
            code => write!(f, "ended with exit code {code}"),
        }
    }
}

pub struct Helper {
    keeper: Pid,
    leash: UnixStream,
    /// Its standard output, which never blocks.
    pub output: File,
}

impl Helper {
    /// Runs the first of `programs` that exists, with one argument and no variables. It inherits `also`.
    pub fn start(
        programs: &[CString],
        argument: &CStr,
        input: &[u8],
        also: [Option<RawFd>; 2],
        user: &Identity,
    ) -> io::Result<Self> {
        let its_input = File::from(memfd_create(c"preflight", MFdFlags::MFD_CLOEXEC)?);
        its_input.write_all_at(input, 0)?;
        let (output, its_output) = pipe2(OFlag::O_CLOEXEC)?;
        fcntl(&output, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let (leash, its_leash) = UnixStream::pair()?;
        let highest = highest_descriptor()?;
        if let Some(keeper) = fork()? {
            return Ok(Self { keeper, leash, output: output.into() });
        }
        close_all_but(
            [
                0,
                1,
                2,
                also[0].unwrap_or(0),
                also[1].unwrap_or(0),
                its_input.as_raw_fd(),
                its_output.as_raw_fd(),
                its_leash.as_raw_fd(),
            ],
            highest,
        );
        if quiet_streams().is_err() {
            exit_at_once(CANNOT_START);
        }
        match fork() {
            Ok(Some(program)) => {
                drop((its_input, its_output));
                exit_at_once(keep(program, its_leash.as_fd()))
            }
            Ok(None) if become_user(its_input.as_fd(), &its_output, user).is_ok() => {
                for fd in also.into_iter().flatten() {
                    // SAFETY: it takes only numbers.
                    unsafe { libc::fcntl(fd, libc::F_SETFD, 0) };
                }
                exit_at_once(exec(programs, argument))
            }
            _ => exit_at_once(CANNOT_START),
        }
    }

    /// The keeper kills the program if it still runs, and then `leash` hangs up.
    pub fn let_go(&self) {
        let _ = self.leash.shutdown(Shutdown::Write);
    }

    pub fn leash(&self) -> BorrowedFd<'_> {
        self.leash.as_fd()
    }

    /// The keeper's exit hangs the leash up.
    pub fn is_gone(&self) -> bool {
        wait_for(self.leash(), PollFlags::POLLIN, Instant::now())
    }

    /// Blocks unless it `is_gone`.
    pub fn reap(self) -> Fate {
        match waitpid(self.keeper, Some(WaitPidFlag::__WALL)) {
            Ok(status) => fate(status),
            Err(_) => Fate(CANNOT_START),
        }
    }
}

pub(super) fn highest_descriptor() -> io::Result<RawFd> {
    Ok(RawFd::try_from(getrlimit(Resource::RLIMIT_NOFILE)?.0).unwrap_or(RawFd::MAX))
}

fn fate(status: WaitStatus) -> Fate {
    match status {
        WaitStatus::Exited(_, code) => Fate(code as u8),
        WaitStatus::Signaled(_, signal, _) => Fate(SIGNALLED + signal as u8),
        _ => Fate(CANNOT_START),
    }
}

/// A keeper that is stuck must not hold the step's output open.
pub(super) fn quiet_streams() -> nix::Result<()> {
    let nowhere = open(c"/dev/null", OFlag::O_RDWR | OFlag::O_CLOEXEC, Mode::empty())?;
    dup2_stdin(&nowhere)?;
    dup2_stdout(&nowhere)?;
    dup2_stderr(&nowhere)
}

fn keep(program: Pid, leash: BorrowedFd<'_>) -> u8 {
    while read(leash, &mut [0]) == Err(Errno::EINTR) {}
    // It has not been reaped, so the pid is still its own.
    let _ = kill(program, Signal::SIGKILL);
    waitpid(program, Some(WaitPidFlag::__WALL)).map_or(CANNOT_START, |status| fate(status).0)
}

fn become_user(input: BorrowedFd<'_>, output: &OwnedFd, user: &Identity) -> nix::Result<()> {
    dup2_stdin(input)?;
    dup2_stdout(output)?;
    chdir(c"/")?;
    // If memory runs out, the kernel must take this process and none of the job's.
    write(open(c"/proc/self/oom_score_adj", OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty())?, b"1000")?;
    // Not through libc, which would wait for the threads of the process that this was forked from.
    // SAFETY: the list has that length, and the other calls take only numbers.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_setgroups, user.groups.len(), user.groups.as_ptr()))?;
        Errno::result(libc::syscall(libc::SYS_setresgid, user.gid, user.gid, user.gid))?;
        Errno::result(libc::syscall(libc::SYS_setresuid, user.uid, user.uid, user.uid))?;
    }
    // The user can take control of it. It must stay one process, which the keeper can kill.
    setrlimit(Resource::RLIMIT_NPROC, 0, 0)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    prctl::set_no_new_privs()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    nix::unistd::setsid()?;
    SigSet::empty().thread_set_mask()
}

fn exec(programs: &[CString], argument: &CStr) -> u8 {
    for program in programs {
        let (words, no_variables) =
            ([program.as_ptr(), argument.as_ptr(), std::ptr::null()], [std::ptr::null()]);
        // SAFETY: both lists hold C strings, and end with a null pointer.
        unsafe { libc::execve(program.as_ptr(), words.as_ptr(), no_variables.as_ptr()) };
        if !matches!(Errno::last(), Errno::ENOENT | Errno::ENOTDIR) {
            return CANNOT_START;
        }
    }
    NOT_FOUND
}
