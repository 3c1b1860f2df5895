//! Reads just enough of an ELF file, in bounded pieces, and never maps or runs it.

mod constants;
mod symbols;

pub use constants::Constants;
pub use symbols::Symbols;

use crate::files::{Reading, Root, Unreadable};
use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, SectionHeader64};
use object::{LittleEndian as LE, pod};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const PAGE: u64 = 4096;
const LARGEST_TABLE: u64 = 32 << 20;
const LARGEST_DYNAMIC: u64 = 64 << 10;
const LONGEST_STRING: u64 = 64 << 10;
/// This bounds the bytes of all the names in a dynamic section together.
const MOST_NAME_BYTES: usize = 1 << 20;

/// What tells one file from another, whatever its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
}

/// What the dynamic loader takes from a file.
#[derive(Clone, Debug, Default)]
pub struct Linkage {
    pub machine: u16,
    pub interpreter: Option<PathBuf>,
    pub soname: Option<OsString>,
    pub needed: Vec<OsString>,
    pub rpath: Option<OsString>,
    pub runpath: Option<OsString>,
    pub no_default_paths: bool,
    /// Two names for one file load it once.
    pub identity: FileId,
}

/// What a file turns out to be.
pub enum Opened {
    Elf(Elf),
    Script {
        /// Its first page.
        start: String,
    },
    /// It is a 32-bit or big-endian ELF file, which the loader passes over.
    Foreign,
}

/// An open 64-bit little-endian ELF file.
pub struct Elf {
    file: File,
    path: PathBuf,
    size: u64,
    identity: FileId,
    first_page: Vec<u8>,
    header: FileHeader64<LE>,
}

/// The piece of a file that was last read for a string. A file's names usually lie side by side.
#[derive(Default)]
struct Window {
    offset: u64,
    bytes: Vec<u8>,
}

impl Window {
    /// Returns the string at this offset of the file, if the window holds all of it.
    fn string(&self, offset: u64) -> Option<OsString> {
        let start = offset.checked_sub(self.offset)?;
        let rest = self.bytes.get(start as usize..)?;
        let end = memchr::memchr(0, rest)?;
        Some(OsStr::from_bytes(&rest[..end]).into())
    }
}

/// Opens a file, and tells from its first page what it is.
pub fn open(root: &Root, path: &Path) -> Reading<Opened> {
    let (file, metadata) = root.open(path)?;
    let mut first_page = vec![0; metadata.size().min(PAGE) as usize];
    file.read_exact_at(&mut first_page, 0)
        .map_err(|error| Unreadable::io(path, &error))?;
    if first_page.starts_with(b"#!") {
        let start = String::from_utf8_lossy(&first_page).into_owned();
        return Ok(Opened::Script { start });
    }
    let Some(&[class, byte_order, ..]) = first_page.strip_prefix(&elf::ELFMAG) else {
        return Err(Unreadable::new(
            path,
            "it is neither an ELF file nor a script",
        ));
    };
    if class != elf::ELFCLASS64 || byte_order != elf::ELFDATA2LSB {
        return Ok(Opened::Foreign);
    }
    let (&header, _) = pod::from_bytes(&first_page).map_err(|()| damaged(path))?;
    Ok(Opened::Elf(Elf {
        file,
        path: path.into(),
        size: metadata.size(),
        identity: FileId {
            device: metadata.dev(),
            inode: metadata.ino(),
        },
        first_page,
        header,
    }))
}

/// Opens a file that must be a 64-bit little-endian ELF file.
pub fn open_native(root: &Root, path: &Path) -> Reading<Elf> {
    match open(root, path)? {
        Opened::Elf(elf) => Ok(elf),
        _ => Err(Unreadable::new(
            path,
            "it is not a 64-bit little-endian ELF file",
        )),
    }
}

fn damaged(path: &Path) -> Unreadable {
    Unreadable::new(path, "it is a truncated or damaged ELF file")
}

impl Elf {
    /// Reads a piece of the file. A length above `most` counts as damage.
    fn bytes(&self, offset: u64, length: u64, most: u64) -> Reading<Vec<u8>> {
        let end = offset
            .checked_add(length)
            .ok_or_else(|| damaged(&self.path))?;
        if end > self.size || length > most {
            return Err(damaged(&self.path));
        }
        if let Some(known) = self.first_page.get(offset as usize..end as usize) {
            return Ok(known.into());
        }
        let mut bytes = vec![0; length as usize];
        self.file
            .read_exact_at(&mut bytes, offset)
            .map_err(|error| Unreadable::io(&self.path, &error))?;
        Ok(bytes)
    }

    fn table<T: pod::Pod>(&self, offset: u64, length: u64, most: u64) -> Reading<Vec<T>> {
        let bytes = self.bytes(offset, length, most)?;
        let count = bytes.len() / size_of::<T>();
        let (entries, _) =
            pod::slice_from_bytes(&bytes, count).map_err(|()| damaged(&self.path))?;
        Ok(entries.into())
    }

    fn segments(&self) -> Reading<Vec<ProgramHeader64<LE>>> {
        let length =
            u64::from(self.header.e_phnum.get(LE)) * size_of::<ProgramHeader64<LE>>() as u64;
        self.table(self.header.e_phoff.get(LE), length, LARGEST_DYNAMIC)
    }

