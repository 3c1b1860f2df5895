//! Whose files take the room in a directory that all jobs on a node share.

use nix::sys::stat::{lstat, stat};
use nix::unistd::getuid;
use std::fs;
use std::path::PathBuf;

const MOST_FILES: usize = 4096;
const BLOCK_SIZE: u64 = 512;

/// These count only the files that could be seen, so they are lower bounds.
#[derive(Default)]
pub struct BytesByOwner {
    pub own: u64,
    pub other_users: u64,
}

/// Adds up the files below `dir`, a path of the host, without leaving its file system.
#[allow(clippy::useless_conversion, reason = "the types differ by platform")]
pub fn count(dir: &str) -> BytesByOwner {
    let mut total = BytesByOwner::default();
    let Ok(top) = stat(dir) else {
        return total;
    };
    let own = getuid().as_raw();
    let mut dirs = vec![PathBuf::from(dir)];
    let mut room = MOST_FILES;
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten().take(room) {
            room -= 1;
            let path = entry.path();
            let Ok(stat) = lstat(&path) else {
                continue;
            };
            if stat.st_dev != top.st_dev {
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
                total.own += bytes;
            } else {
                total.other_users += bytes;
            }
        }
        if room == 0 {
            break;
        }
    }
    total
}
