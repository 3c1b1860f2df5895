//! How a job's steps reach its batch step: a FIFO on the first node, which only the job's owner can open.

use protocol::wire::StepNote;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;

/// Only root can make a file in that directory.
pub fn path(job: u32) -> String {
    format!("/run/slurm-preflight.{job}.steps")
}

/// For reading too, so that a write never raises SIGPIPE.
pub fn open(job: u32) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path(job))
}

/// Whether a batch step on this node listens.
pub fn tell(job: u32, note: &StepNote) -> bool {
    let line = serde_json::to_string(note).unwrap_or_default() + "\n";
    let written = open(job).and_then(|mut fifo| fifo.write_all(line.as_bytes()));
    written
        .inspect_err(|error| log::trace!("no batch step on this node is told about this step: {error}"))
        .is_ok()
}
