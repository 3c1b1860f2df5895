//! Finds a command's file, as Slurm and execvp will.

use super::launch::Launch;
use super::options::{UNKNOWN, is_in};
use crate::files::Root;
use protocol::finding::text::excerpt;
use protocol::size_argument::SizeArgument;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Slurm falls back on the working directory; execvp and shells do not.
pub fn find(root: &Root, launch: &Launch, name: &OsStr, tries_cwd: bool) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(launch.cwd.join(name));
    }
    let path = launch
        .env
        .raw("PATH")
        .unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref());
    let dirs = std::env::split_paths(path).chain(tries_cwd.then(PathBuf::new));
    let is_executable = |path: &PathBuf| {
        root.metadata(path)
            .is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
    };
    dirs.map(|dir| launch.cwd.join(dir).join(name))
        .find(is_executable)
}

pub fn base_name(word: &OsStr) -> &str {
    Path::new(word)
        .file_name()
        .and_then(OsStr::to_str)
        .unwrap_or_default()
}

/// An interpreter's name says nothing of what it runs.
pub fn is_an_interpreter(name: &str) -> bool {
    is_in(
        "python java R perl ruby node julia MATLAB",
        name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'),
    )
}

/// The program's name and its first arguments on one line, if those could help to explain an OOM kill.
pub fn for_a_report(argv: &[OsString]) -> Option<String> {
    const MOST_ARGUMENTS: usize = 24;
    let (program, arguments) = argv.split_first()?;
    let name = base_name(program);
    let mut line = excerpt(name);
    for word in arguments.iter().take(MOST_ARGUMENTS) {
        line.push(' ');
        line += &excerpt(&word.to_string_lossy().replace(UNKNOWN, "..."));
    }
    if is_an_interpreter(name) || !SizeArgument::all_in(&line).is_empty() {
        Some(line)
    } else {
        None
    }
}
