//! Resolves a program's libraries as ld.so would, without loading any.

mod search;

use super::elf::{FileId, Linkage};
use super::launch::Launch;
use super::ld_cache::LdCache;
use super::options::starts_with_any;
use crate::files::{Root, Unreadable};
use search::Found;
use serde::{Deserialize, Serialize};
use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

const MOST_OBJECTS: usize = 4096;
const MOST_ATTEMPTS: u32 = 200_000;
/// The executable is the first object of a closure.
pub const EXECUTABLE: usize = 0;

/// These lead nowhere of interest, and each search for one may cost requests to a file server.
const RUNTIME: [&str; 12] = [
    "libc.so",
    "libm.so",
    "libdl.so",
    "librt.so",
    "libpthread.so",
    "libutil.so",
    "libresolv.so",
    "libgcc_s.so",
    "libstdc++.so",
    "ld-linux",
    "ld64.so",
    "libc.musl",
];

/// Whether libc and similar libraries are resolved too.
#[derive(Clone, Copy, PartialEq)]
pub enum Runtime {
    Resolved,
    LeftOut,
}

/// The executable or a library, once it is loaded.
#[derive(Clone, Debug)]
pub struct Object {
    /// The name by which it was asked for.
    pub name: String,
    /// The path at which it was found, with links unresolved.
    pub path: PathBuf,
    pub linkage: Linkage,
    loaded_by: Option<usize>,
    /// The directories of its RUNPATH, or else of its RPATH.
    own_dirs: Vec<PathBuf>,
}

/// A library that is needed and was not found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Missing {
    pub name: String,
    pub needed_by: String,
}

/// The executable, and what has been loaded for it so far.
#[derive(Clone, Debug, Default)]
pub struct Closure {
    pub objects: Vec<Object>,
    pub missing: Vec<Missing>,
    /// With any of these, the real loader may find what we did not.
    pub doubts: Vec<Unreadable>,
    /// libc and similar libraries are resolved too.
    pub with_runtime: bool,
    /// Each name has its object's index, or `None` if it was not found.
    by_name: HashMap<OsString, Option<usize>>,
    by_identity: HashMap<FileId, usize>,
    library_path: Vec<PathBuf>,
    default_dirs: Vec<PathBuf>,
    present_dirs: HashMap<PathBuf, bool>,
    cache: Rc<OnceCell<Result<LdCache, Unreadable>>>,
    cwd: PathBuf,
    is_musl: bool,
    attempts: u32,
}

/// Whether it is libc or a similar library, which nearly every program has.
pub fn is_runtime(name: &str) -> bool {
    starts_with_any(name, &RUNTIME)
}

/// Whether the distribution has put it there: in a directory that the loader searches without being
/// told.
pub fn is_in_system_dir(library: &Path) -> bool {
    let dir = library.parent().and_then(Path::to_str).unwrap_or_default();
    let dir = dir.strip_prefix("/usr").unwrap_or(dir);
    matches!(dir, "/lib" | "/lib64") || (dir.starts_with("/lib/") && dir.ends_with("-linux-gnu"))
}

impl Closure {
    /// Resolves all that the executable at `path` needs in order to start.
    pub fn load(
        root: &Root,
        launch: &Launch,
        path: &Path,
        linkage: Linkage,
        runtime: Runtime,
    ) -> Self {
        let mut closure = Self {
            with_runtime: runtime == Runtime::Resolved,
            cwd: launch.cwd.clone(),
            ..Self::default()
        };
        let interpreter = linkage.interpreter.clone().unwrap_or_default();
        closure.choose_default_dirs(root, &interpreter, linkage.machine);
        // $ORIGIN of the executable is where it really lies.
        let has_own_dirs = linkage.rpath.is_some() || linkage.runpath.is_some();
        let real = if has_own_dirs {
            root.resolve(path).unwrap_or(path.into())
        } else {
            path.into()
        };
        let name = path.file_name().unwrap_or_default();
        closure.add(name, real.clone(), linkage, None);
        if let Some(list) = launch.env.raw("LD_LIBRARY_PATH")
            && !list.is_empty()
        {
            closure.library_path = closure.expand(list, b":;", &real);
        }
        closure.load_preloads(root, launch);
        closure.load_dependencies(root, EXECUTABLE);
        closure
    }

