//! Reads squashfs 4.0 on demand, so that the cost does not grow with the size of the image.
//!
//! The crate `backhand` is not used, since it loads every inode first and can panic on a damaged image.

use super::compression::Compression;
use super::layout::{
    self, DirectoryInode, FileInode, data_block_size, directory_entry, directory_run,
    fragment_entry, fragment_index, inode_header, inode_type, link_inode, superblock,
    table_block_header,
};
use super::span::{Span, damaged};
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;

pub const MAGIC: &[u8] = b"hsqs";
const BLOCK_SIZES: RangeInclusive<u64> = 4096..=1 << 20;
const TABLE_BLOCK: u64 = 8192;
const MOST_TABLE_BYTES: u64 = 64 << 20;
const NO_FRAGMENT: u64 = 0xffff_ffff;
const FRAGMENTS_PER_BLOCK: u64 = 512;
const PERMISSION_BITS: u32 = 0o7777;
/// A directory's size counts three bytes for `.` and `..`, which are not stored.
const UNSTORED_ENTRIES: u64 = 3;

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

/// The type of a file, with the place of its entries, its data or its target.
pub enum Kind {
    Directory(Cursor),
    File(Extent),
    Link(Cursor),
    Special,
}

/// Where a file's data lie.
pub struct Extent {
    start: u64,
    block_sizes: Cursor,
    /// This is the number of the shared block that holds the file's tail.
    fragment: u64,
    fragment_offset: u64,
}

/// A decompressed block of a table.
#[derive(Debug)]
struct TableBlock {
    bytes: Vec<u8>,
    /// The table's next block lies at this place in the image.
    next: u64,
}

/// A block as it lies in the image.
struct StoredBlock {
    at: u64,
    size: u64,
    is_compressed: bool,
}

impl StoredBlock {
    fn of_data(at: u64, size_word: u64) -> Self {
        Self {
            at,
            size: size_word & data_block_size::SIZE_MASK,
            is_compressed: size_word & data_block_size::UNCOMPRESSED == 0,
        }
    }
}

#[derive(Debug)]
pub struct Squashfs {
    pub root: Cursor,
    span: Span,
    compression: Compression,
    block_size: u64,
    inode_table: u64,
    directory_table: u64,
    fragment_table: u64,
    /// The key is the block's place in the image.
    table_blocks: HashMap<u64, TableBlock>,
    table_bytes: u64,
}

impl Squashfs {
    pub fn open(span: Span) -> io::Result<Self> {
        span.reaches(superblock::LENGTH)?;
        let header = span.bytes(0, superblock::LENGTH)?;
        let invalid = || damaged("its squashfs header is not valid");
        if !header.starts_with(MAGIC) {
            return Err(invalid());
        }
        if superblock::VERSION.of(&header) != superblock::VERSION_4_0 {
            return Err(io::Error::other(
                "its squashfs version is not 4.0. Build it again",
            ));
        }
        let block_size = superblock::BLOCK_SIZE.of(&header);
        if !BLOCK_SIZES.contains(&block_size) {
            return Err(invalid());
        }
        span.reaches(superblock::BYTES_USED.of(&header))?;
        let inode_table = superblock::INODE_TABLE.of(&header);
        // The low 16 bits are the offset in a block, and the others are that block's place in the table.
        let root = superblock::ROOT_INODE.of(&header);
        Ok(Self {
            root: Cursor {
                block: inode_table.saturating_add(root >> 16),
                offset: root & 0xffff,
            },
            span,
            compression: Compression::from_id(superblock::COMPRESSION.of(&header))?,
            block_size,
            inode_table,
            directory_table: superblock::DIRECTORY_TABLE.of(&header),
            fragment_table: superblock::FRAGMENT_TABLE.of(&header),
            table_blocks: HashMap::new(),
            table_bytes: 0,
        })
    }

    /// Counts what is read from the tables, so that no image can take unbounded time or memory.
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

