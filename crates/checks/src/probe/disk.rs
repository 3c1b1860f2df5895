//! The room in TMPDIR, or in another directory.

use super::node_tmp::{self, NodeTmp};
use crate::files::{Root, Unreadable, noted};
use crate::workload::Launch;
use nix::sys::statvfs::{FsFlags, statvfs};
use protocol::finding::MIB;
use protocol::probe::InUse;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// The file system on which a directory lies.
#[derive(Debug, Serialize, Deserialize)]
pub struct Disk {
    pub path: String,
    pub size: u64,
    pub free: u64,
    pub has_inodes: bool,
    #[serde(default)]
    pub is_read_only: bool,
    /// This is known only if the directory is in the node's own /tmp, and that is full.
    #[serde(default)]
    pub node_tmp: Option<NodeTmp>,
}

impl Disk {
    /// Whether no inode is free, or less than a MiB and less than a sixteenth of the size.
    pub fn is_full(&self) -> bool {
        if self.size == 0 {
            return false;
        }
        !self.has_inodes || self.free < (self.size / 16).min(MIB)
    }
}

/// Reads the file system of TMPDIR, with the room that it had before the step's tasks started.
pub fn read_tmpdir(root: &Root, launch: &Launch, before: &InUse) -> Option<Disk> {
    if launch.is_health_check() {
        return node_tmp::for_a_health_check(root, launch);
    }
    let path = match launch.env.raw("TMPDIR") {
        Some(dir) if !dir.is_empty() => launch.cwd.join(dir),
        _ => node_tmp::PATH.into(),
    };
    let mut disk = read(root, &path)?;
    if let Some(room) = before.room_on(root.metadata(&path).ok()?.dev()) {
        disk.free = room.bytes;
        disk.has_inodes |= room.inodes > 0;
    }
    if disk.is_full() {
        disk.node_tmp = node_tmp::behind(root, launch, &path);
    }
    Some(disk)
}

#[allow(clippy::useless_conversion, reason = "the types differ by platform")]
pub fn read(root: &Root, path: &Path) -> Option<Disk> {
    let stats = root
        .host_path(path)
        .and_then(|outside| Ok(statvfs(&outside)?));
    let stats = noted(stats.map_err(|error| Unreadable::io(path, &error)))?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.fragment_size().into());
    Some(Disk {
        path: path.to_string_lossy().into_owned(),
        size: bytes(stats.blocks().into()),
        free: bytes(stats.blocks_available().into()),
        is_read_only: stats.flags().contains(FsFlags::ST_RDONLY),
        has_inodes: stats.files() == 0 || stats.files_available() > 0,
        node_tmp: None,
    })
}
