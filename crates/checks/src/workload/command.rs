//! Finds a command's file, as Slurm and execvp will.

use super::launch::Launch;
use super::options::UNKNOWN;
use crate::files::Root;
use protocol::finding::text::excerpt;
use protocol::interpreter::is_an_interpreter;
use protocol::size_argument::SizeArgument;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The bits of a file's mode that let somebody execute it.
pub const EXECUTE_BITS: u32 = 0o111;
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Who looks for a command. Slurm falls back on the working directory; execvp and shells do not.
#[derive(Clone, Copy, PartialEq)]
pub enum Lookup {
    AsSlurm,
    AsExecvp,
}

/// Finds the file of the command `name`. One that is given as a path need not exist.
pub fn find(root: &Root, launch: &Launch, name: &OsStr, lookup: Lookup) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(launch.cwd.join(name));
    }
    let path = launch.env.raw("PATH").unwrap_or(DEFAULT_PATH.as_ref());
    let executable_in = |dir: PathBuf| {
        let file = launch.cwd.join(dir).join(name);
        if is_executable(root, &file) {
            Some(file)
        } else {
            None
        }
    };
    let found = std::env::split_paths(path).find_map(executable_in);
    if found.is_none() && lookup == Lookup::AsSlurm {
        return executable_in(PathBuf::new());
    }
    found
}

fn is_executable(root: &Root, path: &Path) -> bool {
    root.metadata(path)
        .is_ok_and(|file| file.is_file() && file.mode() & EXECUTE_BITS != 0)
}

/// The prefix under which the command `name` really lies, once links are resolved.
pub fn installed_prefix(root: &Root, launch: &Launch, name: &OsStr) -> Option<PathBuf> {
    let path = find(root, launch, name, Lookup::AsExecvp)?;
    let real = root.resolve(&path).ok()?;
    prefix_of(&real).map(Path::to_owned)
}

/// The `/usr` of `/usr/bin/python`.
pub fn prefix_of(file: &Path) -> Option<&Path> {
    file.parent()?.parent()
}

/// The base name of a command's first word, which is empty if there is none.
pub fn program_name(argv: &[OsString]) -> &str {
    match argv.first() {
        Some(word) => base_name(word),
        None => "",
    }
}

/// The last part of a path, which is empty if it is not UTF-8.
pub fn base_name(word: &OsStr) -> &str {
    Path::new(word)
        .file_name()
        .and_then(OsStr::to_str)
        .unwrap_or_default()
}

/// The program's name and its first arguments on one line, if those could help to explain an OOM
/// kill.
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
