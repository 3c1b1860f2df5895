//! The room in a directory.

use crate::files::{Root, Unreadable, noted};
use nix::sys::statvfs::{FsFlags, statvfs};
use protocol::finding::MIB;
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

/// What is known of the files in a full /tmp that all jobs on this node share.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct NodeTmp {
    pub has_other_jobs: Option<bool>,
    /// These two count only the files that could be seen, so they are lower bounds.
    pub own_bytes: u64,
    pub other_users_bytes: u64,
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
