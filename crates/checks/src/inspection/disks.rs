//! Whether TMPDIR or the working directory is full, just after a task has failed.

use crate::files::Root;
use crate::probe::disk;
use protocol::finding::text::excerpt;
use protocol::finding::{Bytes, Finding, Id, Owner, Subject};
use std::os::fd::RawFd;

/// The watcher has left the task's own descriptors open for us.
pub fn full([tmpdir, cwd]: [Option<RawFd>; 2]) -> Option<Finding> {
    let places = [
        (
            tmpdir,
            "TMPDIR",
            "set TMPDIR to a directory with free space, or remove files there",
        ),
        (
            cwd,
            "the working directory",
            "remove files there, or write to another file system",
        ),
    ];
    places.into_iter().find_map(|(fd, name, fix)| {
        let link = format!("/proc/self/fd/{}", fd?);
        let disk = disk::read(&Root::host(), link.as_ref())
            .filter(|disk| disk.is_full() && !disk.is_read_only)?;
        let path = excerpt(&std::fs::read_link(link).ok()?.to_string_lossy());
        let state = match disk.has_inodes {
            true => format!("had {} free of {}", Bytes(disk.free), Bytes(disk.size)),
            false => "had no free inode".into(),
        };
        let finding = Finding::fail(
            Id::DiskFull,
            Owner::Job,
            format!("when a task failed, {name} ({path}) {state}"),
        );
        Some(
            finding
                .fix(fix)
                .about(Subject::aspect(name))
                .figure("size", disk.size)
                .figure("free", disk.free),
        )
    })
}
