//! Reads squashfs 4.0 on demand, so that the cost does not grow with the size of the image.

use super::compression::Compression;
use super::span::{Span, damaged, number};
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;

pub const MAGIC: &[u8] = b"hsqs";
const SUPERBLOCK: u64 = 96;
const TABLE_BLOCK: u64 = 8192;
const MOST_TABLE_BYTES: u64 = 64 << 20;
const NO_FRAGMENT: u64 = 0xffff_ffff;
const FRAGMENTS_PER_BLOCK: u64 = 512;

/// A place in a table: where its block lies in the image, and the offset in the decompressed block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cursor {
    block: u64,
    offset: u64,
}

pub struct Inode {
    pub permissions: u32,
    pub number: u64,
    pub size: u64,
    pub kind: Kind,
}

pub enum Kind {
    Directory(Cursor),
    File(Extent),
    Link(Cursor),
    Special,
}

pub struct Extent {
    start: u64,
    block_sizes: Cursor,
    /// The shared block that holds the file's tail.
    fragment: u64,
    fragment_offset: u64,
}

#[derive(Debug)]
pub struct Squashfs {
    pub root: Cursor,
    span: Span,
    compression: Compression,
    block_size: u64,
    inodes: u64,
    directories: u64,
    fragments: u64,
    /// Decompressed blocks of the tables, each with the place of the next.
    blocks: HashMap<u64, (Vec<u8>, u64)>,
    table_bytes: u64,
}

impl Squashfs {
    pub fn open(span: Span) -> io::Result<Self> {
        span.reaches(SUPERBLOCK)?;
        let header = span.bytes(0, SUPERBLOCK)?;
        let field = |at, width| number(&header, at, width);
        let block_size = field(12, 4);
        if !header.starts_with(MAGIC)
            || field(28, 4) == 4 && !(4096..=1 << 20).contains(&block_size)
        {
            return Err(damaged("its squashfs header is not valid"));
        }
        if field(28, 4) != 4 {
            return Err(io::Error::other(
                "its squashfs version is not 4.0. Build it again",
            ));
        }
        span.reaches(field(40, 8))?;
        let (root, inodes) = (field(32, 8), field(64, 8));
        Ok(Self {
            root: Cursor {
                block: inodes.saturating_add(root >> 16),
                offset: root & 0xffff,
            },
            span,
            compression: Compression::from_id(field(20, 2))?,
            block_size,
            inodes,
            directories: field(72, 8),
            fragments: field(80, 8),
            blocks: HashMap::new(),
            table_bytes: 0,
        })
    }

    fn spend(&mut self, bytes: u64) -> io::Result<()> {
        self.table_bytes += bytes;
        if self.table_bytes > MOST_TABLE_BYTES {
            let most = MOST_TABLE_BYTES >> 20;
            return Err(io::Error::other(format!(
                "its directories are larger than the limit of {most} MiB"
            )));
        }
        Ok(())
    }

    fn block(&self, at: u64, stored: u64, is_plain: bool, most: u64) -> io::Result<Vec<u8>> {
        if !(1..=most).contains(&stored) {
            return Err(damaged("a block has an impossible size"));
        }
        let bytes = self.span.bytes(at, stored)?;
        if is_plain {
            Ok(bytes)
        } else {
            self.compression.expand(&bytes, most)
        }
    }

    fn data_block(&self, at: u64, size_word: u64) -> io::Result<Vec<u8>> {
        self.block(
            at,
            size_word & 0xff_ffff,
            size_word & 1 << 24 != 0,
            self.block_size,
        )
    }

    fn take(&mut self, cursor: &mut Cursor, length: u64) -> io::Result<Vec<u8>> {
        self.spend(length)?;
        let mut bytes = Vec::new();
        while (bytes.len() as u64) < length {
            if !self.blocks.contains_key(&cursor.block) {
                self.spend(TABLE_BLOCK)?;
                let word = number(&self.span.bytes(cursor.block, 2)?, 0, 2);
                let (at, stored) = (cursor.block + 2, word & 0x7fff);
                let block = self.block(at, stored, word & 0x8000 != 0, TABLE_BLOCK)?;
                self.blocks.insert(cursor.block, (block, at + stored));
            }
            let (block, next) = &self.blocks[&cursor.block];
            let rest = block
                .get(cursor.offset as usize..)
                .ok_or_else(|| damaged("a table is too short"))?;
            let part = &rest[..rest.len().min(length as usize - bytes.len())];
            bytes.extend_from_slice(part);
            cursor.offset += part.len() as u64;
            if part.len() == rest.len() {
                *cursor = Cursor {
                    block: *next,
                    offset: 0,
                };
            }
        }
        Ok(bytes)
    }

