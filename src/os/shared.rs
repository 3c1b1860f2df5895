//! A few words of memory that a process shares with the children that it forks.

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use std::io;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

/// Starts as zeros. Never unmapped: exec and exit do that.
#[derive(Clone, Copy)]
pub struct SharedWords<const N: usize>(pub &'static [AtomicU32; N]);

impl<const N: usize> SharedWords<N> {
    pub fn new() -> io::Result<Self> {
        let size =
            NonZeroUsize::new(size_of::<[AtomicU32; N]>()).ok_or(io::ErrorKind::InvalidInput)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice disturbs nothing.
        let memory = unsafe { mmap_anonymous(None, size, access, MapFlags::MAP_SHARED) }?;
        // SAFETY: the mapping is aligned, large enough and permanent, and any bits are a valid atomic.
        Ok(Self(unsafe { memory.cast().as_ref() }))
    }

    /// Sleeps while word `index` is `value`, until `until` at the latest.
    pub fn wait_while(self, index: usize, value: u32, until: Instant) {
        let word = &self.0[index];
        while word.load(Ordering::Acquire) == value
            && let Some(left) = until.checked_duration_since(Instant::now())
        {
            let timeout = nix::sys::time::TimeSpec::from_duration(left);
            let timeout: &libc::timespec = timeout.as_ref();
            // SAFETY: both pointers are valid for the call, and the kernel only reads them.
            unsafe {
                libc::syscall(
                    libc::SYS_futex,
                    word.as_ptr(),
                    libc::FUTEX_WAIT,
                    value,
                    timeout,
                )
            };
        }
    }

    pub fn wake(self, index: usize) {
        // SAFETY: the pointer is valid, and the kernel only uses it as a key.
        unsafe {
            libc::syscall(
                libc::SYS_futex,
                self.0[index].as_ptr(),
                libc::FUTEX_WAKE,
                i32::MAX,
            )
        };
    }
}
