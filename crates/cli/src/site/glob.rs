//! The C library's glob(3), for patterns that must match exactly as they do in Slurm.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Returns the paths that match, sorted. Directories that cannot be read are passed over.
pub fn glob(pattern: &Path) -> io::Result<Vec<PathBuf>> {
    let pattern = CString::new(pattern.as_os_str().as_bytes())?;
    // SAFETY: glob_t holds only numbers and pointers that may be null.
    let mut found: libc::glob_t = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are valid during the call, and no flag makes it read `found`.
    let status = unsafe { libc::glob(pattern.as_ptr(), 0, None, &mut found) };
    let path_at = |index| {
        // SAFETY: after a success, gl_pathv holds gl_pathc strings, which live until globfree.
        let path = unsafe { CStr::from_ptr(*found.gl_pathv.add(index)) };
        PathBuf::from(OsStr::from_bytes(path.to_bytes()))
    };
    let paths = match status {
        0 => Ok((0..found.gl_pathc).map(path_at).collect()),
        libc::GLOB_NOMATCH => Ok(Vec::new()),
        libc::GLOB_NOSPACE => Err(io::ErrorKind::OutOfMemory.into()),
        _ => Err(io::Error::other("the search for matching files failed")),
    };
    // SAFETY: `found` is as glob left it, and the paths were copied.
    unsafe { libc::globfree(&mut found) };
    paths
}
