//! In a job's own user namespace, slurmstepd may not open the kernel's log. The extern step stays outside, and opens it.

use crate::os::{FdChannel, spawn_masked};
use nix::poll::PollFlags;
use nix::sys::socket::{getsockopt, sockopt};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// Only root may enter it.
const DIRECTORY: &str = "/run/slurm-preflight";
const TIMEOUT: Duration = Duration::from_millis(500);

static OWN_SOCKET: OnceLock<String> = OnceLock::new();

fn socket_of(job: u32) -> String {
    format!("{DIRECTORY}/{job}.kmsg")
}

fn open_here() -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")
}

/// Each caller gets a descriptor of its own, since reading moves it on.
pub fn open(job: u32) -> io::Result<File> {
    open_here().or_else(|denied| {
        let channel = FdChannel::from(OwnedFd::from(UnixStream::connect(socket_of(job))?));
        sys::wait_for(channel.as_fd(), PollFlags::POLLIN, Instant::now() + TIMEOUT);
        channel.receive().and_then(|(_, fd)| fd).map(File::from).ok_or(denied)
    })
}

/// In the extern step. It does nothing without Slurm's namespace/linux.
pub fn start(job: u32) {
    if fs::read_to_string("/proc/self/maps").is_ok_and(|maps| maps.contains("/namespace_linux.so")) {
        serve(OWN_SOCKET.get_or_init(|| socket_of(job))).unwrap_or_else(|error| {
            log::debug!("the job's steps may not be able to read the kernel's log: {error}")
        });
    }
}

fn serve(path: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(DIRECTORY)?;
    // An earlier run of the job may have left it behind.
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    spawn_masked("preflight-kmsg", move || {
        for caller in listener.incoming() {
            // As when the job is out of memory.
            let Ok(caller) = caller.inspect_err(|_| std::thread::sleep(TIMEOUT / 4)) else { continue };
            let is_root = getsockopt(&caller, sockopt::PeerCredentials).is_ok_and(|peer| peer.uid() == 0);
            if let Some(Ok(log)) = is_root.then(open_here) {
                FdChannel::from(OwnedFd::from(caller)).send(0, Some(log.as_fd()));
            }
        }
    })
}

pub fn stop() {
    OWN_SOCKET.get().iter().for_each(|path| _ = fs::remove_file(path));
}
