//! Finds the root file system in Apptainer's and Singularity's image format.

use super::span::{FileSystem, Span, damaged};
use std::io;

const MAGIC: &[u8] = b"SIF_MAGIC";
/// The magic follows a line that lets the file run as a script.
const MAGIC_AT: usize = 32;
/// Apptainer writes 48.
const MOST_DESCRIPTORS: u64 = 4096;

/// The header starts the file.
mod header {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 128;
    pub const DESCRIPTOR_COUNT: Field = Field::u64_at(88);
    pub const DESCRIPTORS_AT: Field = Field::u64_at(96);
}

/// Each part of the file has a descriptor. Only a partition has a file system and a role.
mod descriptor {
    use crate::image::span::Field;

    pub const LENGTH: u64 = 585;
    pub const TYPE: Field = Field::u32_at(0);
    pub const START: Field = Field::u64_at(17);
    pub const SIZE: Field = Field::u64_at(25);
    pub const FILE_SYSTEM: Field = Field::u32_at(201);
    pub const ROLE: Field = Field::u32_at(205);
    /// The byte at this offset is zero in a descriptor that is not in use.
    pub const USED_AT: usize = 4;
}

const TYPE_PARTITION: u64 = 0x4004;
const TYPE_OCI_INDEX: u64 = 0x400a;

const ROLE_PRIMARY_SYSTEM: u64 = 2;
const ROLE_OVERLAY: u64 = 4;

const FS_SQUASHFS: u64 = 1;
const FS_EXT3: u64 = 2;
const FS_ENCRYPTED_SQUASHFS: u64 = 5;
const FS_GOCRYPTFS_SQUASHFS: u64 = 6;

pub fn is_sif(first_bytes: &[u8]) -> bool {
    first_bytes.get(MAGIC_AT..MAGIC_AT + MAGIC.len()) == Some(MAGIC)
}

pub fn root_partition(whole: Span) -> io::Result<FileSystem> {
    let table = descriptor_table(&whole)?;
    let Some(root) = partition(&table, ROLE_PRIMARY_SYSTEM) else {
        if parts_of_type(&table, TYPE_OCI_INDEX).next().is_some() {
            return Err(unsupported(
                "it is an OCI-SIF image, whose layers are not supported",
            ));
        }
        return Err(io::Error::other(
            "it is a SIF file without a root file system",
        ));
    };
    match descriptor::FILE_SYSTEM.of(root) {
        FS_SQUASHFS => {}
        FS_ENCRYPTED_SQUASHFS | FS_GOCRYPTFS_SQUASHFS => {
            return Err(unsupported("it is encrypted"));
        }
        FS_EXT3 => return Err(unsupported("its file system is ext3, not squashfs")),
        _ => return Err(unsupported("its file system is not squashfs")),
    }
    let start = descriptor::START.of(root);
    let len = descriptor::SIZE.of(root);
    whole.reaches(start.saturating_add(len))?;
    Ok(FileSystem {
        span: Span {
            start,
            len,
            ..whole
        },
        has_overlay: partition(&table, ROLE_OVERLAY).is_some(),
    })
}

fn descriptor_table(whole: &Span) -> io::Result<Vec<u8>> {
    whole.reaches(header::LENGTH)?;
    let header = whole.bytes(0, header::LENGTH)?;
    let count = header::DESCRIPTOR_COUNT.of(&header);
    if count > MOST_DESCRIPTORS {
        return Err(damaged(&format!(
            "its header lists {count} parts, and the limit is {MOST_DESCRIPTORS}"
        )));
    }
    let at = header::DESCRIPTORS_AT.of(&header);
    let length = count * descriptor::LENGTH;
    whole.reaches(at.saturating_add(length))?;
    whole.bytes(at, length)
}

fn parts_of_type(table: &[u8], wanted: u64) -> impl Iterator<Item = &[u8]> {
    table
        .chunks_exact(descriptor::LENGTH as usize)
        .filter(move |part| part[descriptor::USED_AT] != 0 && descriptor::TYPE.of(part) == wanted)
}

fn partition(table: &[u8], role: u64) -> Option<&[u8]> {
    parts_of_type(table, TYPE_PARTITION).find(|part| descriptor::ROLE.of(part) == role)
}

fn unsupported(why: &str) -> io::Error {
    let fix = "Unpack it with `apptainer build --sandbox DIR IMAGE`, and give that directory";
    io::Error::other(format!("{why}. {fix}"))
}
