//! In a job's own user namespace, slurmstepd may not open the kernel's log. The extern step stays outside, and opens it.

use crate::os::{FdChannel, spawn_masked};
use nix::poll::PollFlags;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};
use sys::job_socket::{self, Purpose};

const TIMEOUT: Duration = Duration::from_millis(500);

fn open_here() -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/kmsg")
}

/// Each caller gets a descriptor of its own, since reading moves it on.
pub fn open(job: u32) -> io::Result<File> {
    open_here().or_else(|denied| {
        let channel = FdChannel::from(OwnedFd::from(job_socket::connect_to(
            job,
            Purpose::KernelLog,
        )?));
        sys::wait_for(channel.as_fd(), PollFlags::POLLIN, Instant::now() + TIMEOUT);
        channel.receive(&mut [0]).map(File::from).ok_or(denied)
    })
}

/// Starts lending the log, in the extern step. It does nothing without Slurm's namespace/linux.
pub fn start(job: u32) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    if !maps.contains("/namespace_linux.so") {
        return;
    }
    if let Err(error) = serve(job) {
        log::debug!("the job's steps may not be able to read the kernel's log: {error}");
    }
}

fn serve(job: u32) -> io::Result<()> {
    let listener = job_socket::listen_for(job, Purpose::KernelLog)?;
    listener.set_nonblocking(false)?;
    spawn_masked("preflight-kmsg", move || {
        for caller in listener.incoming() {
            let Ok(caller) = caller else {
                // This happens when the job is out of memory.
                std::thread::sleep(TIMEOUT / 4);
                continue;
            };
            if job_socket::peer_of(&caller) == Some(0)
                && let Ok(log) = open_here()
            {
                let _ = FdChannel::from(OwnedFd::from(caller)).send(&[0], Some(log.as_fd()));
            }
        }
    })
}
