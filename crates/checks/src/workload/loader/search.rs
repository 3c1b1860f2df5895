//! Looks for one library in the directories that ld.so searches, in its order.

use super::{Closure, EXECUTABLE, MOST_ATTEMPTS, is_in_system_dir};
use crate::files::{Root, Unreadable};
use crate::workload::command::prefix_of;
use crate::workload::elf::{self, Linkage, Opened};
use crate::workload::ld_cache::LdCache;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

const MOST_DOUBTS: usize = 8;
const USUAL_LOADER_DIRS: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];
const CPU_LEVELS: [&str; 5] = ["x86-64-v4", "x86-64-v3", "x86-64-v2", "power10", "power9"];

/// A library that the loader would accept.
pub(super) struct Found {
    pub path: PathBuf,
    pub linkage: Linkage,
}

fn musls_default_dirs(root: &Root, interpreter: &Path, architecture: &str) -> Vec<PathBuf> {
    let prefix = prefix_of(interpreter).unwrap_or("/".as_ref());
    let list = root.read(prefix.join(format!("etc/ld-musl-{architecture}.path")));
    let list = list.unwrap_or("/lib:/usr/local/lib:/usr/lib".into());
    list.split([':', '\n'])
        .filter(|dir| !dir.is_empty())
        .map(PathBuf::from)
        .collect()
}

fn glibcs_default_dirs(machine: u16) -> Vec<PathBuf> {
    let triplet = match machine {
        object::elf::EM_AARCH64 => "lib/aarch64-linux-gnu",
        object::elf::EM_PPC64 => "lib/powerpc64le-linux-gnu",
        object::elf::EM_RISCV => "lib/riscv64-linux-gnu",
        _ => "lib/x86_64-linux-gnu",
    };
    let mut dirs = Vec::new();
    for dir in [triplet, "lib64", "lib"] {
        dirs.push(Path::new("/").join(dir));
        dirs.push(Path::new("/usr").join(dir));
    }
    dirs
}

/// The subdirectories that hold builds for particular CPUs.
fn hwcaps_dirs(dirs: &[PathBuf]) -> Vec<PathBuf> {
    let mut subdirs = Vec::new();
    for dir in dirs {
        for level in CPU_LEVELS {
            subdirs.push(dir.join("glibc-hwcaps").join(level));
        }
    }
    subdirs
}

impl Closure {
    pub(super) fn choose_default_dirs(&mut self, root: &Root, interpreter: &Path, machine: u16) {
        let name = interpreter
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        if let Some(rest) = name.strip_prefix("ld-musl-") {
            let architecture = rest.split('.').next().unwrap_or_default();
            self.default_dirs = musls_default_dirs(root, interpreter, architecture);
            self.is_musl = true;
            return;
        }
        if let Some(dir) = interpreter.parent()
            && !USUAL_LOADER_DIRS.map(Path::new).contains(&dir)
        {
            self.doubts.push(Unreadable::new(
                interpreter,
                "this loader has search paths of its own",
            ));
        }
        self.default_dirs = glibcs_default_dirs(machine);
    }

    /// Splits a list of directories, in which `$ORIGIN` stands for the one that holds `object`.
    pub(super) fn expand(
        &mut self,
        list: &OsStr,
        separators: &[u8],
        object: &Path,
    ) -> Vec<PathBuf> {
        const UNKNOWN_TOKENS: [&str; 4] = ["$LIB", "${LIB}", "$PLATFORM", "${PLATFORM}"];
        let origin = object.parent().unwrap_or("/".as_ref()).to_string_lossy();
        let mut dirs = Vec::new();
        for dir in list.as_bytes().split(|byte| separators.contains(byte)) {
            // A part that only a running shell will know holds a NUL.
            if dir.contains(&0) {
                continue;
            }
            if !dir.contains(&b'$') {
                dirs.push(self.cwd.join(OsStr::from_bytes(dir)));
                continue;
            }
            let dir = String::from_utf8_lossy(dir)
                .replace("${ORIGIN}", &origin)
                .replace("$ORIGIN", &origin);
            if UNKNOWN_TOKENS.iter().any(|token| dir.contains(token)) {
                self.doubts.push(Unreadable::new(
                    &dir,
                    "only the loader knows $LIB and $PLATFORM",
                ));
            }
            dirs.push(self.cwd.join(dir));
        }
        dirs
    }

