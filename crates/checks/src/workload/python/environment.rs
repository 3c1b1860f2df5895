//! Where an interpreter looks for packages: a venv, a conda prefix, or the system's directories.

use super::invocation::Invocation;
use crate::files::{Root, noted};
use crate::workload::command::base_name;
use crate::workload::launch::Launch;
use std::cell::OnceCell;
use std::path::{Path, PathBuf};

const MOST_PATH_FILES: usize = 16;

#[derive(Default)]
pub struct Environment {
    /// As `3.12`.
    pub version: String,
    /// The venv's, the user's and the interpreter's own, in that order.
    pub prefixes: Vec<PathBuf>,
    /// `PYTHONPATH`, which usually holds the user's own code.
    pub own_dirs: Vec<PathBuf>,
    sites: Vec<PathBuf>,
    added_by_path_files: OnceCell<Vec<PathBuf>>,
}

fn version_in(name: &str) -> Option<String> {
    let mut numbers = name.strip_prefix("python")?.split('.');
    Some(format!(
        "{}.{}",
        numbers.next()?.parse::<u32>().ok()?,
        numbers.next()?
    ))
}

impl Environment {
    /// `interpreter` is as it was found, since a venv is told by where its link lies.
    pub fn of(root: &Root, launch: &Launch, interpreter: &Path, invocation: &Invocation) -> Self {
        let variable = |name| {
            launch
                .env
                .raw(name)
                .filter(|value| !value.is_empty() && !invocation.ignores_variables)
        };
        let prefix_of = |file: &Path| file.ancestors().nth(2).unwrap_or("/".as_ref()).to_owned();
        let (venv, real) = (
            prefix_of(interpreter),
            root.resolve(interpreter).unwrap_or(interpreter.into()),
        );
        let config = noted(root.read(venv.join("pyvenv.cfg")));
        let setting = |name: &str| {
            let mut pairs = config
                .as_deref()?
                .lines()
                .filter_map(|line| line.split_once('='));
            pairs
                .find(|(key, _)| key.trim() == name)
                .map(|(_, value)| value.trim())
        };
        let base = variable("PYTHONHOME")
            .map(PathBuf::from)
            .or(setting("home").map(|bin| prefix_of(&Path::new(bin).join("python"))));
        let base = base.unwrap_or_else(|| prefix_of(&real));
        let stated = setting("version")
            .or(setting("version_info"))
            .and_then(|version| version_in(&format!("python{version}")));
        let installed = || {
            noted(root.list(base.join("lib")))?
                .iter()
                .rev()
                .find_map(|name| version_in(name))
        };
        let version = version_in(base_name(real.as_os_str()))
            .or(stated)
            .or_else(installed)
            .unwrap_or_default();

        let sees_system =
            config.is_none() || setting("include-system-site-packages") == Some("true");
        let sees_user =
            sees_system && !invocation.ignores_user_site && variable("PYTHONNOUSERSITE").is_none();
        let user = variable("PYTHONUSERBASE")
            .map(PathBuf::from)
            .or(launch.home().map(|home| home.join(".local")));
        let (venv, user) = (config.is_some().then_some(venv), user.filter(|_| sees_user));
        let site = |prefix: &Path, lib: &str, name: &str| {
            prefix.join(format!("{lib}/python{version}/{name}-packages"))
        };
        let mut sites: Vec<_> = venv
            .iter()
            .chain(&user)
            .map(|prefix| site(prefix, "lib", "site"))
            .collect();
        sites.extend(venv.iter().map(|venv| site(venv, "lib64", "site")));
        if sees_system && base == Path::new("/usr") {
            let local = Path::new("/usr/local");
            sites.extend([
                site(local, "lib", "dist"),
                site(local, "lib64", "site"),
                site(local, "lib", "site"),
            ]);
            sites.extend([
                "/usr/lib/python3/dist-packages".into(),
                site(&base, "lib64", "site"),
            ]);
        }
        sites.extend(sees_system.then(|| site(&base, "lib", "site")));
        let listed = variable("PYTHONPATH")
            .map(std::env::split_paths)
            .into_iter()
            .flatten();
        Self {
            own_dirs: listed.take(32).map(|dir| launch.cwd.join(dir)).collect(),
            prefixes: venv.into_iter().chain(user).chain([base]).collect(),
            version,
            sites,
            added_by_path_files: OnceCell::new(),
        }
    }

    /// The directory that holds the package or module `name`.
    pub fn home_of(&self, root: &Root, name: &str) -> Option<PathBuf> {
        let has = |dir: &&PathBuf| root.exists(dir.join(name));
        let found = self.own_dirs.iter().chain(&self.sites).find(has);
        // Only now, since finding the .pth files means listing all of site-packages.
        let found = found.or_else(|| {
            self.added_by_path_files
                .get_or_init(|| self.read_path_files(root))
                .iter()
                .find(has)
        });
        found.cloned()
    }

    fn read_path_files(&self, root: &Root) -> Vec<PathBuf> {
        let files = self.sites.iter().flat_map(|site| {
            let names = noted(root.list(site)).unwrap_or_default().into_iter();
            names
                .filter(|name| name.ends_with(".pth"))
                .map(move |name| (site, name))
        });
        let dirs = files.take(MOST_PATH_FILES).flat_map(|(site, name)| {
            let text = noted(root.read(site.join(name))).unwrap_or_default();
            let is_dir = |line: &&str| {
                !line.is_empty() && !line.starts_with('#') && !line.starts_with("import")
            };
            text.lines()
                .map(str::trim)
                .filter(is_dir)
                .map(|dir| site.join(dir))
                .collect::<Vec<_>>()
        });
        dirs.take(2 * MOST_PATH_FILES).collect()
    }
}
