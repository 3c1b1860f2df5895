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
    /// The caller bounds `length`.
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
        let (has, needed) = (self.start + self.len, self.start.saturating_add(needed));
        Err(io::Error::other(format!(
            "it is truncated: it has {has} bytes and needs at least {needed}. Copy or download it again"
        )))
    }
}

pub fn number(bytes: &[u8], at: usize, width: usize) -> u64 {
    bytes[at..at + width]
        .iter()
        .rev()
        .fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

pub fn damaged(how: &str) -> io::Error {
    io::Error::other(format!("it is damaged: {how}. Copy or build it again"))
}
