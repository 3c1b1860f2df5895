//! A part of an image file, and the little-endian numbers in it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

#[derive(Debug)]
pub struct Span {
    pub file: File,
    pub start: u64,
    pub len: u64,
}

impl Span {
    /// Reads a part of the span. The caller bounds `length`.
    pub fn bytes(&self, at: u64, length: u64) -> io::Result<Vec<u8>> {
        if at.checked_add(length).is_none_or(|end| end > self.len) {
            return Err(damaged("it refers to data beyond its end"));
        }
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, self.start + at)?;
        Ok(bytes)
    }

    /// Fails unless the span is at least `needed` bytes long.
    pub fn reaches(&self, needed: u64) -> io::Result<()> {
        if needed <= self.len {
            return Ok(());
        }
        let has = self.start + self.len;
        let needed = self.start.saturating_add(needed);
        Err(io::Error::other(format!(
            "it is truncated: it has {has} bytes and needs at least {needed}. Copy or download it again"
        )))
    }
}

/// The part of an image file that holds its squashfs.
pub struct FileSystem {
    pub span: Span,
    pub has_overlay: bool,
}

/// Where a little-endian number lies in a record, in bytes.
#[derive(Clone, Copy)]
pub struct Field {
    offset: usize,
    width: usize,
}

impl Field {
    pub const fn u16_at(offset: usize) -> Self {
        Self { offset, width: 2 }
    }

    pub const fn u32_at(offset: usize) -> Self {
        Self { offset, width: 4 }
    }

    pub const fn u64_at(offset: usize) -> Self {
        Self { offset, width: 8 }
    }

    /// The caller makes sure that the record is long enough.
    pub fn of(self, record: &[u8]) -> u64 {
        let mut bytes = [0; 8];
        bytes[..self.width].copy_from_slice(&record[self.offset..self.offset + self.width]);
        u64::from_le_bytes(bytes)
    }
}

pub fn damaged(how: &str) -> io::Error {
    io::Error::other(format!("it is damaged: {how}. Copy or build it again"))
}
