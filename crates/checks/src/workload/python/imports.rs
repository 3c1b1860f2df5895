//! Follows a program's imports through its own files, a few deep.

use super::environment::Environment;
use super::invocation::Target;
use super::source::{Import, Source};
use crate::files::{Reading, Root, Unreadable, noted};
use crate::workload::launch::Launch;
use crate::workload::options::is_in;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::Read;
use std::path::{Path, PathBuf};

/// Thousands of nodes may ask one file server at once.
const MOST_FILES: usize = 12;
const MOST_LOOKUPS: usize = 60;
const DEEPEST: u32 = 3;
/// Imports stand at the top, so the start of a long file is enough.
const LONGEST_READ: u64 = 128 << 10;
/// These start no threads, and share no memory.
const PLAIN: &str = "__future__ abc argparse ast collections contextlib copy csv dataclasses datetime enum functools gc glob \
    hashlib inspect io itertools json logging math operator os pathlib pickle platform pprint random re shutil signal socket \
    string sys tempfile time traceback types typing uuid warnings";
/// They start threads, but share no memory.
const NUMERICAL: &str = "numpy scipy pandas matplotlib PIL yaml";
/// Nobody's own file has one of these names either, so they cost no lookup.
const WELL_KNOWN: &str = "asyncio concurrent importlib multiprocessing subprocess threading numpy scipy pandas matplotlib \
    sklearn PIL cv2 h5py yaml tqdm wandb hydra omegaconf einops datasets mpi4py jax flax cupy torch torchvision transformers \
    accelerate deepspeed lightning pytorch_lightning timm";
/// With one of these calls, a program may run code that we have not seen.
const STARTS_MORE: &[&str] = &[
    "__import__",
    "exec(",
    "execl",
    "execv",
    "eval(",
    "system(",
    "popen(",
    "spawn",
];

/// What a program and its own files import.
#[derive(Default)]
pub struct Imports {
    /// Each module has whether it is certain to be imported.
    modules: BTreeMap<String, bool>,
    /// The files that were read, with the main one first.
    pub sources: Vec<Source>,
}

/// A file whose imports are yet to be followed.
struct File {
    source: Source,
    dir: PathBuf,
    is_certain: bool,
    depth: u32,
}

struct Search<'a> {
    root: &'a Root,
    dirs: Vec<PathBuf>,
    /// Each path that was looked up has whether it exists.
    tried: BTreeMap<PathBuf, bool>,
    queue: VecDeque<File>,
    read: BTreeSet<PathBuf>,
}

impl Imports {
    /// Whether `package` or a part of it may be imported.
    pub fn has(&self, package: &str) -> bool {
        self.modules
            .keys()
            .any(|module| is_part_of(module, package))
    }

    /// Whether `package` or a part of it is certain to be imported.
    pub fn certainly_has(&self, package: &str) -> bool {
        self.modules
            .iter()
            .any(|(module, is_certain)| *is_certain && is_part_of(module, package))
    }

    /// Whether the whole program was seen, and starts nothing else.
    pub fn are_plain(&self) -> bool {
        self.are_only(|name| is_in(PLAIN, name))
    }

    /// Whether the program is plain, except for numerical packages.
    pub fn are_of_one_process(&self) -> bool {
        self.are_only(|name| is_in(PLAIN, name) || is_in(NUMERICAL, name))
    }

    fn are_only(&self, is_allowed: impl Fn(&str) -> bool) -> bool {
        !self.sources.is_empty()
            && !self.mentions_any(STARTS_MORE)
            && self.modules.keys().all(|name| is_allowed(top_level(name)))
    }

    /// Whether the program asks Slurm which task it is, and never joins the other tasks: a task
    /// farm.
    pub fn pick_their_own_work(&self, launch: &Launch) -> bool {
        // Under another launcher, Slurm's number is not the rank's.
        let has_slurms_number =
            launch.env.places_a_task() && !launch.has_own_launcher && launch.ranks.is_none();
        if !has_slurms_number {
            return false;
        }
        let asks_for_it = self
            .sources
            .first()
            .is_some_and(|main| main.mentions("SLURM_PROCID"));
        asks_for_it && !self.mentions_any(&["COMM_WORLD", "init_process_group"])
    }

    /// Whether any of the sources holds this text.
    pub fn mentions(&self, text: &str) -> bool {
        self.sources.iter().any(|source| source.mentions(text))
    }

    pub fn mentions_any(&self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.mentions(text))
    }
}

