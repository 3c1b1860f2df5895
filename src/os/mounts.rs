//! Tells what kind of file system a task's directory is on, without asking that file system. It may hang.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::{AsRawFd, OwnedFd};

const LARGEST_TABLE: u64 = 1 << 20;

/// Returns what the kernel has in its cache.
pub(super) fn known_stats(file: &OwnedFd) -> Option<libc::statx> {
    // SAFETY: statx holds only numbers.
    let mut stats: libc::statx = unsafe { std::mem::zeroed() };
    let flags = libc::AT_EMPTY_PATH | libc::AT_STATX_DONT_SYNC;
    // SAFETY: both pointers are valid for the call.
    let result = unsafe {
        libc::statx(
            file.as_raw_fd(),
            c"".as_ptr(),
            flags,
            libc::STATX_TYPE,
            &mut stats,
        )
    };
    if result != 0 {
        return None;
    }
    Some(stats)
}

/// It goes by the mounts of the process `pid`. In doubt, the answer is no.
pub fn is_tmpfs(dir: &OwnedFd, pid: i32) -> bool {
    let Some(stats) = known_stats(dir) else {
        return false;
    };
    let device = format!("{}:{}", stats.stx_dev_major, stats.stx_dev_minor);
    let Ok(table) = File::open(format!("/proc/{pid}/mountinfo")) else {
        return false;
    };
    let mut lines = BufReader::new(table.take(LARGEST_TABLE))
        .split(b'\n')
        .map_while(Result::ok);
    let mount =
        lines.find(|line| line.split(|byte| *byte == b' ').nth(2) == Some(device.as_bytes()));
    // The type follows a dash. The kernel escapes the spaces in paths, so none can pass for that.
    let mount = String::from_utf8_lossy(mount.as_deref().unwrap_or_default());
    matches!(
        mount.split(' ').skip_while(|field| *field != "-").nth(1),
        Some("tmpfs" | "devtmpfs")
    )
}
