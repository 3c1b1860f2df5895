//! Resolves a program's libraries as ld.so would, without loading any.

use super::elf::{self, Linkage, Opened};
use super::launch::Launch;
use super::ld_cache::LdCache;
use crate::files::{Root, Unreadable};
use serde::{Deserialize, Serialize};
use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

const MOST_OBJECTS: usize = 4096;
const MOST_ATTEMPTS: u32 = 200_000;
const EXECUTABLE: usize = 0;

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

#[derive(Clone, Debug)]
pub struct Object {
    /// As it was asked for.
    pub name: String,
    /// As it was found, links unresolved.
    pub path: PathBuf,
    pub linkage: Linkage,
    loaded_by: Option<usize>,
    own_dirs: Vec<PathBuf>,
}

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
    pub with_runtime: bool,
    by_name: HashMap<OsString, Option<usize>>,
    by_identity: HashMap<(u64, u64), usize>,
    library_path: Vec<PathBuf>,
    default_dirs: Vec<PathBuf>,
    present_dirs: HashMap<PathBuf, bool>,
    cache: Rc<OnceCell<Result<LdCache, Unreadable>>>,
    cwd: PathBuf,
    is_musl: bool,
    attempts: u32,
}

pub fn is_runtime(name: &str) -> bool {
    RUNTIME.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether the distribution has put it there: in a directory that the loader searches without being told.
pub fn is_in_system_dir(library: &Path) -> bool {
    let dir = library.parent().and_then(Path::to_str).unwrap_or_default();
    let dir = dir.strip_prefix("/usr").unwrap_or(dir);
    matches!(dir, "/lib" | "/lib64") || dir.starts_with("/lib/") && dir.ends_with("-linux-gnu")
}

impl Closure {
    /// `with_runtime` also resolves libc and similar libraries.
    pub fn load(
        root: &Root,
        launch: &Launch,
        path: &Path,
        linkage: Linkage,
        with_runtime: bool,
    ) -> Self {
        let interpreter = linkage.interpreter.clone().unwrap_or_default();
        let mut closure = Self {
            with_runtime,
            cwd: launch.cwd.clone(),
            ..Self::default()
        };
        closure.choose_default_dirs(root, &interpreter, linkage.machine);
        // $ORIGIN of the executable is where it really lies.
        let has_own_dirs = linkage.rpath.is_some() || linkage.runpath.is_some();
        let real = has_own_dirs
            .then(|| root.resolve(path).ok())
            .flatten()
            .unwrap_or(path.into());
        closure.add(
            path.file_name().unwrap_or_default(),
            real.clone(),
            linkage,
            None,
        );
        if let Some(list) = launch
            .env
            .raw("LD_LIBRARY_PATH")
            .filter(|list| !list.is_empty())
        {
            closure.library_path = closure.expand(list, b":;", &real);
        }
        let system_preloads = if closure.is_musl {
            None
        } else {
            root.read("/etc/ld.so.preload").ok()
        };
        for list in [
            launch.env.raw("LD_PRELOAD"),
            system_preloads.as_deref().map(OsStr::new),
        ]
        .into_iter()
        .flatten()
        {
            for name in list
                .as_bytes()
                .split(|byte| b": \t\n".contains(byte))
                .filter(|name| !name.is_empty())
            {
                // The loader only complains about a preload that it cannot find.
                closure.find(root, OsStr::from_bytes(name), EXECUTABLE);
            }
        }
        closure.load_dependencies(root, EXECUTABLE);
        closure
    }

    /// For a program of this machine's kind that needs nothing, to ask what it could load.
    pub fn empty(root: &Root, launch: &Launch) -> Self {
        let machine = match std::env::consts::ARCH {
            "aarch64" => object::elf::EM_AARCH64,
            "powerpc64" => object::elf::EM_PPC64,
            "riscv64" => object::elf::EM_RISCV,
            _ => object::elf::EM_X86_64,
        };
        Self::load(
            root,
            launch,
            "/program".as_ref(),
            Linkage {
                machine,
                ..Linkage::default()
            },
            false,
        )
    }

    /// What `dlopen(name)` from object `caller` would load.
    pub fn dlopen(&mut self, root: &Root, name: impl AsRef<OsStr>, caller: usize) -> Option<usize> {
        let first_new = self.objects.len();
        let found = self.find(root, name.as_ref(), caller);
        self.load_dependencies(root, first_new);
        found
    }

    /// Loads `path`, and of what it needs only the libraries with one of these prefixes. Returns all that it needs.
    pub fn dlopen_for(
        &mut self,
        root: &Root,
        path: &Path,
        wanted: &[&str],
    ) -> Option<Vec<OsString>> {
        let (path, mut linkage) = self.attempt(root, path.into())?;
        let needed = linkage.needed.clone();
        linkage.needed.retain(|name| {
            wanted
                .iter()
                .any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
        });
        let (first_new, missing) = (self.objects.len(), self.missing.len());
        self.add(path.clone().as_os_str(), path, linkage, Some(EXECUTABLE));
        self.load_dependencies(root, first_new);
        // Python packages load their libraries by hand when the loader fails.
        self.missing.truncate(missing);
        Some(needed)
    }

    pub fn position(&self, prefix: &str) -> Option<usize> {
        let is_named = |object: &Object| {
            object
                .name
                .rsplit('/')
                .next()
                .is_some_and(|name| name.starts_with(prefix))
        };
        self.objects
            .iter()
            .skip(1)
            .position(is_named)
            .map(|index| index + 1)
    }

    pub fn library(&self, prefix: &str) -> Option<&Object> {
        self.position(prefix).map(|index| &self.objects[index])
    }

    /// Also if the library does not resolve.
    pub fn links(&self, prefix: &str) -> bool {
        self.position(prefix).is_some()
            || self
                .missing
                .iter()
                .any(|missing| missing.name.starts_with(prefix))
    }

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
        let (mut order, mut seen, mut next) = (vec![index], HashSet::from([index]), 0);
        while let Some(object) = order.get(next).map(|index| &self.objects[*index]) {
            let needed = object
                .linkage
                .needed
                .iter()
                .filter_map(|name| *self.by_name.get(name)?);
            order.extend(needed.filter(|index| seen.insert(*index)));
            next += 1;
        }
        order
            .into_iter()
            .map(|index| &self.objects[index])
            .collect()
    }

    fn choose_default_dirs(&mut self, root: &Root, interpreter: &Path, machine: u16) {
        let name = interpreter
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        if let Some(architecture) = name
            .strip_prefix("ld-musl-")
            .and_then(|rest| rest.split('.').next())
        {
            let prefix = interpreter.ancestors().nth(2).unwrap_or("/".as_ref());
            let list = root.read(prefix.join(format!("etc/ld-musl-{architecture}.path")));
            let list = list.unwrap_or("/lib:/usr/local/lib:/usr/lib".into());
            self.default_dirs = list
                .split([':', '\n'])
                .filter(|dir| !dir.is_empty())
                .map(PathBuf::from)
                .collect();
            self.is_musl = true;
            return;
        }
        if interpreter.parent().is_some_and(|dir| {
            !["/lib", "/lib64", "/usr/lib", "/usr/lib64"]
                .map(Path::new)
                .contains(&dir)
        }) {
            self.doubts.push(Unreadable::new(
                interpreter,
                "this loader has search paths of its own",
            ));
        }
        let triplet = match machine {
            object::elf::EM_AARCH64 => "lib/aarch64-linux-gnu",
            object::elf::EM_PPC64 => "lib/powerpc64le-linux-gnu",
            object::elf::EM_RISCV => "lib/riscv64-linux-gnu",
            _ => "lib/x86_64-linux-gnu",
        };
        let pairs = [triplet, "lib64", "lib"]
            .map(|dir| ["/", "/usr"].map(|prefix| Path::new(prefix).join(dir)));
        self.default_dirs = pairs.concat();
    }

    fn expand(&mut self, list: &OsStr, separators: &[u8], object: &Path) -> Vec<PathBuf> {
        let origin = object.parent().unwrap_or("/".as_ref()).to_string_lossy();
        // A part that only a running shell will know holds a NUL.
        let dirs = list
            .as_bytes()
            .split(|byte| separators.contains(byte))
            .filter(|dir| !dir.contains(&0))
            .map(|dir| {
                if !dir.contains(&b'$') {
                    return self.cwd.join(OsStr::from_bytes(dir));
                }
                let dir = String::from_utf8_lossy(dir)
                    .replace("${ORIGIN}", &origin)
                    .replace("$ORIGIN", &origin);
                if ["$LIB", "${LIB}", "$PLATFORM", "${PLATFORM}"]
                    .iter()
                    .any(|token| dir.contains(token))
                {
                    self.doubts.push(Unreadable::new(
                        &dir,
                        "only the loader knows $LIB and $PLATFORM",
                    ));
                }
                self.cwd.join(dir)
            });
        dirs.collect()
    }

    fn add(
        &mut self,
        name: &OsStr,
        path: PathBuf,
        linkage: Linkage,
        loaded_by: Option<usize>,
    ) -> usize {
        let index = *self
            .by_identity
            .entry(linkage.identity)
            .or_insert(self.objects.len());
        if index == self.objects.len() {
            let list = linkage.runpath.as_ref().or(linkage.rpath.as_ref());
            let own_dirs = list
                .map(|list| self.expand(list, b":", &path))
                .unwrap_or_default();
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
        }
        index
    }

    /// Breadth first, as the loader goes: the first to ask for a name decides where it is found.
    fn load_dependencies(&mut self, root: &Root, mut index: usize) {
        while index < self.objects.len() {
            for name in self.objects[index].linkage.needed.clone() {
                let text = name.to_string_lossy();
                let left_out = is_runtime(&text)
                    && (!self.with_runtime || self.is_musl && text.starts_with("libc."));
                if !left_out
                    && !self.by_name.contains_key(&name)
                    && self.find(root, &name, index).is_none()
                {
                    log::debug!(
                        "{} needs {text}, which was not found",
                        self.objects[index].name
                    );
                    self.missing.push(Missing {
                        name: text.into_owned(),
                        needed_by: self.objects[index].name.clone(),
                    });
                    self.by_name.insert(name, None);
                }
            }
            index += 1;
        }
    }

    fn find(&mut self, root: &Root, name: &OsStr, caller: usize) -> Option<usize> {
        if let Some(known) = self.by_name.get(name) {
            return *known;
        }
        if self.objects.len() >= MOST_OBJECTS || self.attempts >= MOST_ATTEMPTS {
            if self.doubts.is_empty() {
                self.doubts.push(Unreadable::new(
                    &self.objects[EXECUTABLE].path,
                    "it needs too many libraries",
                ));
            }
            return None;
        }
        let (path, linkage) = if name.as_bytes().contains(&b'/') {
            let path = self
                .expand(name, b"", &self.objects[caller].path.clone())
                .pop()?;
            self.attempt(root, path)?
        } else {
            self.search(root, name, caller)?
        };
        let index = self.add(name, path, linkage, Some(caller));
        self.by_name.insert(name.into(), Some(index));
        Some(index)
    }

    fn search(&mut self, root: &Root, name: &OsStr, caller: usize) -> Option<(PathBuf, Linkage)> {
        let object = &self.objects[caller];
        let lineage = std::iter::successors(Some(object), |object| {
            object.loaded_by.map(|index| &self.objects[index])
        });
        // RPATH is handed down and comes first; RUNPATH is not, and yields to LD_LIBRARY_PATH.
        let handed_down = lineage
            .filter(|object| self.is_musl || object.linkage.runpath.is_none())
            .flat_map(|object| &object.own_dirs);
        let dirs: Vec<_> = match (self.is_musl, &object.linkage.runpath) {
            (true, _) => self
                .library_path
                .iter()
                .chain(handed_down)
                .cloned()
                .collect(),
            (false, Some(_)) => self
                .library_path
                .iter()
                .chain(&object.own_dirs)
                .cloned()
                .collect(),
            (false, None) => handed_down.chain(&self.library_path).cloned().collect(),
        };
        let use_defaults = !object.linkage.no_default_paths;
        self.search_in(root, &dirs, name)
            .or_else(|| self.search_cache(root, name))
            .or_else(|| {
                self.search_in(root, &self.default_dirs.clone(), name)
                    .filter(|_| use_defaults)
            })
            .or_else(|| {
                // The loader prefers these where the CPU allows; for us they only show that it finds one.
                let levels = ["x86-64-v4", "x86-64-v3", "x86-64-v2", "power10", "power9"];
                let tuned = dirs
                    .iter()
                    .flat_map(|dir| levels.map(|level| dir.join("glibc-hwcaps").join(level)));
                self.search_in(root, &tuned.collect::<Vec<_>>(), name)
            })
    }

    fn search_in(
        &mut self,
        root: &Root,
        dirs: &[PathBuf],
        name: &OsStr,
    ) -> Option<(PathBuf, Linkage)> {
        dirs.iter().find_map(|dir| {
            self.attempts += 1;
            if self.attempts >= MOST_ATTEMPTS || self.present_dirs.get(dir) == Some(&false) {
                return None;
            }
            let found = self.attempt(root, dir.join(name));
            if !self.present_dirs.contains_key(dir) {
                self.present_dirs
                    .insert(dir.clone(), found.is_some() || root.exists(dir));
            }
            found
        })
    }

    fn search_cache(&mut self, root: &Root, name: &OsStr) -> Option<(PathBuf, Linkage)> {
        if self.is_musl {
            return None;
        }
        let (cache, first_use) = (Rc::clone(&self.cache), self.cache.get().is_none());
        match cache.get_or_init(|| LdCache::read(root)) {
            Ok(cache) => cache
                .lookup(name)
                .into_iter()
                .find_map(|path| self.attempt(root, path.into())),
            Err(error) => {
                self.doubts.extend(first_use.then(|| error.clone()));
                None
            }
        }
    }

    fn attempt(&mut self, root: &Root, path: PathBuf) -> Option<(PathBuf, Linkage)> {
        let linkage = match elf::open(root, &path) {
            Ok(Opened::Elf(elf)) => elf.linkage(),
            Ok(Opened::Script { .. } | Opened::Foreign) => return None,
            Err(error) => Err(error),
        };
        match linkage {
            Ok(linkage) => (linkage.machine == self.objects[EXECUTABLE].linkage.machine)
                .then_some((path, linkage)),
            Err(error) => {
                // The loader, too, goes on past a directory that it may not enter.
                if !error.is_absent() && !error.is_denied() && self.doubts.len() < 8 {
                    self.doubts.push(error);
                }
                None
            }
        }
    }
}

#[cfg(test)]
mod tests;
