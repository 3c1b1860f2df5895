//! A file tree as a process would see it: this machine, a saved tree, or an image with binds.
//! Symbolic links never lead out of it.

use super::access::Access;
use super::attributes::Attributes;
use super::journal::{self, Entry, Journal};
use super::packed::{Metadata, Packed};
use super::reading::{Reading, Unreadable, read_text};
use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::AccessFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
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
const PERMISSION_BITS: u32 = 0o7777;
const WRITABLE_BY_GROUP_OR_OTHERS: u32 = 0o022;

/// A directory or a file that is laid over a path of the tree.
#[derive(Clone, Debug)]
struct Mount {
    /// The path inside the tree.
    target: PathBuf,
    /// The path on the host. An empty mount has none.
    source: Option<PathBuf>,
}

/// The file tree through which the checks read.
#[derive(Clone, Debug, Default)]
pub struct Root {
    /// This is `None` for this process's own tree.
    base: Option<PathBuf>,
    /// A packed tree takes the place of `base`.
    packed: Option<Arc<dyn Packed>>,
    mounts: Vec<Mount>,
    resolved_dirs: RefCell<HashMap<PathBuf, PathBuf>>,
    journal: Option<Arc<Journal>>,
    /// The process that /proc/self stands for, if that is not this one.
    process: Option<u32>,
}

impl Root {
    /// The tree that this process sees.
    pub fn host() -> Self {
        Self::default()
    }

    /// The tree below a directory of the host.
    pub fn at(base: &Path) -> io::Result<Self> {
        let base = fs::canonicalize(base)?;
        Dir::open(&base)?;
        if base == Path::new("/") {
            return Ok(Self::host());
        }
        Ok(Self {
            base: Some(base),
            ..Self::default()
        })
    }

    /// The tree that a running process sees. That may be a container's, which need not have a /proc.
    pub fn of_process(pid: u32) -> Reading<Self> {
        let base = PathBuf::from(format!("/proc/{pid}/root"));
        Dir::open(&base).map_err(|error| Unreadable::io(&base, &error))?;
        let mounts = vec![
            Mount {
                target: "/proc".into(),
                source: Some("/proc".into()),
            },
            Mount {
                target: "/proc/self".into(),
                source: Some(format!("/proc/{pid}").into()),
            },
        ];
        Ok(Self {
            base: Some(base),
            mounts,
            process: Some(pid),
            ..Self::default()
        })
    }

    /// The process whose tree this is, if that is not this one.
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

