//! Finds the root file system in Apptainer's and Singularity's image format.

use super::span::{Span, damaged, number};
use std::io;

const HEADER: u64 = 128;
const DESCRIPTOR: u64 = 585;
/// Apptainer writes 48.
const MOST_DESCRIPTORS: u64 = 4096;
const PARTITION: u64 = 0x4004;
const OCI_INDEX: u64 = 0x400a;
const PRIMARY_SYSTEM: u64 = 2;
const OVERLAY: u64 = 4;

pub fn is_sif(first_bytes: &[u8]) -> bool {
    first_bytes.get(32..41) == Some(b"SIF_MAGIC")
}

/// Also tells whether an overlay lies over it.
pub fn root_partition(whole: Span) -> io::Result<(Span, bool)> {
    whole.reaches(HEADER)?;
    let header = whole.bytes(0, HEADER)?;
    let (count, at) = (number(&header, 88, 8), number(&header, 96, 8));
    if count > MOST_DESCRIPTORS {
        return Err(damaged(&format!(
            "its header lists {count} parts, and the limit is {MOST_DESCRIPTORS}"
        )));
    }
    whole.reaches(at.saturating_add(count * DESCRIPTOR))?;
    let table = whole.bytes(at, count * DESCRIPTOR)?;
    let of_type = |kind| {
        table
            .chunks_exact(DESCRIPTOR as usize)
            .filter(move |part| part[4] != 0 && number(part, 0, 4) == kind)
    };
    let partition = |role| of_type(PARTITION).find(|part| number(part, 205, 4) == role);
    let refuse = |why| {
        let fix = "Unpack it with `apptainer build --sandbox DIR IMAGE`, and give that directory";
        Err(io::Error::other(format!("{why}. {fix}")))
    };
    let Some(root) = partition(PRIMARY_SYSTEM) else {
        return match of_type(OCI_INDEX).next() {
            Some(_) => refuse("it is an OCI-SIF image, whose layers are not supported"),
            None => Err(io::Error::other(
                "it is a SIF file without a root file system",
            )),
        };
    };
    match number(root, 201, 4) {
        1 => {}
        5 | 6 => return refuse("it is encrypted"),
        2 => return refuse("its file system is ext3, not squashfs"),
        _ => return refuse("its file system is not squashfs"),
    }
    let (start, len) = (number(root, 17, 8), number(root, 25, 8));
    whole.reaches(start.saturating_add(len))?;
    Ok((
        Span {
            start,
            len,
            ..whole
        },
        partition(OVERLAY).is_some(),
    ))
}
