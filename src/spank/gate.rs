//! In srun: has the command serve srun's extra port, and asks Slurm for it what it cannot ask itself.

use crate::os::{Background, Command};
use crate::slurm::{controller, fault};
use nix::poll::PollFlags;
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::shutdown;
use protocol::command::{Failure, GATE, GateRequest};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

const TIME_TO_FINISH: Duration = Duration::from_secs(4);

pub struct Gate {
    /// The command's standard input.
    input: UnixStream,
    thread: Background<()>,
    /// The pid of the srun that has started it.
    owner: u32,
}

impl Gate {
    /// It prints to `stderr`, or else to srun's own.
    pub fn start(
        command: Command,
        listener: TcpListener,
        request: &GateRequest,
        stderr: Option<File>,
        deadline: Duration,
    ) -> io::Result<Self> {
        let job = request.step.id.job;
        let (mut input, its_input) = UnixStream::pair()?;
        input.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
        let work = move || {
            fault::point("gate");
            if let Err(failure) = serve(&command, &listener, its_input, stderr, job, deadline) {
                log::debug!(
                    "each node decides for itself, since the slurm-preflight command {failure}"
                );
            }
            // A helper that srun has forked may hold a copy, on which nodes would wait for nothing.
            let _ = shutdown(listener.as_raw_fd(), nix::sys::socket::Shutdown::Both);
        };
        Ok(Self {
            input,
            // The command inherits the thread's mask, so Ctrl-C and scancel do not cut its report short.
            thread: Background::start("preflight-gate", work, || {})?,
            owner: std::process::id(),
        })
    }

    /// Returns once whatever was still unprinted has been printed.
    pub fn stop(&self) {
        // srun's forked helpers run its exit handlers too, without its threads.
        if self.owner != std::process::id() {
            return;
        }
        let _ = self.input.shutdown(Shutdown::Write);
        self.thread.take_within(TIME_TO_FINISH);
    }
}

fn serve(
    command: &Command,
    listener: &TcpListener,
    input: UnixStream,
    stderr: Option<File>,
    job: u32,
    deadline: Duration,
) -> Result<(), Failure> {
    let (mut questions, its_questions) = UnixStream::pair()?;
    let streams = [
        input.as_raw_fd(),
        its_questions.as_raw_fd(),
        stderr.as_ref().map_or(2, File::as_raw_fd),
    ];
    let pid = command.spawn(GATE, streams, Some(listener.as_raw_fd()), deadline)?;
    drop((input, its_questions, stderr));
    // The nodes wait on the port, so it must close if the command's file server hangs.
    if !sys::wait_for(
        questions.as_fd(),
        PollFlags::POLLIN,
        Instant::now() + deadline,
    ) {
        let _ = kill(pid, Signal::SIGKILL);
        return Err(Failure::Late(deadline));
    }
    let _greeting = questions.read(&mut [0]);
    while questions.read_exact(&mut [0]).is_ok() {
        let answer = serde_json::to_string(&controller::fate(job)).unwrap_or_default() + "\n";
        let _ = questions.write_all(answer.as_bytes());
    }
    match sys::child::reap(pid) {
        0 => Ok(()),
        code => Err(Failure::of_exit(code)),
    }
}
