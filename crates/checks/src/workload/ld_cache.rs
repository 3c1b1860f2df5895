//! glibc's /etc/ld.so.cache.

use crate::files::{Reading, Root, Unreadable, optional};
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const PATH: &str = "/etc/ld.so.cache";
const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const LARGEST: u64 = 16 << 20;
const HEADER: usize = 48;
const ENTRY: usize = 24;

#[derive(Debug, Default)]
pub struct LdCache {
    /// From the new format's header on, to which its offsets refer.
    bytes: Vec<u8>,
    entries: usize,
}

impl LdCache {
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
        (HEADER + entries * ENTRY <= bytes.len()).then_some(Self { bytes, entries })
    }

    /// The files for `name`. Builds for particular CPUs come last: we cannot tell which apply.
    pub fn lookup(&self, name: &OsStr) -> Vec<&Path> {
        let mut found = Vec::new();
        for entry in self
            .bytes
            .get(HEADER..)
            .unwrap_or_default()
            .chunks_exact(ENTRY)
            .take(self.entries)
        {
            let string = |at| self.bytes.get(word(entry, at)?..);
            if string(4)
                .and_then(|key| key.strip_prefix(name.as_bytes()))
                .is_some_and(|rest| rest.first() == Some(&0))
                && let Some(path) = string(8).and_then(|path| path.split(|byte| *byte == 0).next())
            {
                found.push((entry[16..] != [0; 8], Path::new(OsStr::from_bytes(path))));
            }
        }
        found.sort_by_key(|(for_particular_cpus, _)| *for_particular_cpus);
        found.into_iter().map(|(_, path)| path).collect()
    }
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}
