//! The room for temporary files.

use super::disk::{self, Disk};
use super::node_tmp;
use crate::files::Root;
use crate::workload::Launch;
use protocol::probe::InUse;

/// Reads the file system of TMPDIR, with the room that it had before the step's tasks started.
pub fn read(root: &Root, launch: &Launch, before: &InUse) -> Option<Disk> {
    if launch.is_health_check() {
        return node_tmp::for_a_health_check(root, launch);
    }
    let path = match launch.env.raw("TMPDIR") {
        Some(dir) if !dir.is_empty() => launch.cwd.join(dir),
        _ => node_tmp::PATH.into(),
    };
    let mut disk = disk::read(root, &path)?;
    if let Some(room) = before.room_on(root.metadata(&path).ok()?.dev()) {
        disk.free = room.bytes;
        disk.has_inodes |= room.inodes > 0;
    }
    if disk.is_full() {
        disk.node_tmp = node_tmp::behind(root, launch, &path);
    }
    Some(disk)
}
