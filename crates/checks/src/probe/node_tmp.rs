//! Who can have filled the node's own /tmp. The costly part is read only when it is full.

use super::disk::{self, Disk, NodeTmp};
use super::{file_owners, jobs};
use crate::files::Root;
use crate::workload::Launch;
use std::path::Path;

pub const PATH: &str = "/tmp";
/// Jobs on other nodes can fill any other kind, and asking it for its room may hang.
const LOCAL_FILE_SYSTEMS: [&str; 7] = ["tmpfs", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs"];

/// Reads /tmp for a health check, if it is on this node's own disk or in its memory.
pub fn for_a_health_check(root: &Root, launch: &Launch) -> Option<Disk> {
    local_mount(root)?;
    let mut disk = disk::read(root, PATH.as_ref())?;
    if disk.is_full() && !disk.is_read_only {
        disk.node_tmp = Some(NodeTmp {
            has_other_jobs: jobs::others_run(root, launch),
            ..NodeTmp::default()
        });
    }
    Some(disk)
}

/// Returns `None` unless `tmpdir`, which is full, lies in the node's /tmp.
pub fn behind(root: &Root, launch: &Launch, tmpdir: &Path) -> Option<NodeTmp> {
    // A folder that was mounted there may be this job's or this user's alone, with a quota of its own.
    if !root.is_host() || !local_mount(root)?.is_whole {
        return None;
    }
    let device = root.metadata(PATH).ok()?.dev();
    let is_inside = root.resolve(tmpdir).ok()?.starts_with(PATH);
    if !is_inside || root.metadata(tmpdir).ok()?.dev() != device {
        return None;
    }
    let whole = disk::read(root, PATH.as_ref())?;
    if !whole.is_full() || whole.is_read_only {
        return None;
    }
    let bytes = file_owners::count(PATH);
    Some(NodeTmp {
        has_other_jobs: jobs::others_run(root, launch),
        own_bytes: bytes.own,
        other_users_bytes: bytes.other_users,
    })
}

#[derive(Debug, PartialEq)]
struct LocalMount {
    /// It shows the whole file system, and not one folder of it.
    is_whole: bool,
}

fn local_mount(root: &Root) -> Option<LocalMount> {
    let mount = local_mount_in(&root.read("/proc/self/mountinfo").ok()?)?;
    // A link may lead to any file system.
    if root.link_target(PATH).is_some() {
        return None;
    }
    Some(mount)
}

fn local_mount_in(table: &str) -> Option<LocalMount> {
    // A later mount covers an earlier one.
    let mounted_at = |place| {
        table
            .lines()
            .rfind(|line| line.split(' ').nth(4) == Some(place))
    };
    let line = mounted_at(PATH).or_else(|| mounted_at("/"))?;
    let (_, after_options) = line.split_once(" - ")?;
    if !LOCAL_FILE_SYSTEMS.contains(&after_options.split(' ').next()?) {
        return None;
    }
    Some(LocalMount {
        is_whole: line.split(' ').nth(3) == Some("/"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_file_system_is_the_nodes() {
        let is_whole = |mounts: &[(&str, &str, &str)]| {
            let line = |(folder, place, kind): &(&str, &str, &str)| {
                format!("30 1 8:1 {folder} {place} rw shared:1 - {kind} source rw\n")
            };
            let table: String = mounts.iter().map(line).collect();
            local_mount_in(&table).map(|mount| mount.is_whole)
        };
        let disk = ("/", "/", "ext4");
        let diskless = ("/", "/", "nfs4");
        assert_eq!(is_whole(&[disk]), Some(true));
        assert_eq!(is_whole(&[diskless]), None);
        assert_eq!(is_whole(&[diskless, ("/", "/tmp", "tmpfs")]), Some(true));
        assert_eq!(is_whole(&[disk, ("/", "/tmp", "lustre")]), None);
        assert_eq!(
            is_whole(&[disk, ("/", "/tmp", "xfs"), ("/4182/.4182", "/tmp", "xfs")]),
            Some(false)
        );
    }
}