    fn sections(&self) -> Reading<Vec<SectionHeader64<LE>>> {
        let length =
            u64::from(self.header.e_shnum.get(LE)) * size_of::<SectionHeader64<LE>>() as u64;
        self.table(self.header.e_shoff.get(LE), length, LARGEST_TABLE)
    }

    fn section(&self, section: &SectionHeader64<LE>) -> Reading<Vec<u8>> {
        self.bytes(
            section.sh_offset.get(LE),
            section.sh_size.get(LE),
            LARGEST_TABLE,
        )
    }

    /// Finds the place in the file of what will be loaded at `address`.
    fn offset_of(&self, segments: &[ProgramHeader64<LE>], address: u64) -> Reading<u64> {
        for segment in segments {
            if segment.p_type.get(LE) == elf::PT_LOAD
                && let Some(within) = address.checked_sub(segment.p_vaddr.get(LE))
                && within < segment.p_filesz.get(LE)
                && let Some(offset) = segment.p_offset.get(LE).checked_add(within)
            {
                return Ok(offset);
            }
        }
        Err(damaged(&self.path))
    }

    /// Reads the C string at `offset`, and moves the window there if it does not hold it yet.
    fn string(&self, offset: u64, window: &mut Window) -> Reading<OsString> {
        if let Some(string) = window.string(offset) {
            return Ok(string);
        }
        for most in [PAGE, LONGEST_STRING] {
            let length = most.min(self.size.saturating_sub(offset));
            let bytes = self.bytes(offset, length, most)?;
            *window = Window { offset, bytes };
            if let Some(string) = window.string(offset) {
                return Ok(string);
            }
        }
        Err(damaged(&self.path))
    }

    pub fn linkage(&self) -> Reading<Linkage> {
        let segments = self.segments()?;
        let find = |kind| {
            segments
                .iter()
                .find(|segment| segment.p_type.get(LE) == kind)
        };
        let mut window = Window {
            offset: 0,
            bytes: self.first_page.clone(),
        };
        let mut linkage = Linkage {
            machine: self.header.e_machine.get(LE),
            identity: self.identity,
            ..Linkage::default()
        };
        if let Some(segment) = find(elf::PT_INTERP) {
            let interpreter = self.string(segment.p_offset.get(LE), &mut window)?;
            linkage.interpreter = Some(interpreter.into());
        }
        let Some(dynamic) = find(elf::PT_DYNAMIC) else {
            return Ok(linkage);
        };
        let entries = self.dynamic_entries(dynamic)?;
        let Some(string_table) = entries.iter().find(|entry| has_tag(entry, elf::DT_STRTAB)) else {
            return Ok(linkage);
        };
        let strings = self.offset_of(&segments, string_table.d_val.get(LE))?;
        let mut name_bytes = 0;
        let mut name_at = |offset: u64| {
            let name = self.string(strings.saturating_add(offset), &mut window)?;
            name_bytes += name.len();
            if name_bytes > MOST_NAME_BYTES {
                return Err(damaged(&self.path));
            }
            Ok(name)
        };
        for entry in &entries {
            let value = entry.d_val.get(LE);
            match u32::try_from(entry.d_tag.get(LE)) {
                Ok(elf::DT_NEEDED) => linkage.needed.push(name_at(value)?),
                Ok(elf::DT_SONAME) => linkage.soname = Some(name_at(value)?),
                Ok(elf::DT_RPATH) => linkage.rpath = Some(name_at(value)?),
                Ok(elf::DT_RUNPATH) => linkage.runpath = Some(name_at(value)?),
                Ok(elf::DT_FLAGS_1) => {
                    linkage.no_default_paths = value & u64::from(elf::DF_1_NODEFLIB) != 0;
                }
                _ => {}
            }
        }
        Ok(linkage)
    }

    /// The entries of the dynamic segment, up to the one that ends it.
    fn dynamic_entries(&self, segment: &ProgramHeader64<LE>) -> Reading<Vec<Dyn64<LE>>> {
        let mut entries = self.table(
            segment.p_offset.get(LE),
            segment.p_filesz.get(LE),
            LARGEST_DYNAMIC,
        )?;
        if let Some(end) = entries
            .iter()
            .position(|entry| has_tag(entry, elf::DT_NULL))
        {
            entries.truncate(end);
        }
        Ok(entries)
    }

    /// Reads the bytes that will be loaded at `address`.
    pub fn bytes_at<const N: usize>(&self, address: u64) -> Reading<[u8; N]> {
        let offset = self.offset_of(&self.segments()?, address)?;
        let bytes = self.bytes(offset, N as u64, PAGE)?;
        bytes.try_into().map_err(|_| damaged(&self.path))
    }

    /// Reads the C string that will be loaded at `address`.
    pub fn string_at(&self, address: u64) -> Reading<String> {
        let offset = self.offset_of(&self.segments()?, address)?;
        let string = self.string(offset, &mut Window::default())?;
        Ok(string.to_string_lossy().into_owned())
    }
}

fn has_tag(entry: &Dyn64<LE>, tag: u32) -> bool {
    entry.d_tag.get(LE) == u64::from(tag)
}