    pub fn inode(&mut self, mut at: Cursor) -> io::Result<Inode> {
        let header = self.take(&mut at, 16)?;
        // Each type has a second, extended form.
        let kind = number(&header, 0, 2);
        let length = match kind {
            1 | 2 => 16,
            3 | 10 => 8,
            8 => 24,
            9 => 40,
            4..=14 => 0,
            _ => return Err(damaged("a file has an unknown type")),
        };
        let body = self.take(&mut at, length)?;
        let field = |at, width| number(&body, at, width);
        let directory = |block, offset| {
            Kind::Directory(Cursor {
                block: self.directories.saturating_add(block),
                offset,
            })
        };
        let file = |start, fragment, fragment_offset| {
            Kind::File(Extent {
                start,
                block_sizes: at,
                fragment,
                fragment_offset,
            })
        };
        let (size, kind) = match kind {
            1 => (field(8, 2), directory(field(0, 4), field(10, 2))),
            8 => (field(4, 4), directory(field(8, 4), field(18, 2))),
            2 => (field(12, 4), file(field(0, 4), field(4, 4), field(8, 4))),
            9 => (field(8, 8), file(field(0, 8), field(28, 4), field(32, 4))),
            3 | 10 => (field(4, 4), Kind::Link(at)),
            _ => (0, Kind::Special),
        };
        let permissions = number(&header, 2, 2) as u32 & 0o7777;
        Ok(Inode {
            permissions,
            number: number(&header, 12, 4),
            size,
            kind,
        })
    }

    pub fn link_target(&mut self, mut at: Cursor, size: u64) -> io::Result<OsString> {
        if size > libc::PATH_MAX as u64 {
            return Err(damaged("a link is too long"));
        }
        self.take(&mut at, size).map(OsString::from_vec)
    }

    /// Each name with the place of its inode.
    pub fn entries(&mut self, mut at: Cursor, size: u64) -> io::Result<BTreeMap<OsString, Cursor>> {
        // The size counts three bytes for `.` and `..`, which are not stored.
        let listing = self.take(&mut at, size.saturating_sub(3))?;
        let (mut rest, mut entries) = (&listing[..], BTreeMap::new());
        while !rest.is_empty() {
            let mut next = |length| {
                rest.split_off(..length)
                    .ok_or_else(|| damaged("a directory is too short"))
            };
            let run = next(12)?;
            let block = self.inodes.saturating_add(number(run, 4, 4));
            for _ in 0..=number(run, 0, 4) {
                let entry = next(8)?;
                let name = next(number(entry, 6, 2) as usize + 1)?;
                if name.contains(&b'/') || name == b"." || name == b".." {
                    return Err(damaged("a file has an impossible name"));
                }
                entries.insert(
                    OsString::from_vec(name.into()),
                    Cursor {
                        block,
                        offset: number(entry, 0, 2),
                    },
                );
            }
        }
        Ok(entries)
    }

    /// The caller bounds `size`.
    pub fn copy(&mut self, extent: &Extent, size: u64, to: &File) -> io::Result<()> {
        let too_short = || damaged("a file is shorter than its size");
        let tail = if extent.fragment == NO_FRAGMENT {
            0
        } else {
            size % self.block_size
        };
        let (mut sizes, mut at) = (extent.block_sizes, extent.start);
        to.set_len(size)?;
        for offset in (0..size - tail).step_by(self.block_size as usize) {
            let word = number(&self.take(&mut sizes, 4)?, 0, 4);
            // Zero stands for a hole.
            if word != 0 {
                let (block, length) = (
                    self.data_block(at, word)?,
                    self.block_size.min(size - offset),
                );
                to.write_all_at(block.get(..length as usize).ok_or_else(too_short)?, offset)?;
                at += word & 0xff_ffff;
            }
        }
        if tail != 0 {
            let index = self
                .fragments
                .saturating_add(extent.fragment / FRAGMENTS_PER_BLOCK * 8);
            let block = number(&self.span.bytes(index, 8)?, 0, 8);
            let entry = self.take(
                &mut Cursor {
                    block,
                    offset: extent.fragment % FRAGMENTS_PER_BLOCK * 16,
                },
                16,
            )?;
            let shared = self.data_block(number(&entry, 0, 8), number(&entry, 8, 4))?;
            let range = extent.fragment_offset as usize..(extent.fragment_offset + tail) as usize;
            to.write_all_at(shared.get(range).ok_or_else(too_short)?, size - tail)?;
        }
        Ok(())
    }
}
