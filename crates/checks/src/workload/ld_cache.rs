//! Reads glibc's /etc/ld.so.cache.

use crate::files::{Reading, Root, Unreadable, optional};
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const PATH: &str = "/etc/ld.so.cache";
const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const LARGEST: u64 = 16 << 20;
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;
// These are the offsets of an entry's fields.
const NAME_FIELD: usize = 4;
const PATH_FIELD: usize = 8;
const HWCAP_FIELD: usize = 16;

/// The table in which the loader looks up a library by its name.
#[derive(Debug, Default)]
pub struct LdCache {
    /// These start at the new format's header, to which its offsets refer.
    bytes: Vec<u8>,
    entries: usize,
}

impl LdCache {
    /// Reads the machine's cache. One that does not exist is empty.
    pub fn read(root: &Root) -> Reading<Self> {
        let Some((file, metadata)) = optional(root.open(PATH))? else {
            return Ok(Self::default());
        };
        let mut bytes = Vec::with_capacity(metadata.size().min(LARGEST) as usize + 1);
        file.take(LARGEST)
            .read_to_end(&mut bytes)
            .map_err(|error| Unreadable::io(PATH, &error))?;
        Self::parse(bytes).ok_or_else(|| Unreadable::new(PATH, "its format is unknown"))
    }

    pub fn parse(mut bytes: Vec<u8>) -> Option<Self> {
        // Before glibc 2.32, a table in an older format comes first.
        bytes.drain(..memchr::memmem::find(&bytes, MAGIC)?);
        let entries = word(&bytes, MAGIC.len())?;
        if bytes.len() < HEADER_SIZE + entries * ENTRY_SIZE {
            return None;
        }
        Some(Self { bytes, entries })
    }

    /// The files for `name`. Builds for particular CPUs come last: we cannot tell which apply.
    pub fn lookup(&self, name: &OsStr) -> Vec<&Path> {
        let mut found = Vec::new();
        let mut for_particular_cpus = Vec::new();
        let table = self.bytes.get(HEADER_SIZE..).unwrap_or_default();
        for entry in table.chunks_exact(ENTRY_SIZE).take(self.entries) {
            if !self.is_named(entry, name) {
                continue;
            }
            let Some(path) = self.path(entry) else {
                continue;
            };
            if entry[HWCAP_FIELD..].iter().all(|byte| *byte == 0) {
                found.push(path);
            } else {
                for_particular_cpus.push(path);
            }
        }
        found.extend(for_particular_cpus);
        found
    }

    fn is_named(&self, entry: &[u8], name: &OsStr) -> bool {
        let key = self.pointed_to(entry, NAME_FIELD).unwrap_or_default();
        key.strip_prefix(name.as_bytes())
            .is_some_and(|rest| rest.first() == Some(&0))
    }

    fn path(&self, entry: &[u8]) -> Option<&Path> {
        let path = self
            .pointed_to(entry, PATH_FIELD)?
            .split(|byte| *byte == 0)
            .next()?;
        Some(Path::new(OsStr::from_bytes(path)))
    }

    /// The bytes from the offset in an entry's field to the end of the file.
    fn pointed_to(&self, entry: &[u8], field: usize) -> Option<&[u8]> {
        self.bytes.get(word(entry, field)?..)
    }
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}
