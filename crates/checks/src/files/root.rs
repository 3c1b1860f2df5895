//! A file tree as a process would see it: this machine, a saved tree, or an image with binds.
//! Symbolic links never lead out of it.

use super::attributes::Attributes;
use super::journal::{self, Entry, Journal};
use super::packed::{Metadata, Packed};
use super::reading::{Reading, Unreadable, read_text};
use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::AccessFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use sys::Dir;

const MOST_LINKS: u32 = 40;
const MOST_ENTRIES: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Access {
    Granted,
    Missing,
    Denied {
        mode: u32,
    },
    /// By the device cgroup, whatever the mode.
    Filtered,
    ReadOnly,
    /// It lies on a mount on which no device works.
    NoDev,
    Unknown(Unreadable),
}

impl Access {
    /// What cannot be told gets the benefit of the doubt.
    pub fn may_open(&self) -> bool {
        matches!(self, Self::Granted | Self::Unknown(_))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Root {
    /// `None` for this process's own tree.
    base: Option<PathBuf>,
    /// Takes the place of `base`.
    packed: Option<Arc<dyn Packed>>,
    /// Path inside, and the path outside that is mounted there; `None` for an empty mount.
    mounts: Vec<(PathBuf, Option<PathBuf>)>,
    resolved_dirs: RefCell<HashMap<PathBuf, PathBuf>>,
    journal: Option<Arc<Journal>>,
    /// The process that /proc/self stands for, if that is not this one.
    process: Option<u32>,
}

impl Root {
    pub fn host() -> Self {
        Self::default()
    }

    pub fn at(base: &Path) -> io::Result<Self> {
        let base = fs::canonicalize(base)?;
        Dir::open(&base)?;
        Ok(Self {
            base: (base != Path::new("/")).then_some(base),
            ..Self::default()
        })
    }

    /// As a running process sees it. That may be a container's, which need not have a /proc.
    pub fn of_process(pid: u32) -> Reading<Self> {
        let base = PathBuf::from(format!("/proc/{pid}/root"));
        Dir::open(&base).map_err(|error| Unreadable::io(&base, &error))?;
        let mounts = vec![
            ("/proc".into(), Some("/proc".into())),
            ("/proc/self".into(), Some(format!("/proc/{pid}").into())),
        ];
        Ok(Self {
            base: Some(base),
            mounts,
            process: Some(pid),
            ..Self::default()
        })
    }

    pub fn process(&self) -> Option<u32> {
        self.process
    }

    pub fn packed(tree: Arc<dyn Packed>) -> Self {
        Self {
            packed: Some(tree),
            ..Self::default()
        }
    }

    pub fn with_journal(self, journal: Arc<Journal>) -> Self {
        Self {
            journal: Some(journal),
            ..self
        }
    }

    /// For what a copy of the kernel's files cannot tell. A saved tree keeps it under `question`.
    pub fn answer<T: Serialize + DeserializeOwned>(
        &self,
        question: &str,
        ask: impl FnOnce() -> T,
    ) -> T {
        journal::answer(&self.journal, || question.into(), ask)
    }

    pub fn is_host(&self) -> bool {
        self.base.is_none() && self.packed.is_none() && self.mounts.is_empty()
    }

    /// Whether /proc and /sys are the running kernel's, so that system calls tell the same story.
    pub fn is_live(&self) -> bool {
        self.outside(Path::new("/proc")).as_deref() == Some(Path::new("/proc"))
    }

    /// Lays `source`, a path of the host, or else an empty directory, over `target`.
    pub fn mount(&mut self, target: &Path, source: Option<&Path>) {
        let source = source.map(|source| fs::canonicalize(source).unwrap_or(source.into()));
        let target = self
            .walk(PathBuf::from("/"), target, &mut 0)
            .unwrap_or(target.into());
        self.mounts.push((target, source));
        self.resolved_dirs.get_mut().clear();
    }

    /// Where a path without links lies on the host. A later mount covers an earlier one.
    fn outside(&self, inside: &Path) -> Option<PathBuf> {
        let below = |top: &Path, rest: &Path| {
            rest.components()
                .fold(top.to_owned(), |path, part| path.join(part))
        };
        for (target, source) in self.mounts.iter().rev() {
            if let Ok(rest) = inside.strip_prefix(target) {
                return source.as_deref().map(|source| below(source, rest));
            }
        }
        match &self.base {
            Some(base) => Some(base.join(inside.strip_prefix("/").unwrap_or(inside))),
            None => self.packed.is_none().then(|| inside.into()),
        }
    }

    /// The packed tree, unless a mount covers this path, which has no links.
    fn packed_at(&self, inside: &Path) -> Option<&dyn Packed> {
        self.packed.as_deref().filter(|_| {
            !self
                .mounts
                .iter()
                .any(|(target, _)| inside.starts_with(target))
        })
    }

    fn read_link(&self, inside: &Path) -> io::Result<PathBuf> {
        match self.packed_at(inside) {
            Some(tree) => tree.read_link(inside),
            None => fs::read_link(self.outside(inside).ok_or(Errno::ENOENT)?),
        }
    }

    /// Follows links from `at` on. What does not exist is kept as it is written.
    fn walk(&self, mut at: PathBuf, path: &Path, links: &mut u32) -> io::Result<PathBuf> {
        for part in path.components() {
            match part {
                Component::RootDir => at = "/".into(),
                Component::ParentDir => drop(at.pop()),
                Component::Normal(name) => {
                    at.push(name);
                    if let Ok(target) = self.read_link(&at) {
                        *links += 1;
                        if *links > MOST_LINKS {
                            return Err(Errno::ELOOP.into());
                        }
                        at.pop();
                        at = self.walk(at, &target, links)?;
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Ok(at)
    }

    /// `path` without links, as seen from inside.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return self.walk("/".into(), path, &mut 0);
        };
        if path.as_os_str().len() > libc::PATH_MAX as usize {
            return Err(Errno::ENAMETOOLONG.into());
        }
        let known = self.resolved_dirs.borrow().get(parent).cloned();
        let dir = known.map_or_else(|| self.walk("/".into(), parent, &mut 0), Ok)?;
        self.resolved_dirs
            .borrow_mut()
            .entry(parent.into())
            .or_insert_with(|| dir.clone());
        self.walk(dir, name.as_ref(), &mut 0)
    }

    pub fn host_path(&self, path: &Path) -> io::Result<PathBuf> {
        if self.is_host() {
            return Ok(path.into());
        }
        self.outside(&self.resolve(path)?)
            .ok_or(Errno::ENOENT.into())
    }

    fn with<T>(&self, path: &Path, action: impl FnOnce(PathBuf) -> io::Result<T>) -> Reading<T> {
        self.host_path(path)
            .and_then(action)
            .map_err(|error| Unreadable::io(path, &error))
    }

    fn with_either<T>(
        &self,
        path: &Path,
        packed: impl FnOnce(&dyn Packed, &Path) -> io::Result<T>,
        on_host: impl FnOnce(PathBuf) -> io::Result<T>,
    ) -> Reading<T> {
        let inside = self.packed.as_ref().and_then(|_| self.resolve(path).ok());
        match inside
            .as_deref()
            .and_then(|inside| Some((self.packed_at(inside)?, inside)))
        {
            Some((tree, inside)) => {
                packed(tree, inside).map_err(|error| Unreadable::io(path, &error))
            }
            None => self.with(path, on_host),
        }
    }

    pub fn metadata(&self, path: impl AsRef<Path>) -> Reading<Metadata> {
        let path = path.as_ref();
        journal::pass(
            &self.journal,
            path,
            || {
                self.with_either(
                    path,
                    |tree, path| tree.metadata(path),
                    |path| Metadata::of(&path),
                )
            },
            |found| match found.is_dir() {
                true => Entry::Directory(&[]),
                false => Entry::Present,
            },
        )
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(path).is_ok()
    }

    /// Opens a regular file, and nothing else: opening a device or a FIFO can hang.
    pub fn open(&self, path: impl AsRef<Path>) -> Reading<(File, Metadata)> {
        let regular = |metadata: Metadata| match metadata.is_file() {
            true => Ok(metadata),
            false => Err(io::Error::other("it is not a regular file")),
        };
        let packed = |tree: &dyn Packed, path: &Path| {
            let metadata = regular(tree.metadata(path)?)?;
            Ok((tree.open(path)?, metadata))
        };
        self.with_either(path.as_ref(), packed, |path| {
            let metadata = regular(Metadata::of(&path)?)?;
            let file = File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
                .open(path)?;
            Ok((file, metadata))
        })
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Reading<String> {
        let path = path.as_ref();
        log::trace!("reading {}", path.display());
        let read = || read_text(self.open(path)?.0).map_err(|error| Unreadable::io(path, &error));
        journal::pass(&self.journal, path, read, |text| Entry::Text(text))
    }

    pub fn attributes(&self, path: impl AsRef<Path>) -> Reading<Attributes> {
        let path = path.as_ref();
        let open = || self.with(path, |path| Dir::open(&path));
        let dir = journal::pass(&self.journal, path, open, |_| Entry::Directory(&[]))?;
        Ok(Attributes {
            dir,
            path: path.into(),
            journal: self.journal.clone(),
        })
    }

    pub fn link_target(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let path = path.as_ref();
        let (dir, name) = (path.parent()?, path.file_name()?);
        let read = || {
            self.with_either(
                dir,
                |tree, dir| tree.read_link(&dir.join(name)),
                |dir| fs::read_link(dir.join(name)),
            )
        };
        journal::pass(&self.journal, path, read, |target| Entry::Link(target)).ok()
    }

    /// Names in the order in which people count: `mlx5_2` before `mlx5_10`.
    pub fn list(&self, path: impl AsRef<Path>) -> Reading<Vec<String>> {
        let path = path.as_ref();
        journal::pass(
            &self.journal,
            path,
            || self.names_in(path),
            |names| Entry::Directory(names),
        )
    }

    fn names_in(&self, path: &Path) -> Reading<Vec<String>> {
        let mut names = self.mounted_in(path);
        let listed = self.with_either(
            path,
            |tree, path| tree.list(path),
            |path| {
                let entries = fs::read_dir(path)?.take(MOST_ENTRIES).map_while(Result::ok);
                Ok(entries
                    .filter_map(|entry| entry.file_name().into_string().ok())
                    .collect())
            },
        );
        match listed {
            Err(error) if names.is_empty() => return Err(error),
            listed => names.extend(listed.unwrap_or_default().into_iter().take(MOST_ENTRIES)),
        }
        names.sort_by_cached_key(|name| {
            let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
            (stem.to_owned(), name.len(), name.clone())
        });
        names.dedup();
        Ok(names)
    }

    fn mounted_in(&self, dir: &Path) -> Vec<String> {
        let Some(Ok(dir)) = (!self.mounts.is_empty()).then(|| self.resolve(dir)) else {
            return Vec::new();
        };
        let below = self
            .mounts
            .iter()
            .filter_map(|(target, _)| target.strip_prefix(&dir).ok()?.iter().next());
        below
            .map(|name| name.to_string_lossy().into_owned())
            .collect()
    }

    /// Whether this process may read and write `path`, without opening it.
    pub fn access(&self, path: impl AsRef<Path>, for_any_user: bool) -> Access {
        let path = path.as_ref();
        match self.metadata(path) {
            Ok(metadata) => {
                let question = || format!("access {}", path.display());
                journal::answer(&self.journal, question, || {
                    self.try_access(path, &metadata, for_any_user)
                })
            }
            Err(error) if error.is_absent() => Access::Missing,
            Err(error) if error.is_denied() => Access::Denied { mode: 0 },
            Err(error) => Access::Unknown(error),
        }
    }

    /// `access` does not notice that, and `open` does.
    fn is_on_nodev_mount(&self, path: &Path) -> bool {
        let stats = self.host_path(path).and_then(|path| Ok(statvfs(&path)?));
        stats.is_ok_and(|stats| stats.flags().contains(FsFlags::ST_NODEV))
    }

    fn try_access(&self, path: &Path, metadata: &Metadata, for_any_user: bool) -> Access {
        let mode = metadata.mode() & 0o7777;
        let second = if metadata.is_dir() {
            AccessFlags::X_OK
        } else {
            AccessFlags::R_OK
        };
        let tried = self
            .host_path(path)
            .and_then(|path| Ok(nix::unistd::access(&path, AccessFlags::W_OK | second)?));
        match tried {
            Ok(()) if for_any_user && mode & 0o022 == 0 => Access::Denied { mode },
            Ok(()) if metadata.is_char_device() && self.is_on_nodev_mount(path) => Access::NoDev,
            Ok(()) => Access::Granted,
            Err(error) => match error.raw_os_error() {
                Some(libc::EACCES) => Access::Denied { mode },
                Some(libc::EPERM) => Access::Filtered,
                Some(libc::EROFS) => Access::ReadOnly,
                _ => Access::Unknown(Unreadable::io(path, &error)),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn links_never_lead_out_of_the_root() {
        let tree = tempfile::tempdir().unwrap();
        fs::create_dir(tree.path().join("etc")).unwrap();
        fs::write(tree.path().join("etc/passwd"), "inside").unwrap();
        symlink("/etc/passwd", tree.path().join("absolute")).unwrap();
        symlink("../../../../etc", tree.path().join("relative")).unwrap();
        let root = Root::at(tree.path()).unwrap();
        assert_eq!(root.read("/absolute").unwrap(), "inside");
        assert_eq!(root.read("/relative/passwd").unwrap(), "inside");
    }

    #[test]
    fn a_loop_a_fifo_and_a_huge_file_are_errors_that_name_the_path() {
        let tree = tempfile::tempdir().unwrap();
        symlink("loop", tree.path().join("loop")).unwrap();
        nix::unistd::mkfifo(&tree.path().join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        File::create(tree.path().join("huge"))
            .unwrap()
            .set_len(1 << 40)
            .unwrap();
        let root = Root::at(tree.path()).unwrap();
        for (name, why) in [
            ("/loop", "symbolic links"),
            ("/fifo", "not a regular file"),
            ("/huge", "larger than"),
        ] {
            let error = root.read(name).unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(why), "{error}");
        }
    }

    #[test]
    fn a_mount_appears_even_where_the_image_has_no_directory() {
        let (image, host) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(host.path().join("rxe.driver"), "driver rxe").unwrap();
        let mut root = Root::at(image.path()).unwrap();
        root.mount(
            "/etc/verbs/rxe.driver".as_ref(),
            Some(&host.path().join("rxe.driver")),
        );
        assert_eq!(root.list("/etc/verbs").unwrap(), ["rxe.driver"]);
        assert_eq!(root.read("/etc/verbs/rxe.driver").unwrap(), "driver rxe");
    }
}