    /// Asks what a copy of the kernel's files cannot tell. A saved tree keeps the answer under `question`.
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
        self.mounts.push(Mount { target, source });
        self.resolved_dirs.get_mut().clear();
    }

    /// Where a path without links lies on the host. A later mount covers an earlier one.
    fn outside(&self, inside: &Path) -> Option<PathBuf> {
        for mount in self.mounts.iter().rev() {
            if let Ok(rest) = inside.strip_prefix(&mount.target) {
                let mut path = mount.source.clone()?;
                // Joining an empty rest would add a slash, which a mounted file must not have.
                path.extend(rest.components());
                return Some(path);
            }
        }
        if let Some(base) = &self.base {
            return Some(base.join(inside.strip_prefix("/").unwrap_or(inside)));
        }
        if self.packed.is_some() {
            return None;
        }
        Some(inside.into())
    }

    /// The packed tree, unless a mount covers this path, which has no links.
    fn packed_at(&self, inside: &Path) -> Option<&dyn Packed> {
        let tree = self.packed.as_deref()?;
        if self
            .mounts
            .iter()
            .any(|mount| inside.starts_with(&mount.target))
        {
            return None;
        }
        Some(tree)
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
                Component::ParentDir => {
                    at.pop();
                }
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
        let dir = self.resolve_dir(parent)?;
        self.walk(dir, name.as_ref(), &mut 0)
    }

    /// Resolves a directory once, and remembers the result.
    fn resolve_dir(&self, dir: &Path) -> io::Result<PathBuf> {
        if let Some(known) = self.resolved_dirs.borrow().get(dir) {
            return Ok(known.clone());
        }
        let resolved = self.walk("/".into(), dir, &mut 0)?;
        self.resolved_dirs
            .borrow_mut()
            .insert(dir.into(), resolved.clone());
        Ok(resolved)
    }

    /// The path by which this process reaches a file of the tree.
    pub fn host_path(&self, path: &Path) -> io::Result<PathBuf> {
        if self.is_host() {
            return Ok(path.into());
        }
        self.outside(&self.resolve(path)?)
            .ok_or(Errno::ENOENT.into())
    }

    /// Runs `action` on the host's path of a file. An error names the path inside.
    fn with<T>(&self, path: &Path, action: impl FnOnce(PathBuf) -> io::Result<T>) -> Reading<T> {
        self.host_path(path)
            .and_then(action)
            .map_err(|error| Unreadable::io(path, &error))
    }

    /// Runs `packed` if the file lies in the packed tree, and otherwise `on_host`.
    fn with_either<T>(
        &self,
        path: &Path,
        packed: impl FnOnce(&dyn Packed, &Path) -> io::Result<T>,
        on_host: impl FnOnce(PathBuf) -> io::Result<T>,
    ) -> Reading<T> {
        if self.packed.is_some()
            && let Ok(inside) = self.resolve(path)
            && let Some(tree) = self.packed_at(&inside)
        {
            return packed(tree, &inside).map_err(|error| Unreadable::io(path, &error));
        }
        self.with(path, on_host)
    }

    pub fn metadata(&self, path: impl AsRef<Path>) -> Reading<Metadata> {
        let path = path.as_ref();
        let look = || {
            self.with_either(
                path,
                |tree, path| tree.metadata(path),
                |path| Metadata::of(&path),
            )
        };
        journal::pass(&self.journal, path, look, |found| {
            if found.is_dir() {
                Entry::Directory(&[])
            } else {
                Entry::Present
            }
        })
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(path).is_ok()
    }

    /// Opens a regular file, and nothing else: opening a device or a FIFO can hang.
    pub fn open(&self, path: impl AsRef<Path>) -> Reading<(File, Metadata)> {
        let regular = |metadata: Metadata| {
            if !metadata.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            Ok(metadata)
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

    /// Reads the whole of a small text file.
    pub fn read(&self, path: impl AsRef<Path>) -> Reading<String> {
        let path = path.as_ref();
        log::trace!("reading {}", path.display());
        let read = || {
            let (file, _) = self.open(path)?;
            read_text(file).map_err(|error| Unreadable::io(path, &error))
        };
        journal::pass(&self.journal, path, read, |text| Entry::Text(text))
    }

    /// Opens a directory of the kernel's one-value files.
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
        let dir = path.parent()?;
        let name = path.file_name()?;
        let read = || {
            self.with_either(
                dir,
                |tree, dir| tree.read_link(&dir.join(name)),
                |dir| fs::read_link(dir.join(name)),
            )
        };
        journal::pass(&self.journal, path, read, |target| Entry::Link(target)).ok()
    }

    /// Lists a directory in the order in which people count: `mlx5_2` before `mlx5_10`.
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
        match self.with_either(path, |tree, path| tree.list(path), names_on_host) {
            Ok(listed) => names.extend(listed.into_iter().take(MOST_ENTRIES)),
            Err(error) if names.is_empty() => return Err(error),
            // A mount appears even where the tree has no directory for it.
            Err(_) => {}
        }
        names.sort_by_cached_key(|name| {
            let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
            (stem.to_owned(), name.len(), name.clone())
        });
        names.dedup();
        Ok(names)
    }

    /// The names in `dir` that lead to a mount.
    fn mounted_in(&self, dir: &Path) -> Vec<String> {
        if self.mounts.is_empty() {
            return Vec::new();
        }
        let Ok(dir) = self.resolve(dir) else {
            return Vec::new();
        };
        let below = self
            .mounts
            .iter()
            .filter_map(|mount| mount.target.strip_prefix(&dir).ok()?.iter().next());
        below
            .map(|name| name.to_string_lossy().into_owned())
            .collect()
    }

    /// Whether this process may read and write `path`, without opening it.
    /// With `for_any_user`, a file that only its owner may write counts as denied.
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

    /// Asks the kernel about a file that exists.
    fn try_access(&self, path: &Path, metadata: &Metadata, for_any_user: bool) -> Access {
        let mode = metadata.mode() & PERMISSION_BITS;
        let wanted = if metadata.is_dir() {
            AccessFlags::W_OK | AccessFlags::X_OK
        } else {
            AccessFlags::W_OK | AccessFlags::R_OK
        };
        let tried = self
            .host_path(path)
            .and_then(|path| Ok(nix::unistd::access(&path, wanted)?));
        if let Err(error) = tried {
            return match error.raw_os_error() {
                Some(libc::EACCES) => Access::Denied { mode },
                Some(libc::EPERM) => Access::Filtered,
                Some(libc::EROFS) => Access::ReadOnly,
                _ => Access::Unknown(Unreadable::io(path, &error)),
            };
        }
        if for_any_user && mode & WRITABLE_BY_GROUP_OR_OTHERS == 0 {
            return Access::Denied { mode };
        }
        if metadata.is_char_device() && self.is_on_nodev_mount(path) {
            return Access::NoDev;
        }
        Access::Granted
    }

    /// `access` does not notice such a mount, and `open` does.
    fn is_on_nodev_mount(&self, path: &Path) -> bool {
        let stats = self.host_path(path).and_then(|path| Ok(statvfs(&path)?));
        stats.is_ok_and(|stats| stats.flags().contains(FsFlags::ST_NODEV))
    }
}

fn names_on_host(dir: PathBuf) -> io::Result<Vec<String>> {
    let entries = fs::read_dir(dir)?.take(MOST_ENTRIES).map_while(Result::ok);
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.collect())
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
        let image = tempfile::tempdir().unwrap();
        let host = tempfile::tempdir().unwrap();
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
