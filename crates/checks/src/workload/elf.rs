//! Reads just enough of an ELF file, in bounded pieces, and never maps or runs it.

use crate::files::{Reading, Root, Unreadable};
use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, SectionHeader64, Sym64};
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
const MOST_NAMES: usize = 1 << 20;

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
    /// Device and inode: two names for one file load it once.
    pub identity: (u64, u64),
}

pub enum Opened {
    Elf(Elf),
    Script {
        /// Its first page.
        start: String,
    },
    /// 32-bit or big-endian, which the loader passes over.
    Foreign,
}

pub struct Elf {
    file: File,
    path: PathBuf,
    size: u64,
    identity: (u64, u64),
    first_page: Vec<u8>,
    header: FileHeader64<LE>,
}

pub fn open(root: &Root, path: &Path) -> Reading<Opened> {
    let (file, metadata) = root.open(path)?;
    let mut first_page = vec![0; metadata.size().min(PAGE) as usize];
    file.read_exact_at(&mut first_page, 0)
        .map_err(|error| Unreadable::io(path, &error))?;
    match first_page[..] {
        [b'#', b'!', ..] => Ok(Opened::Script {
            start: String::from_utf8_lossy(&first_page).into_owned(),
        }),
        [
            0x7f,
            b'E',
            b'L',
            b'F',
            elf::ELFCLASS64,
            elf::ELFDATA2LSB,
            ..,
        ] => {
            let header = *pod::from_bytes(&first_page).map_err(|()| damaged(path))?.0;
            let identity = (metadata.dev(), metadata.ino());
            Ok(Opened::Elf(Elf {
                file,
                path: path.into(),
                size: metadata.size(),
                identity,
                first_page,
                header,
            }))
        }
        [0x7f, b'E', b'L', b'F', _, _, ..] => Ok(Opened::Foreign),
        _ => Err(Unreadable::new(
            path,
            "it is neither an ELF file nor a script",
        )),
    }
}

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

fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