fn is_part_of(module: &str, package: &str) -> bool {
    module
        .strip_prefix(package)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn read_source(root: &Root, path: &Path) -> Reading<Source> {
    let mut bytes = Vec::with_capacity(LONGEST_READ as usize);
    let (file, _) = root.open(path)?;
    file.take(LONGEST_READ)
        .read_to_end(&mut bytes)
        .map_err(|error| Unreadable::io(path, &error))?;
    log::trace!("reading the imports of {}", path.display());
    if bytes.contains(&0) {
        return Err(Unreadable::new(path, "it is not Python source"));
    }
    Ok(Source::new(&String::from_utf8_lossy(&bytes)))
}

/// Reads `target`, and those of its imports that are its own files.
pub fn follow(
    root: &Root,
    launch: &Launch,
    environment: &Environment,
    target: &Target,
) -> Reading<Imports> {
    let Some(main) = main_file(root, launch, target)? else {
        return Ok(Imports::default());
    };
    let mut dirs = vec![main.dir.clone()];
    dirs.extend_from_slice(&environment.own_dirs);
    // A console script only calls into its package, which is then the program.
    if matches!(target, Target::Module(_)) || main.dir.ends_with("bin") {
        dirs.extend(home_of_own_package(root, environment, &main.source));
    }
    let mut search = Search {
        root,
        dirs,
        tried: BTreeMap::new(),
        queue: VecDeque::from([main]),
        read: BTreeSet::new(),
    };
    let mut imports = Imports::default();
    while let Some(file) = search.queue.pop_front() {
        for import in file.source.imports(file.depth == 0) {
            search.look_for(&import, &file);
            *imports.modules.entry(import.module).or_default() |=
                import.is_certain && file.is_certain;
        }
        imports.sources.push(file.source);
    }
    Ok(imports)
}

fn main_file(root: &Root, launch: &Launch, target: &Target) -> Reading<Option<File>> {
    let mut dir = launch.cwd.clone();
    let source = match target {
        Target::Script(name) => {
            let path = launch.cwd.join(name);
            dir = path.parent().unwrap_or(&path).to_owned();
            read_source(root, &path)?
        }
        Target::Code(code) => Source::new(code),
        Target::Module(name) => Source::new(&format!("import {name}, {name}.__main__")),
        Target::None => return Ok(None),
    };
    Ok(Some(File {
        source,
        dir,
        is_certain: true,
        depth: 0,
    }))
}

/// The directory that holds the first imported package that is not well known.
fn home_of_own_package(root: &Root, environment: &Environment, main: &Source) -> Option<PathBuf> {
    let imports = main.imports(true);
    let mut packages = imports.iter().map(|import| top_level(&import.module));
    let package = packages.find(|name| !is_well_known(name))?;
    environment.home_of(root, package)
}

fn top_level(module: &str) -> &str {
    module.split('.').next().unwrap_or_default()
}

fn is_well_known(name: &str) -> bool {
    is_in(PLAIN, name) || is_in(WELL_KNOWN, name)
}

impl Search<'_> {
    fn look_for(&mut self, import: &Import, from: &File) {
        let is_spent = self.read.len() >= MOST_FILES || self.tried.len() >= MOST_LOOKUPS;
        if is_spent || from.depth >= DEEPEST || is_well_known(top_level(&import.module)) {
            return;
        }
        let name = import.module.trim_start_matches('.');
        let dots = import.module.len() - name.len();
        let dirs = if dots == 0 {
            self.dirs.clone()
        } else if let Some(package) = from.dir.ancestors().nth(dots - 1) {
            vec![package.to_owned()]
        } else {
            return;
        };
        let is_certain = import.is_certain && from.is_certain;
        for mut dir in dirs {
            // Each package on the way is imported too.
            for part in name.split('.').filter(|part| !part.is_empty()) {
                let module = dir.join(format!("{part}.py"));
                if self.exists(&module) {
                    self.add(module, is_certain, from.depth);
                    return;
                }
                dir.push(part);
                if !self.exists(&dir) {
                    break;
                }
                self.add(dir.join("__init__.py"), is_certain, from.depth);
            }
        }
    }

    /// Asks the file system once for each path, and only so often in all.
    fn exists(&mut self, path: &Path) -> bool {
        if !self.tried.contains_key(path) && self.tried.len() < MOST_LOOKUPS {
            self.tried.insert(path.into(), self.root.exists(path));
        }
        self.tried.get(path) == Some(&true)
    }

    /// Reads a file that one at `depth` imports, unless it was read before.
    fn add(&mut self, path: PathBuf, is_certain: bool, depth: u32) {
        if self.read.len() >= MOST_FILES || !self.read.insert(path.clone()) {
            return;
        }
        let Some(source) = noted(read_source(self.root, &path)) else {
            return;
        };
        self.queue.push_back(File {
            source,
            dir: path.parent().unwrap_or(&path).to_owned(),
            is_certain,
            depth: depth + 1,
        });
    }
}
