//! Reads the symbols that an ELF file exports and imports.

use super::{Elf, LARGEST_TABLE, damaged};
use crate::files::{Reading, Unreadable};
use object::LittleEndian as LE;
use object::elf::{self, Sym64};

/// A file's table of dynamic symbols.
pub struct Symbols {
    table: Vec<Sym64<LE>>,
    names: Vec<u8>,
}

impl Elf {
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
}

impl Symbols {
    fn named(&self, name: &str) -> Option<&Sym64<LE>> {
        self.table.iter().find(|symbol| self.is_named(symbol, name))
    }

    fn is_named(&self, symbol: &Sym64<LE>, name: &str) -> bool {
        let start = symbol.st_name.get(LE) as usize;
        let text = self.names.get(start..).unwrap_or_default();
        text.strip_prefix(name.as_bytes())
            .is_some_and(|rest| rest.first() == Some(&0))
    }

    /// Whether the file defines the symbol or imports it.
    pub fn mentions(&self, name: &str) -> bool {
        self.named(name).is_some()
    }

    /// The symbol's address, if the file itself defines it.
    pub fn address(&self, name: &str) -> Option<u64> {
        let symbol = self.named(name)?;
        if symbol.st_shndx.get(LE) == elf::SHN_UNDEF {
            return None;
        }
        Some(symbol.st_value.get(LE))
    }

    /// The newest `GLIBC_2.N` that the file names: what it needs, or for libc what it offers.
    pub fn newest_glibc(&self) -> Option<u32> {
        self.names
            .split(|byte| *byte == 0)
            .filter_map(glibc_minor)
            .max()
    }
}

fn glibc_minor(name: &[u8]) -> Option<u32> {
    let version = str::from_utf8(name.strip_prefix(b"GLIBC_2.")?).ok()?;
    version.split('.').next()?.parse().ok()
}
