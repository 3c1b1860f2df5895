//! Searches the strings that are compiled into an ELF file.

use super::{Elf, LARGEST_TABLE, damaged};
use crate::files::{Reading, Unreadable};
use memchr::memmem;
use object::LittleEndian as LE;
use object::elf::SectionHeader64;

const MOST_MATCHES: usize = 4096;
/// A string is followed at most so far to either side of a match.
const LONGEST_REACH: usize = 4096;

/// A file's read-only data, where its compiled-in paths and versions are.
pub struct Constants(Vec<u8>);

impl Elf {
    /// Reads all of the read-only data.
    pub fn constants(&self) -> Reading<Constants> {
        self.section(&self.rodata()?).map(Constants)
    }

    /// Keeps only the pieces that have one of `words`, since the whole may take megabytes of the
    /// job's memory.
    pub fn constants_around(&self, words: &[&str]) -> Reading<Constants> {
        const PIECE: u64 = 128 << 10;
        const MARGIN: u64 = 16 << 10;
        let rodata = self.rodata()?;
        let start = rodata.sh_offset.get(LE);
        let size = rodata.sh_size.get(LE);
        let mut kept = Vec::new();
        for at in (0..size.min(LARGEST_TABLE)).step_by(PIECE as usize) {
            let from = at.saturating_sub(MARGIN);
            let to = size.min(at + PIECE + MARGIN);
            let piece = self.bytes(start.saturating_add(from), to - from, LARGEST_TABLE)?;
            // A word counts for the piece in which it starts, so that its margins are whole.
            let after_margin = &piece[(at - from) as usize..];
            let starts_here = |word: &&str| {
                memmem::find(after_margin, word.as_bytes())
                    .is_some_and(|found| found < PIECE as usize)
            };
            if words.iter().any(starts_here) {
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

impl Constants {
    pub fn contains(&self, text: &str) -> bool {
        memmem::find(&self.0, text.as_bytes()).is_some()
    }

    /// The C strings within `reach` bytes after the string `anchor`, and then those before it.
    pub fn strings_near(&self, anchor: &str, reach: usize) -> impl Iterator<Item = &str> {
        let mut before: &[u8] = &[];
        let mut after: &[u8] = &[];
        if let Some(at) = memmem::find(&self.0, format!("{anchor}\0").as_bytes()) {
            before = &self.0[at.saturating_sub(reach)..at];
            after = &self.0[at..self.0.len().min(at + reach)];
        }
        let following = after.split(|byte| *byte == 0);
        let preceding = before.rsplit(|byte| *byte == 0);
        following
            .chain(preceding)
            .filter_map(|text| str::from_utf8(text).ok())
    }

    /// The C strings that contain `part`.
    pub fn strings_with<'a>(&'a self, part: &'a str) -> impl Iterator<Item = &'a str> {
        memmem::find_iter(&self.0, part.as_bytes())
            .take(MOST_MATCHES)
            .filter_map(|found| self.string_around(found))
    }

    /// The string starts after the last byte before `at` that is not printable.
    fn string_around(&self, at: usize) -> Option<&str> {
        let is_printable = |byte: &u8| (b' '..=b'~').contains(byte);
        let floor = at.saturating_sub(LONGEST_REACH);
        let start = match self.0[floor..at]
            .iter()
            .rposition(|byte| !is_printable(byte))
        {
            Some(unprintable) => floor + unprintable + 1,
            None => floor,
        };
        let rest = &self.0[start..self.0.len().min(at + LONGEST_REACH)];
        let end = memchr::memchr(0, rest).unwrap_or(rest.len());
        str::from_utf8(&rest[..end]).ok()
    }
}
