//! Whether TMPDIR or the working directory is full, just after a task has failed.

use crate::files::Root;
use crate::probe::disk;
use protocol::finding::text::excerpt;
use protocol::finding::{Bytes, Finding, Id, Owner, Subject};
use std::os::fd::RawFd;

/// Reports the first of the two directories that is full.
/// The watcher has left the task's own descriptors open for us.
pub fn full([tmpdir, cwd]: [Option<RawFd>; 2]) -> Option<Finding> {
    if let Some(finding) = check(tmpdir, "TMPDIR") {
        return Some(
            finding.fix("set TMPDIR to a directory with free space, or remove files there"),
        );
    }
    let finding = check(cwd, "the working directory")?;
    Some(finding.fix("remove files there, or write to another file system"))
}

fn check(directory: Option<RawFd>, name: &str) -> Option<Finding> {
    let link = format!("/proc/self/fd/{}", directory?);
    let disk = disk::read(&Root::host(), link.as_ref())?;
    if !disk.is_full() || disk.is_read_only {
        return None;
    }
    let path = excerpt(&std::fs::read_link(link).ok()?.to_string_lossy());
    let state = if disk.has_inodes {
        format!("had {} free of {}", Bytes(disk.free), Bytes(disk.size))
    } else {
        "had no free inode".into()
    };
    let message = format!("when a task failed, {name} ({path}) {state}");
    let finding = Finding::fail(Id::DiskFull, Owner::Job, message)
        .about(Subject::aspect(name))
        .figure("size", disk.size)
        .figure("free", disk.free);
    Some(finding)
}
