//! Who can have filled the node's own /tmp. The costly part is read only when it is full.

use super::disk::{self, Disk, NodeTmp};
use super::jobs;
use crate::files::Root;
use crate::workload::Launch;
use nix::sys::stat::lstat;
use nix::unistd::getuid;
use std::fs;
use std::path::{Path, PathBuf};

pub const PATH: &str = "/tmp";
/// Jobs on other nodes can fill any other kind, and asking it for its room may hang.
const LOCAL_FILE_SYSTEMS: [&str; 7] = ["tmpfs", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs"];
const MOST_FILES: usize = 4096;
const BLOCK_SIZE: u64 = 512;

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
    let mut tmp = NodeTmp {
        has_other_jobs: jobs::others_run(root, launch),
        ..NodeTmp::default()
    };
    tmp.add_files(device);
    Some(tmp)
}

impl NodeTmp {
    #[allow(clippy::useless_conversion, reason = "the types differ by platform")]
    fn add_files(&mut self, device: u64) {
        let own = getuid().as_raw();
        let mut dirs = vec![PathBuf::from(PATH)];
        let mut room = MOST_FILES;
        while let Some(dir) = dirs.pop() {
            for entry in fs::read_dir(dir).into_iter().flatten().flatten().take(room) {
                room -= 1;
                let path = entry.path();
                let Ok(stat) = lstat(&path) else {
                    continue;
                };
                if stat.st_dev != device {
                    continue;
                }
                if stat.st_mode & libc::S_IFMT == libc::S_IFDIR {
                    dirs.push(path);
                    continue;
                }
                // A file with several names is met several times.
                let names = u64::from(stat.st_nlink).max(1);
                let bytes = stat.st_blocks as u64 * BLOCK_SIZE / names;
                if stat.st_uid == own {
                    self.own_bytes += bytes;
                } else {
                    self.other_users_bytes += bytes;
                }
            }
            if room == 0 {
                return;
            }
        }
    }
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
