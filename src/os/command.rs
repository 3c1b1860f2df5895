//! The `slurm-preflight` command, which does all that reads a user's files or loads a library.
//!
//! It is opened once and run from that descriptor. So it can be reached from inside a container, and
//! an upgrade does not change it under a running step. After the exec it has none of our memory.
//! Some kernels with TOMOYO refuse that exec in a container without /dev/fd. The checks are then UNKNOWN.

use super::light_process;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sched::CloneFlags;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::Mode;
use nix::unistd::Pid;
use protocol::command::{self, Failure, SUBCOMMAND, VERSION};
use protocol::finding::text::list;
use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use sys::child;

#[derive(Debug)]
pub struct Command(Result<OwnedFd, Failure>);

impl Command {
    /// `chosen` is the site's `command=`. A file server that hangs costs no more than the deadline.
    pub fn open(chosen: Option<&Path>, deadline: Duration) -> Self {
        let places = command::places(chosen, own_path().as_deref());
        let paths: Vec<CString> = places
            .iter()
            .flat_map(|path| CString::new(path.as_os_str().as_bytes()))
            .collect();
        let open_the_first = move || {
            let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
            paths
                .iter()
                .find_map(|path| open(path.as_c_str(), flags, Mode::empty()).ok())
                .map(OwnedFd::into_raw_fd)
        };
        // SAFETY: it makes only system calls, on paths that are C strings already.
        let opened = unsafe { light_process::within(deadline, open_the_first) };
        Self(match opened {
            // SAFETY: the descriptor is new, and nothing else owns it.
            Ok(Some(fd)) => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
            Ok(None) => {
                let places = places.iter().map(|path| path.display());
                Err(Failure::Missing(list(places)))
            }
            Err(failure) => Err(failure),
        })
    }

    pub(super) fn fd(&self) -> Result<RawFd, Failure> {
        self.0
            .as_ref()
            .map(AsRawFd::as_raw_fd)
            .map_err(Clone::clone)
    }

    /// Runs it to its end. Returns its output, and what to say if that is not a whole answer.
    pub fn ask(
        &self,
        role: &'static CStr,
        input: &[u8],
        keep: Option<RawFd>,
        deadline: Duration,
    ) -> (Vec<u8>, Failure) {
        let start = || -> Result<_, Failure> {
            let input = file_with(input)?;
            let (output, its_output) = io::pipe()?;
            // A container may have no /dev/null, and a command that hangs must not hold the step's stderr open.
            let streams = [
                input.as_raw_fd(),
                its_output.as_raw_fd(),
                its_output.as_raw_fd(),
            ];
            Ok((self.spawn(role, streams, keep, deadline)?, output))
        };
        match start() {
            Ok((pid, output)) => child::collect(pid, output, deadline),
            Err(failure) => (Vec::new(), failure),
        }
    }

    /// Starts it as a child with this thread's ids, limits, cgroup, affinity, mounts and signal mask.
    /// The exec reads the command's file, so it has a deadline too.
    pub fn spawn(
        &self,
        role: &'static CStr,
        streams: [RawFd; 3],
        keep: Option<RawFd>,
        deadline: Duration,
    ) -> Result<Pid, Failure> {
        let command = self.fd()?;
        let become_the_command = move || exec(command, role, streams, [keep, None]);
        // SAFETY: `exec` makes only system calls.
        let (pid, error) =
            unsafe { light_process::run(CloneFlags::empty(), deadline, become_the_command) }?;
        let Some(error) = error else { return Ok(pid) };
        child::reap(pid);
        Err(io::Error::from(error).into())
    }
}

pub(super) fn file_with(content: &[u8]) -> io::Result<File> {
    let file = File::from(memfd_create(c"preflight", MFdFlags::MFD_CLOEXEC)?);
    file.write_all_at(content, 0)?;
    Ok(file)
}

/// This runs in a new child. The command gets no variables, and no descriptors but `streams` and `keep`.
pub(super) fn exec(
    command: RawFd,
    role: &CStr,
    streams: [RawFd; 3],
    keep: [Option<RawFd>; 2],
) -> Errno {
    let end = std::ptr::null::<libc::c_char>();
    let words = [
        c"slurm-preflight".as_ptr(),
        SUBCOMMAND.as_ptr(),
        VERSION.as_ptr(),
        role.as_ptr(),
        end,
    ];
    // SAFETY: it takes only numbers.
    let keep_open = |fd: RawFd| unsafe { libc::fcntl(fd, libc::F_SETFD, 0) };
    // SAFETY: both lists hold C strings, and end with a null pointer.
    let run = || unsafe {
        libc::syscall(
            libc::SYS_execveat,
            command,
            c"".as_ptr(),
            words.as_ptr(),
            &end,
            libc::AT_EMPTY_PATH,
        )
    };
    for (number, fd) in (0..).zip(streams) {
        // SAFETY: it takes only numbers, and the child has a table of descriptors of its own.
        if unsafe { libc::dup2(fd, number) } < 0 {
            return Errno::last();
        }
    }
    sys::close_all_but([0, 1, 2, command, keep[0].unwrap_or(0), keep[1].unwrap_or(0)]);
    for fd in keep.into_iter().flatten() {
        keep_open(fd);
    }
    run();
    // If the site has wrapped it in a script, the interpreter must be able to read that.
    if Errno::last() == Errno::ENOENT {
        keep_open(command);
        run();
    }
    Errno::last()
}

/// Returns the file that Slurm has loaded.
fn own_path() -> Option<PathBuf> {
    // SAFETY: Dl_info holds only pointers that may be null.
    let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: the address is only compared, and `info` is valid for the call.
    if unsafe { libc::dladdr(own_path as *const libc::c_void, &mut info) } == 0
        || info.dli_fname.is_null()
    {
        return None;
    }
    // SAFETY: it is a C string that lives as long as this code is loaded.
    Some(OsStr::from_bytes(unsafe { CStr::from_ptr(info.dli_fname) }.to_bytes()).into())
}