impl Elf {
    fn bytes(&self, offset: u64, length: u64, most: u64) -> Reading<Vec<u8>> {
        let end = offset
            .checked_add(length)
            .filter(|end| *end <= self.size && length <= most);
        let end = end.ok_or_else(|| damaged(&self.path))?;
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
        Ok(pod::slice_from_bytes(&bytes, bytes.len() / size_of::<T>())
            .map_err(|()| damaged(&self.path))?
            .0
            .into())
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

    fn offset_of(&self, segments: &[ProgramHeader64<LE>], address: u64) -> Reading<u64> {
        let mut loaded = segments
            .iter()
            .filter(|segment| segment.p_type.get(LE) == elf::PT_LOAD);
        let offset = loaded.find_map(|segment| {
            let within = address
                .checked_sub(segment.p_vaddr.get(LE))
                .filter(|within| *within < segment.p_filesz.get(LE))?;
            segment.p_offset.get(LE).checked_add(within)
        });
        offset.ok_or_else(|| damaged(&self.path))
    }

    /// `window` keeps the last piece read: a file's names usually lie side by side.
    fn string(&self, offset: u64, window: &mut (u64, Vec<u8>)) -> Reading<OsString> {
        for length in [0, PAGE, LONGEST_STRING] {
            if length > 0 {
                *window = (
                    offset,
                    self.bytes(offset, length.min(self.size.saturating_sub(offset)), length)?,
                );
            }
            let rest = offset
                .checked_sub(window.0)
                .and_then(|start| window.1.get(start as usize..));
            if let Some(rest) = rest.filter(|rest| rest.contains(&0)) {
                return Ok(OsStr::from_bytes(until_nul(rest)).into());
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
        let mut window = (0, self.first_page.clone());
        let mut linkage = Linkage {
            machine: self.header.e_machine.get(LE),
            identity: self.identity,
            ..Linkage::default()
        };
        if let Some(segment) = find(elf::PT_INTERP) {
            linkage.interpreter = Some(self.string(segment.p_offset.get(LE), &mut window)?.into());
        }
        let Some(dynamic) = find(elf::PT_DYNAMIC) else {
            return Ok(linkage);
        };
        let entries: Vec<Dyn64<LE>> = self.table(
            dynamic.p_offset.get(LE),
            dynamic.p_filesz.get(LE),
            LARGEST_DYNAMIC,
        )?;
        let entries = entries
            .iter()
            .map(|entry| (entry.d_tag.get(LE), entry.d_val.get(LE)))
            .take_while(|(tag, _)| *tag != 0);
        let Some((_, strings)) = entries
            .clone()
            .find(|(tag, _)| *tag == u64::from(elf::DT_STRTAB))
        else {
            return Ok(linkage);
        };
        let strings = self.offset_of(&segments, strings)?;
        let mut total = 0;
        for (tag, value) in entries {
            let mut string = || {
                let string = self.string(strings.saturating_add(value), &mut window)?;
                total += string.len();
                if total > MOST_NAMES {
                    Err(damaged(&self.path))
                } else {
                    Ok(string)
                }
            };
            match u32::try_from(tag) {
                Ok(elf::DT_NEEDED) => linkage.needed.push(string()?),
                Ok(elf::DT_SONAME) => linkage.soname = Some(string()?),
                Ok(elf::DT_RPATH) => linkage.rpath = Some(string()?),
                Ok(elf::DT_RUNPATH) => linkage.runpath = Some(string()?),
                Ok(elf::DT_FLAGS_1) => {
                    linkage.no_default_paths = value & u64::from(elf::DF_1_NODEFLIB) != 0
                }
                _ => {}
            }
        }
        Ok(linkage)
    }

    pub fn symbols(&self) -> Reading<Symbols> {
        let sections = self.sections()?;
        let table = sections
            .iter()
            .find(|section| section.sh_type.get(LE) == elf::SHT_DYNSYM);
        let table = table
            .ok_or_else(|| Unreadable::new(&self.path, "it has no table of dynamic symbols"))?;
        let names = sections
            .get(table.sh_link.get(LE) as usize)
            .ok_or_else(|| damaged(&self.path))?;
        Ok(Symbols {
            table: self.table(
                table.sh_offset.get(LE),
                table.sh_size.get(LE),
                LARGEST_TABLE,
            )?,
            names: self.section(names)?,
        })
    }

    pub fn bytes_at<const N: usize>(&self, address: u64) -> Reading<[u8; N]> {
        let bytes = self.bytes(self.offset_of(&self.segments()?, address)?, N as u64, PAGE)?;
        bytes.try_into().map_err(|_| damaged(&self.path))
    }

    pub fn string_at(&self, address: u64) -> Reading<String> {
        let offset = self.offset_of(&self.segments()?, address)?;
        Ok(self
            .string(offset, &mut (0, Vec::new()))?
            .to_string_lossy()
            .into_owned())
    }

    pub fn constants(&self) -> Reading<Constants> {
        self.section(&self.rodata()?).map(Constants)
    }

    /// Only the pieces that have one of `words`, since the whole may take megabytes of the job's memory.
    pub fn constants_around(&self, words: &[&str]) -> Reading<Constants> {
        const PIECE: u64 = 128 << 10;
        const MARGIN: u64 = 16 << 10;
        let rodata = self.rodata()?;
        let (start, size) = (rodata.sh_offset.get(LE), rodata.sh_size.get(LE));
        let mut kept = Vec::new();
        for at in (0..size.min(LARGEST_TABLE)).step_by(PIECE as usize) {
            let from = at.saturating_sub(MARGIN);
            let piece = self.bytes(
                start.saturating_add(from),
                size.min(at + PIECE + MARGIN) - from,
                LARGEST_TABLE,
            )?;
            // A word counts for the piece in which it starts, so that its margins are whole.
            let own = &piece[(at - from) as usize..];
            let has = |word: &&str| {
                memchr::memmem::find(own, word.as_bytes())
                    .is_some_and(|found| found < PIECE as usize)
            };
            if words.iter().any(has) {
                kept.extend(piece);
                kept.push(0);
            }
        }
        Ok(Constants(kept))
    }

    fn rodata(&self) -> Reading<SectionHeader64<LE>> {
        let sections = self.sections()?;
        let names = sections
            .get(usize::from(self.header.e_shstrndx.get(LE)))
            .ok_or_else(|| damaged(&self.path))?;
        let names = self.section(names)?;
        let is_rodata = |section: &&SectionHeader64<LE>| {
            names
                .get(section.sh_name.get(LE) as usize..)
                .is_some_and(|name| name.starts_with(b".rodata\0"))
        };
        sections
            .iter()
            .find(is_rodata)
            .copied()
            .ok_or_else(|| Unreadable::new(&self.path, "it has no .rodata"))
    }
}

pub struct Symbols {
    table: Vec<Sym64<LE>>,
    names: Vec<u8>,
}

impl Symbols {
    fn named(&self, name: &str) -> Option<&Sym64<LE>> {
        self.table.iter().find(|symbol| {
            let rest = self
                .names
                .get(symbol.st_name.get(LE) as usize..)
                .and_then(|rest| rest.strip_prefix(name.as_bytes()));
            rest.is_some_and(|rest| rest.first() == Some(&0))
        })
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.named(name).is_some()
    }

    pub fn address(&self, name: &str) -> Option<u64> {
        self.named(name)
            .filter(|symbol| symbol.st_shndx.get(LE) != elf::SHN_UNDEF)
            .map(|symbol| symbol.st_value.get(LE))
    }

    /// The newest `GLIBC_2.N` that the file names: what it needs, or for libc what it offers.
    pub fn newest_glibc(&self) -> Option<u32> {
        let versions = self
            .names
            .split(|byte| *byte == 0)
            .filter_map(|name| name.strip_prefix(b"GLIBC_2."));
        versions
            .filter_map(|minor| str::from_utf8(minor).ok()?.split('.').next()?.parse().ok())
            .max()
    }
}

/// A file's read-only data, where its compiled-in paths and versions are.
pub struct Constants(Vec<u8>);

impl Constants {
    pub fn contains(&self, text: &str) -> bool {
        memchr::memmem::find(&self.0, text.as_bytes()).is_some()
    }

    /// The C strings within `reach` bytes after the string `anchor`, and then those before it.
    pub fn strings_near(&self, anchor: &str, reach: usize) -> impl Iterator<Item = &str> {
        let at = memchr::memmem::find(&self.0, format!("{anchor}\0").as_bytes());
        let (before, after) = at.map_or((&[][..], &[][..]), |at| {
            (
                &self.0[at.saturating_sub(reach)..at],
                &self.0[at..self.0.len().min(at + reach)],
            )
        });
        after
            .split(|byte| *byte == 0)
            .chain(before.rsplit(|byte| *byte == 0))
            .filter_map(|text| str::from_utf8(text).ok())
    }

    /// The C strings that contain `part`.
    pub fn strings_with<'a>(&'a self, part: &'a str) -> impl Iterator<Item = &'a str> {
        const MOST: usize = 4096;
        memchr::memmem::find_iter(&self.0, part.as_bytes())
            .take(MOST)
            .filter_map(|found| {
                let floor = found.saturating_sub(MOST);
                let before = self.0[floor..found]
                    .iter()
                    .rposition(|byte| !(b' '..=b'~').contains(byte));
                let start = before.map_or(floor, |before| floor + before + 1);
                str::from_utf8(until_nul(&self.0[start..self.0.len().min(found + MOST)])).ok()
            })
    }
}