    fn load_preloads(&mut self, root: &Root, launch: &Launch) {
        let of_the_system = if self.is_musl {
            None
        } else {
            root.read("/etc/ld.so.preload").ok()
        };
        if let Some(list) = launch.env.raw("LD_PRELOAD") {
            self.preload(root, list.as_bytes());
        }
        if let Some(list) = of_the_system {
            self.preload(root, list.as_bytes());
        }
    }

    fn preload(&mut self, root: &Root, list: &[u8]) {
        for name in list.split(|byte| b": \t\n".contains(byte)) {
            if !name.is_empty() {
                // The loader only complains about a preload that it cannot find.
                self.find(root, OsStr::from_bytes(name), EXECUTABLE);
            }
        }
    }

    /// The closure of a program of this machine's kind that needs nothing, to ask what it could
    /// load.
    pub fn empty(root: &Root, launch: &Launch) -> Self {
        let machine = match std::env::consts::ARCH {
            "aarch64" => object::elf::EM_AARCH64,
            "powerpc64" => object::elf::EM_PPC64,
            "riscv64" => object::elf::EM_RISCV,
            _ => object::elf::EM_X86_64,
        };
        let linkage = Linkage {
            machine,
            ..Linkage::default()
        };
        Self::load(root, launch, "/program".as_ref(), linkage, Runtime::LeftOut)
    }

    /// Loads what `dlopen(name)` from object `caller` would, and returns its index.
    pub fn dlopen(&mut self, root: &Root, name: impl AsRef<OsStr>, caller: usize) -> Option<usize> {
        let first_new = self.objects.len();
        let found = self.find(root, name.as_ref(), caller);
        self.load_dependencies(root, first_new);
        found
    }

    /// Loads `path`, and of what it needs only the libraries with one of these prefixes. Returns
    /// all that it needs.
    pub fn dlopen_for(
        &mut self,
        root: &Root,
        path: &Path,
        wanted: &[&str],
    ) -> Option<Vec<OsString>> {
        let Found { path, mut linkage } = self.attempt(root, path.into())?;
        let needed = linkage.needed.clone();
        linkage.needed.retain(|name| {
            wanted
                .iter()
                .any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
        });
        let first_new = self.objects.len();
        let missing_before = self.missing.len();
        self.add(path.clone().as_os_str(), path, linkage, Some(EXECUTABLE));
        self.load_dependencies(root, first_new);
        // Python packages load their libraries by hand when the loader fails.
        self.missing.truncate(missing_before);
        Some(needed)
    }

    /// The index of the first library whose file name starts with `prefix`.
    pub fn position(&self, prefix: &str) -> Option<usize> {
        self.position_where(|library| {
            let file_name = library.name.rsplit('/').next().unwrap_or_default();
            file_name.starts_with(prefix)
        })
    }

    /// The index of the first library that passes the test. The executable is no library.
    pub(super) fn position_where(&self, test: impl Fn(&Object) -> bool) -> Option<usize> {
        (EXECUTABLE + 1..self.objects.len()).find(|index| test(&self.objects[*index]))
    }

    /// The first library whose file name starts with `prefix`.
    pub fn library(&self, prefix: &str) -> Option<&Object> {
        self.position(prefix).map(|index| &self.objects[index])
    }

    /// Whether anything needs such a library, even if it does not resolve.
    pub fn links(&self, prefix: &str) -> bool {
        self.position(prefix).is_some()
            || self
                .missing
                .iter()
                .any(|missing| missing.name.starts_with(prefix))
    }