    /// Reads and decompresses a block, which may hold `most` bytes.
    fn read_block(&self, block: &StoredBlock, most: u64) -> io::Result<Vec<u8>> {
        if !(1..=most).contains(&block.size) {
            return Err(damaged("a block has an impossible size"));
        }
        let bytes = self.span.bytes(block.at, block.size)?;
        if block.is_compressed {
            return self.compression.expand(&bytes, most);
        }
        Ok(bytes)
    }

    fn table_block(&mut self, at: u64) -> io::Result<&TableBlock> {
        if !self.table_blocks.contains_key(&at) {
            self.spend(TABLE_BLOCK)?;
            let header = self.span.bytes(at, table_block_header::LENGTH)?;
            let word = table_block_header::WORD.of(&header);
            let stored = StoredBlock {
                at: at + table_block_header::LENGTH,
                size: word & table_block_header::SIZE_MASK,
                is_compressed: word & table_block_header::UNCOMPRESSED == 0,
            };
            let block = TableBlock {
                bytes: self.read_block(&stored, TABLE_BLOCK)?,
                next: stored.at + stored.size,
            };
            self.table_blocks.insert(at, block);
        }
        Ok(&self.table_blocks[&at])
    }

    /// Reads `length` bytes of a table, and moves the cursor past them.
    fn take(&mut self, cursor: &mut Cursor, length: u64) -> io::Result<Vec<u8>> {
        self.spend(length)?;
        let mut bytes = Vec::new();
        while (bytes.len() as u64) < length {
            let block = self.table_block(cursor.block)?;
            let Some(rest) = block.bytes.get(cursor.offset as usize..) else {
                return Err(damaged("a table is too short"));
            };
            let missing = length as usize - bytes.len();
            let part = &rest[..rest.len().min(missing)];
            bytes.extend_from_slice(part);
            cursor.offset += part.len() as u64;
            if part.len() == rest.len() {
                *cursor = Cursor {
                    block: block.next,
                    offset: 0,
                };
            }
        }
        Ok(bytes)
    }

    pub fn inode(&mut self, mut at: Cursor) -> io::Result<Inode> {
        use inode_type::*;
        let header = self.take(&mut at, inode_header::LENGTH)?;
        let (size, kind) = match inode_header::TYPE.of(&header) {
            DIRECTORY => self.directory(at, &layout::BASIC_DIRECTORY)?,
            EXTENDED_DIRECTORY => self.directory(at, &layout::EXTENDED_DIRECTORY)?,
            FILE => self.file(at, &layout::BASIC_FILE)?,
            EXTENDED_FILE => self.file(at, &layout::EXTENDED_FILE)?,
            LINK | EXTENDED_LINK => self.link(at)?,
            FIRST_SPECIAL..=LAST_SPECIAL | FIRST_EXTENDED_SPECIAL..=LAST_EXTENDED_SPECIAL => {
                (0, Kind::Special)
            }
            _ => return Err(damaged("a file has an unknown type")),
        };
        Ok(Inode {
            permissions: inode_header::PERMISSIONS.of(&header) as u32 & PERMISSION_BITS,
            number: inode_header::NUMBER.of(&header),
            size,
            kind,
        })
    }

    /// Reads the size and the kind from the rest of a directory's inode.
    fn directory(&mut self, mut at: Cursor, form: &DirectoryInode) -> io::Result<(u64, Kind)> {
        let body = self.take(&mut at, form.length)?;
        let listing = Cursor {
            block: self.directory_table.saturating_add(form.block.of(&body)),
            offset: form.offset.of(&body),
        };
        Ok((form.size.of(&body), Kind::Directory(listing)))
    }

    /// Reads the size and the kind from the rest of a file's inode.
    fn file(&mut self, mut at: Cursor, form: &FileInode) -> io::Result<(u64, Kind)> {
        let body = self.take(&mut at, form.length)?;
        let extent = Extent {
            start: form.start.of(&body),
            block_sizes: at,
            fragment: form.fragment.of(&body),
            fragment_offset: form.fragment_offset.of(&body),
        };
        Ok((form.size.of(&body), Kind::File(extent)))
    }

