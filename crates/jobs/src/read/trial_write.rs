//! Finds out what is wrong with the place of an output, by writing there as the job did.

use crate::evidence::Obstacle;
use nix::unistd::{AccessFlags, access};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

/// A small file may live in its inode, and then counts against no quota.
const TRIAL: [u8; 8192] = [0; 8192];

/// Returns `None` if `path` could be written now. It changes no file, and leaves none behind.
pub fn obstacle(path: &Path) -> Option<Obstacle> {
    let directory = path.parent()?;
    let result = match std::fs::metadata(path) {
        Ok(found) if found.is_dir() => return Some(Obstacle::IsADirectory),
        Ok(found) if !found.is_file() => return None,
        Ok(_) => access(path, AccessFlags::W_OK)
            .map_err(io::Error::from)
            .and_then(|()| room_in(directory)),
        Err(_) => write_in(directory),
    };
    let error = result.err()?;
    Some(match error.kind() {
        ErrorKind::QuotaExceeded => Obstacle::QuotaIsFull,
        ErrorKind::StorageFull => Obstacle::DiskIsFull,
        ErrorKind::PermissionDenied => Obstacle::Denied,
        ErrorKind::ReadOnlyFilesystem => Obstacle::ReadOnly,
        ErrorKind::NotFound | ErrorKind::NotADirectory => Obstacle::NoDirectory,
        kind => Obstacle::Other(kind.to_string()),
    })
}

/// A file that exists can be written even if its directory cannot.
fn room_in(directory: &Path) -> io::Result<()> {
    match write_in(directory) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        result => result,
    }
}

fn write_in(directory: &Path) -> io::Result<()> {
    let mut file = tempfile::tempfile_in(directory)?;
    file.write_all(&TRIAL)?;
    // A file server tells of a full quota only when it gets the data.
    file.sync_data()
}