    /// Whether the executable itself needs such a library.
    pub fn links_directly(&self, prefix: &str) -> bool {
        let is_named = |name: &OsString| {
            Path::new(name)
                .file_name()
                .is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
        };
        self.objects[EXECUTABLE].linkage.needed.iter().any(is_named)
    }

    /// Object `index` and all that it needs.
    pub fn with_dependencies(&self, index: usize) -> Vec<&Object> {
        let mut order = vec![index];
        let mut seen = HashSet::from([index]);
        let mut next = 0;
        while next < order.len() {
            for name in &self.objects[order[next]].linkage.needed {
                if let Some(&Some(needed)) = self.by_name.get(name)
                    && seen.insert(needed)
                {
                    order.push(needed);
                }
            }
            next += 1;
        }
        order
            .into_iter()
            .map(|index| &self.objects[index])
            .collect()
    }

    /// Returns the object's index. A file that is already loaded keeps the one that it has.
    fn add(
        &mut self,
        name: &OsStr,
        path: PathBuf,
        linkage: Linkage,
        loaded_by: Option<usize>,
    ) -> usize {
        if let Some(known) = self.by_identity.get(&linkage.identity) {
            return *known;
        }
        let index = self.objects.len();
        self.by_identity.insert(linkage.identity, index);
        let own_dirs = match linkage.runpath.as_ref().or(linkage.rpath.as_ref()) {
            Some(list) => self.expand(list, b":", &path),
            None => Vec::new(),
        };
        if let Some(soname) = &linkage.soname {
            self.by_name.entry(soname.clone()).or_insert(Some(index));
        }
        log::trace!("{} is {}", name.display(), path.display());
        self.objects.push(Object {
            name: name.to_string_lossy().into_owned(),
            path,
            linkage,
            loaded_by,
            own_dirs,
        });
        index
    }

    /// Loads what the objects from `first` on need. It goes breadth first, as the loader does:
    /// the first to ask for a name decides where it is found.
    fn load_dependencies(&mut self, root: &Root, first: usize) {
        let mut index = first;
        while index < self.objects.len() {
            for name in self.objects[index].linkage.needed.clone() {
                self.load_dependency(root, name, index);
            }
            index += 1;
        }
    }

    fn load_dependency(&mut self, root: &Root, name: OsString, caller: usize) {
        let text = name.to_string_lossy();
        if self.leaves_out(&text) || self.by_name.contains_key(&name) {
            return;
        }
        if self.find(root, &name, caller).is_some() {
            return;
        }
        let needed_by = self.objects[caller].name.clone();
        log::debug!("{needed_by} needs {text}, which was not found");
        self.missing.push(Missing {
            name: text.into_owned(),
            needed_by,
        });
        self.by_name.insert(name, None);
    }

    fn leaves_out(&self, name: &str) -> bool {
        // musl's loader is its libc.
        let is_the_loader = self.is_musl && name.starts_with("libc.");
        is_runtime(name) && (!self.with_runtime || is_the_loader)
    }

    /// Loads one library, without what it needs.
    fn find(&mut self, root: &Root, name: &OsStr, caller: usize) -> Option<usize> {
        if let Some(known) = self.by_name.get(name) {
            return *known;
        }
        if self.objects.len() >= MOST_OBJECTS || self.attempts >= MOST_ATTEMPTS {
            if self.doubts.is_empty() {
                let executable = &self.objects[EXECUTABLE].path;
                self.doubts
                    .push(Unreadable::new(executable, "it needs too many libraries"));
            }
            return None;
        }
        let found = if name.as_bytes().contains(&b'/') {
            let callers_path = self.objects[caller].path.clone();
            let path = self.expand(name, b"", &callers_path).pop()?;
            self.attempt(root, path)?
        } else {
            self.search(root, name, caller)?
        };
        let index = self.add(name, found.path, found.linkage, Some(caller));
        self.by_name.insert(name.into(), Some(index));
        Some(index)
    }
}

#[cfg(test)]
mod tests;