    pub(super) fn search(&mut self, root: &Root, name: &OsStr, caller: usize) -> Option<Found> {
        let dirs = self.stated_dirs(caller);
        if let Some(found) = self.search_in(root, &dirs, name) {
            return Some(found);
        }
        // musl ignores `-z nodefaultlib`.
        let skips_system_dirs = self.objects[caller].linkage.no_default_paths && !self.is_musl;
        if let Some(found) = self.search_cache(root, name, skips_system_dirs) {
            return Some(found);
        }
        if !skips_system_dirs {
            let default_dirs = self.default_dirs.clone();
            if let Some(found) = self.search_in(root, &default_dirs, name) {
                return Some(found);
            }
        }
        // The loader prefers these where the CPU allows; for us they only show that it finds one.
        self.search_in(root, &hwcaps_dirs(&dirs), name)
    }

    /// RPATH is handed down and comes first; RUNPATH is not, and yields to LD_LIBRARY_PATH.
    /// musl hands both down, and lets both yield.
    fn stated_dirs(&self, caller: usize) -> Vec<PathBuf> {
        let object = &self.objects[caller];
        let mut dirs = Vec::new();
        if self.is_musl {
            dirs.extend_from_slice(&self.library_path);
            self.add_handed_down_dirs(caller, &mut dirs);
        } else if object.linkage.runpath.is_some() {
            dirs.extend_from_slice(&self.library_path);
            dirs.extend_from_slice(&object.own_dirs);
        } else {
            self.add_handed_down_dirs(caller, &mut dirs);
            dirs.extend_from_slice(&self.library_path);
        }
        dirs
    }

    /// Adds the directories of `caller`, then those of the object that loaded it, and so on.
    fn add_handed_down_dirs(&self, caller: usize, dirs: &mut Vec<PathBuf>) {
        let mut next = Some(caller);
        while let Some(index) = next {
            let object = &self.objects[index];
            if self.is_musl || object.linkage.runpath.is_none() {
                dirs.extend_from_slice(&object.own_dirs);
            }
            next = object.loaded_by;
        }
    }

    fn search_in(&mut self, root: &Root, dirs: &[PathBuf], name: &OsStr) -> Option<Found> {
        for dir in dirs {
            self.attempts += 1;
            let is_known_absent = self.present_dirs.get(dir) == Some(&false);
            if self.attempts >= MOST_ATTEMPTS || is_known_absent {
                continue;
            }
            let found = self.attempt(root, dir.join(name));
            if !self.present_dirs.contains_key(dir) {
                let is_present = found.is_some() || root.exists(dir);
                self.present_dirs.insert(dir.clone(), is_present);
            }
            if found.is_some() {
                return found;
            }
        }
        None
    }

    fn search_cache(
        &mut self,
        root: &Root,
        name: &OsStr,
        skips_system_dirs: bool,
    ) -> Option<Found> {
        if self.is_musl {
            return None;
        }
        let cache = Rc::clone(&self.cache);
        let is_first_use = cache.get().is_none();
        match cache.get_or_init(|| LdCache::read(root)) {
            Ok(cache) => {
                let mut paths = cache.lookup(name);
                if skips_system_dirs {
                    paths.retain(|path| !is_in_system_dir(path));
                }
                paths
                    .into_iter()
                    .find_map(|path| self.attempt(root, path.into()))
            }
            Err(error) => {
                if is_first_use {
                    self.doubts.push(error.clone());
                }
                None
            }
        }
    }

    /// Accepts the file at `path` if it is a library for the executable's kind of machine.
    pub(super) fn attempt(&mut self, root: &Root, path: PathBuf) -> Option<Found> {
        let reading = match elf::open(root, &path) {
            Ok(Opened::Elf(elf)) => elf.linkage(),
            Ok(Opened::Script { .. } | Opened::Foreign) => return None,
            Err(error) => Err(error),
        };
        let linkage = match reading {
            Ok(linkage) => linkage,
            Err(error) => {
                // The loader, too, goes on past a directory that it may not enter.
                if !error.is_absent() && !error.is_denied() && self.doubts.len() < MOST_DOUBTS {
                    self.doubts.push(error);
                }
                return None;
            }
        };
        if linkage.machine != self.objects[EXECUTABLE].linkage.machine {
            return None;
        }
        Some(Found { path, linkage })
    }
}
