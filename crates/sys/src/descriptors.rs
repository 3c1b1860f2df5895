//! The descriptors that a process has inherited.

use nix::fcntl::{OFlag, open};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, fstat};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

/// Returns a copy of the descriptor `number`, if that is open.
pub fn inherited(number: RawFd) -> Option<OwnedFd> {
    // SAFETY: fcntl only fails for a number that is not an open descriptor.
    let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) };
    if copy < 0 {
        return None;
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(copy) })
}

pub fn inherited_socket(number: RawFd) -> Option<OwnedFd> {
    inherited(number)
        .filter(|fd| fstat(fd).is_ok_and(|file| file.st_mode & libc::S_IFMT == libc::S_IFSOCK))
}

/// This is only for a new child, which never returns to the code that owns the descriptors. It does not allocate.
pub fn close_all_but<const N: usize>(mut keep: [RawFd; N]) {
    keep.sort_unstable();
    let mut first = 0;
    for kept in keep {
        if !close_range(first, kept - 1) {
            return close_each_but(&keep);
        }
        first = kept + 1;
    }
    if !close_range(first, RawFd::MAX) {
        close_each_but(&keep);
    }
}

fn close_range(first: RawFd, last: RawFd) -> bool {
    // SAFETY: as for `close_all_but`.
    first > last || unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } == 0
}

/// Linux has no `close_range` before 5.9.
fn close_each_but(keep: &[RawFd]) {
    // The limit can be in the millions, and the table is as large as it has had to be.
    let limit = || getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
    for fd in (0..table_size().unwrap_or_else(limit) as RawFd).filter(|fd| !keep.contains(fd)) {
        // SAFETY: as in `close_all_but`.
        unsafe { libc::close(fd) };
    }
}

fn table_size() -> Option<u64> {
    let status = open(c"/proc/self/status", OFlag::O_RDONLY, Mode::empty()).ok()?;
    let mut text = [0; 512];
    let length = nix::unistd::read(status, &mut text).ok()?;
    let line = text[..length]
        .split(|byte| *byte == b'\n')
        .find_map(|line| line.strip_prefix(b"FDSize:"))?;
    str::from_utf8(line).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::child::{exit_at_once, fork, reap};

    #[test]
    fn without_close_range_a_high_descriptor_is_closed_too() {
        let Some(child) = fork().unwrap() else {
            // SAFETY: it takes only numbers.
            let [kept, high] = [900, 1000].map(|number| unsafe { libc::dup2(2, number) });
            close_each_but(&[kept]);
            exit_at_once(
                u8::from(inherited(kept).is_some()) + 2 * u8::from(inherited(high).is_some()),
            )
        };
        assert_eq!(reap(child), 1);
    }
}
