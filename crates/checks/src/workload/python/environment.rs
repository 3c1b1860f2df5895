//! Where an interpreter looks for packages: a venv, a conda prefix, or the system's directories.

use super::invocation::Invocation;
use crate::files::{Root, noted};
use crate::workload::command::{self, base_name};
use crate::workload::launch::Launch;
use std::cell::OnceCell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

const MOST_PATH_FILES: usize = 16;
const MOST_DIRS_FROM_PATH_FILES: usize = 2 * MOST_PATH_FILES;
const MOST_OWN_DIRS: usize = 32;

/// The places in which one interpreter looks for packages.
#[derive(Default)]
pub struct Environment {
    /// Python's version, such as `3.12`.
    pub version: String,
    /// The prefixes are the venv's, the user's and the interpreter's own, in that order.
    pub prefixes: Vec<PathBuf>,
    /// `PYTHONPATH`, which usually holds the user's own code.
    pub own_dirs: Vec<PathBuf>,
    sites: Vec<PathBuf>,
    added_by_path_files: OnceCell<Vec<PathBuf>>,
}

/// Finds the `3.12` in a name such as `python3.12`.
fn version_in(name: &str) -> Option<String> {
    major_and_minor(name.strip_prefix("python")?)
}

fn major_and_minor(version: &str) -> Option<String> {
    let mut numbers = version.split('.');
    let major: u32 = numbers.next()?.parse().ok()?;
    let minor = numbers.next()?;
    Some(format!("{major}.{minor}"))
}

fn prefix_of(file: &Path) -> PathBuf {
    command::prefix_of(file).unwrap_or("/".as_ref()).to_owned()
}

/// A variable as Python sees it, to which an empty one is not set.
fn variable<'a>(launch: &'a Launch, invocation: &Invocation, name: &str) -> Option<&'a OsStr> {
    if invocation.ignores_variables {
        return None;
    }
    launch.env.raw(name).filter(|value| !value.is_empty())
}

struct Venv {
    prefix: PathBuf,
    /// The text of its `pyvenv.cfg`.
    config: String,
}

impl Venv {
    fn of(root: &Root, interpreter: &Path) -> Option<Self> {
        let prefix = prefix_of(interpreter);
        let config = noted(root.read(prefix.join("pyvenv.cfg")))?;
        Some(Self { prefix, config })
    }

    fn setting(&self, name: &str) -> Option<&str> {
        let mut pairs = self.config.lines().filter_map(|line| line.split_once('='));
        let (_, value) = pairs.find(|(key, _)| key.trim() == name)?;
        Some(value.trim())
    }

    /// The prefix of the interpreter from which it was made.
    fn base(&self) -> Option<PathBuf> {
        let bin = Path::new(self.setting("home")?);
        Some(prefix_of(&bin.join("python")))
    }

    fn version(&self) -> Option<String> {
        major_and_minor(self.setting("version").or(self.setting("version_info"))?)
    }

    fn sees_system(&self) -> bool {
        self.setting("include-system-site-packages") == Some("true")
    }
}

fn installed_version(root: &Root, base: &Path) -> Option<String> {
    let names = noted(root.list(base.join("lib")))?;
    names.iter().rev().find_map(|name| version_in(name))
}

/// The prefix to which `pip install --user` writes, unless Python is told to ignore it.
fn users_prefix(launch: &Launch, invocation: &Invocation) -> Option<PathBuf> {
    if invocation.ignores_user_site || variable(launch, invocation, "PYTHONNOUSERSITE").is_some() {
        return None;
    }
    if let Some(prefix) = variable(launch, invocation, "PYTHONUSERBASE") {
        return Some(prefix.into());
    }
    Some(launch.home()?.join(".local"))
}

impl Environment {
    /// `interpreter` is as it was found, since a venv is told by where its link lies.
    pub fn of(root: &Root, launch: &Launch, interpreter: &Path, invocation: &Invocation) -> Self {
        let real = root.resolve(interpreter).unwrap_or(interpreter.into());
        let venv = Venv::of(root, interpreter);
        let venv = venv.as_ref();
        let base = match variable(launch, invocation, "PYTHONHOME") {
            Some(home) => PathBuf::from(home),
            None => venv
                .and_then(Venv::base)
                .unwrap_or_else(|| prefix_of(&real)),
        };
        let version = version_in(base_name(real.as_os_str()))
            .or_else(|| venv?.version())
            .or_else(|| installed_version(root, &base))
            .unwrap_or_default();
        let sees_system = venv.is_none_or(Venv::sees_system);

        let mut environment = Self {
            version,
            ..Self::default()
        };
        if let Some(venv) = venv {
            environment.prefixes.push(venv.prefix.clone());
            environment.add_site(&venv.prefix, "lib", "site-packages");
        }
        if sees_system && let Some(user) = users_prefix(launch, invocation) {
            environment.add_site(&user, "lib", "site-packages");
            environment.prefixes.push(user);
        }
        if let Some(venv) = venv {
            environment.add_site(&venv.prefix, "lib64", "site-packages");
        }
        if sees_system {
            environment.add_system_sites(&base);
        }
        environment.prefixes.push(base);
        if let Some(list) = variable(launch, invocation, "PYTHONPATH") {
            for dir in std::env::split_paths(list).take(MOST_OWN_DIRS) {
                environment.own_dirs.push(launch.cwd.join(dir));
            }
        }
        environment
    }

    fn add_site(&mut self, prefix: &Path, lib: &str, name: &str) {
        let version = &self.version;
        self.sites
            .push(prefix.join(format!("{lib}/python{version}/{name}")));
    }

    fn add_system_sites(&mut self, base: &Path) {
        // The distributions each add directories of their own.
        if base == Path::new("/usr") {
            let local = Path::new("/usr/local");
            self.add_site(local, "lib", "dist-packages");
            self.add_site(local, "lib64", "site-packages");
            self.add_site(local, "lib", "site-packages");
            self.sites.push("/usr/lib/python3/dist-packages".into());
            self.add_site(base, "lib64", "site-packages");
        }
        self.add_site(base, "lib", "site-packages");
    }

    /// The directory that holds the package or module `name`.
    pub fn home_of(&self, root: &Root, name: &str) -> Option<PathBuf> {
        let holds_it = |dir: &&PathBuf| root.exists(dir.join(name));
        if let Some(dir) = self.own_dirs.iter().chain(&self.sites).find(holds_it) {
            return Some(dir.clone());
        }
        // The .pth files come last, since finding them means listing all of site-packages.
        let added = self
            .added_by_path_files
            .get_or_init(|| self.read_path_files(root));
        added.iter().find(holds_it).cloned()
    }

    /// The directories that the .pth files add.
    fn read_path_files(&self, root: &Root) -> Vec<PathBuf> {
        let mut dirs = Vec::new();
        let mut files_read = 0;
        for site in &self.sites {
            let names = noted(root.list(site)).unwrap_or_default();
            for name in names.iter().filter(|name| name.ends_with(".pth")) {
                let text = noted(root.read(site.join(name))).unwrap_or_default();
                dirs.extend(dirs_in_path_file(&text).map(|dir| site.join(dir)));
                files_read += 1;
                if files_read == MOST_PATH_FILES || dirs.len() >= MOST_DIRS_FROM_PATH_FILES {
                    dirs.truncate(MOST_DIRS_FROM_PATH_FILES);
                    return dirs;
                }
            }
        }
        dirs
    }
}

fn dirs_in_path_file(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.lines().map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#') && !line.starts_with("import"))
}
