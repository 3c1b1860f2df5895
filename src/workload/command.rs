//! Finds a command's file, as Slurm and execvp will.

use super::launch::Launch;
use crate::files::Root;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Slurm falls back on the working directory; execvp and shells do not.
pub fn find(root: &Root, launch: &Launch, name: &OsStr, tries_cwd: bool) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(launch.cwd.join(name));
    }
    let path = launch.env.raw("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref());
    let dirs = std::env::split_paths(path).chain(tries_cwd.then(PathBuf::new));
    let is_executable =
        |path: &PathBuf| root.metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    dirs.map(|dir| launch.cwd.join(dir).join(name)).find(is_executable)
}

pub fn base_name(word: &OsStr) -> &str {
    Path::new(word).file_name().and_then(OsStr::to_str).unwrap_or_default()
}
