//! Starts the command as the job's user from a thread of slurmstepd, and never waits for it.
//!
//! Its parent is a keeper, a fork that stays root. The keeper kills it when told to, so the user
//! cannot keep it alive. And slurmstepd, which sleeps after reaping a stranger, never sees it.
//! Both are forks of a process with threads, so they only make system calls.

use super::as_user::Identity;
use super::command::{Command, exec, file_with};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::poll::PollFlags;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, read, write};
use protocol::command::{EXIT_NOT_STARTED, Failure, INSPECT};
use std::io::{self, PipeReader};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;
use sys::child::{exit_at_once, fork, reap};
use sys::{close_all_but, wait_for};

pub struct Keeper {
    pid: Pid,
    /// The keeper waits for its end, and hangs up when it exits.
    control: UnixStream,
    /// The command's standard output, which never blocks.
    pub output: PipeReader,
}

impl Keeper {
    /// The command inherits `keep`.
    pub fn start(
        command: &Command,
        input: &[u8],
        keep: [Option<RawFd>; 2],
        user: &Identity,
    ) -> Result<Self, Failure> {
        let command = command.fd()?;
        let its_input = file_with(input)?;
        let (output, its_output) = io::pipe()?;
        let (control, its_control) = UnixStream::pair()?;
        fcntl(&output, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map_err(io::Error::from)?;
        if let Some(pid) = fork()? {
            return Ok(Self {
                pid,
                control,
                output,
            });
        }
        let [stdin, stdout] = [its_input.as_raw_fd(), its_output.as_raw_fd()];
        let [kept, also_kept] = keep.map(Option::unwrap_or_default);
        let control = its_control.as_raw_fd();
        close_all_but([0, 1, 2, command, stdin, stdout, kept, also_kept, control]);
        if quiet_streams().is_err() {
            exit_at_once(EXIT_NOT_STARTED);
        }
        match fork() {
            Ok(Some(program)) => {
                drop((its_input, its_output));
                while read(&its_control, &mut [0]) == Err(Errno::EINTR) {}
                // It has not been reaped, so the pid is still its own.
                let _ = kill(program, Signal::SIGKILL);
                exit_at_once(reap(program));
            }
            Ok(None) if confine(user).is_ok() => {
                exec(command, INSPECT, [stdin, stdout, 2], keep);
            }
            _ => {}
        }
        exit_at_once(EXIT_NOT_STARTED)
    }

    /// The keeper kills the command if it still runs, and then `control` hangs up.
    pub fn end(&self) {
        let _ = self.control.shutdown(Shutdown::Write);
    }

    pub fn control(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }

    pub fn is_gone(&self) -> bool {
        wait_for(self.control(), PollFlags::POLLIN, Instant::now())
    }

    /// Returns the command's exit code. It blocks unless the keeper `is_gone`.
    pub fn reap(self) -> u8 {
        reap(self.pid)
    }
}

/// A keeper that is stuck must not hold the step's output open.
pub(super) fn quiet_streams() -> nix::Result<()> {
    let nowhere = open(
        c"/dev/null",
        OFlag::O_RDWR | OFlag::O_CLOEXEC,
        Mode::empty(),
    )?;
    dup2_stdin(&nowhere)?;
    dup2_stdout(&nowhere)?;
    dup2_stderr(&nowhere)
}

fn confine(user: &Identity) -> nix::Result<()> {
    chdir(c"/")?;
    // If memory runs out, the kernel must take this process and none of the job's.
    write(
        open(
            c"/proc/self/oom_score_adj",
            OFlag::O_WRONLY | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?,
        b"1000",
    )?;
    user.assume()?;
    // The user can take control of it. It must stay one process, which the keeper can kill.
    setrlimit(Resource::RLIMIT_NPROC, 0, 0)?;
    prctl::set_no_new_privs()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    nix::unistd::setsid()?;
    SigSet::empty().thread_set_mask()
}
