//! Finds a command's file, as Slurm and execvp will.

use super::launch::Launch;
use super::options::{UNKNOWN, is_in};
use crate::files::Root;
use protocol::finding::text::excerpt;
use std::ffi::{OsStr, OsString};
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

/// An interpreter's name says nothing of what it runs.
pub fn is_an_interpreter(name: &str) -> bool {
    is_in(
        "python java R perl ruby node julia MATLAB",
        name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'),
    )
}

/// Its name and its first arguments, on one line.
pub fn of_an_interpreter(argv: &[OsString]) -> Option<String> {
    let name = Some(base_name(argv.first()?)).filter(|name| is_an_interpreter(name))?;
    let arguments =
        argv[1..].iter().take(24).map(|word| excerpt(&word.to_string_lossy().replace(UNKNOWN, "...")));
    Some([name.into()].into_iter().chain(arguments).collect::<Vec<_>>().join(" "))
}