    /// Reads the size and the kind from the rest of a link's inode.
    fn link(&mut self, mut at: Cursor) -> io::Result<(u64, Kind)> {
        let body = self.take(&mut at, link_inode::LENGTH)?;
        Ok((link_inode::TARGET_SIZE.of(&body), Kind::Link(at)))
    }

    pub fn link_target(&mut self, mut at: Cursor, size: u64) -> io::Result<OsString> {
        if size > libc::PATH_MAX as u64 {
            return Err(damaged("a link is too long"));
        }
        self.take(&mut at, size).map(OsString::from_vec)
    }

    /// Lists each name in a directory with the place of its inode.
    pub fn entries(&mut self, mut at: Cursor, size: u64) -> io::Result<BTreeMap<OsString, Cursor>> {
        let listing = self.take(&mut at, size.saturating_sub(UNSTORED_ENTRIES))?;
        let mut rest = &listing[..];
        let mut entries = BTreeMap::new();
        while !rest.is_empty() {
            let run = split_record(&mut rest, directory_run::LENGTH)?;
            let block = self
                .inode_table
                .saturating_add(directory_run::INODE_BLOCK.of(run));
            let count = directory_run::COUNT_MINUS_ONE.of(run) + 1;
            for _ in 0..count {
                let entry = split_record(&mut rest, directory_entry::LENGTH)?;
                let name_size = directory_entry::NAME_SIZE_MINUS_ONE.of(entry) + 1;
                let name = split_record(&mut rest, name_size)?;
                if name.contains(&b'/') || name == b"." || name == b".." {
                    return Err(damaged("a file has an impossible name"));
                }
                let offset = directory_entry::INODE_OFFSET.of(entry);
                entries.insert(OsString::from_vec(name.into()), Cursor { block, offset });
            }
        }
        Ok(entries)
    }

    /// Writes a file's data to `to`. The caller bounds `size`.
    pub fn copy(&mut self, extent: &Extent, size: u64, to: &File) -> io::Result<()> {
        let too_short = || damaged("a file is shorter than its size");
        let tail = if extent.fragment == NO_FRAGMENT {
            0
        } else {
            size % self.block_size
        };
        let mut sizes = extent.block_sizes;
        let mut at = extent.start;
        to.set_len(size)?;
        for offset in (0..size - tail).step_by(self.block_size as usize) {
            let word = data_block_size::WORD.of(&self.take(&mut sizes, data_block_size::LENGTH)?);
            if word == data_block_size::HOLE {
                continue;
            }
            let stored = StoredBlock::of_data(at, word);
            let block = self.read_block(&stored, self.block_size)?;
            let length = self.block_size.min(size - offset) as usize;
            to.write_all_at(block.get(..length).ok_or_else(too_short)?, offset)?;
            at += stored.size;
        }
        if tail != 0 {
            let shared = self.fragment(extent.fragment)?;
            let range = extent.fragment_offset as usize..(extent.fragment_offset + tail) as usize;
            to.write_all_at(shared.get(range).ok_or_else(too_short)?, size - tail)?;
        }
        Ok(())
    }

    fn fragment(&mut self, number: u64) -> io::Result<Vec<u8>> {
        let offset_in_index = number / FRAGMENTS_PER_BLOCK * fragment_index::LENGTH;
        let index_at = self.fragment_table.saturating_add(offset_in_index);
        let index = self.span.bytes(index_at, fragment_index::LENGTH)?;
        let mut entry_at = Cursor {
            block: fragment_index::BLOCK.of(&index),
            offset: number % FRAGMENTS_PER_BLOCK * fragment_entry::LENGTH,
        };
        let entry = self.take(&mut entry_at, fragment_entry::LENGTH)?;
        let stored = StoredBlock::of_data(
            fragment_entry::START.of(&entry),
            fragment_entry::SIZE_WORD.of(&entry),
        );
        self.read_block(&stored, self.block_size)
    }
}

/// Takes `length` bytes from the start of a directory's listing.
fn split_record<'a>(listing: &mut &'a [u8], length: u64) -> io::Result<&'a [u8]> {
    listing
        .split_off(..length as usize)
        .ok_or_else(|| damaged("a directory is too short"))
}
