//! A file tree as a process would see it: this machine, a saved tree, or an image with binds.
//! Symbolic links never lead out of it.

use crate::finding::text::excerpt;
use crate::sys::Dir;
use nix::errno::Errno;
use nix::unistd::AccessFlags;
use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

const LARGEST_TEXT: usize = 1 << 20;
const MOST_LINKS: u32 = 40;
const MOST_ENTRIES: usize = 1 << 16;

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot read {}: {why}", excerpt(&.path.to_string_lossy()))]
pub struct Unreadable {
    pub path: PathBuf,
    pub why: String,
    pub absent: bool,
}

pub type Reading<T> = Result<T, Unreadable>;

impl Unreadable {
    pub fn new(path: impl Into<PathBuf>, why: impl Into<String>) -> Self {
        Self { path: path.into(), why: why.into(), absent: false }
    }

    pub fn io(path: impl Into<PathBuf>, error: &io::Error) -> Self {
        let why = error
            .raw_os_error()
            .map_or_else(|| error.to_string(), |code| Errno::from_raw(code).desc().into());
        let absent = matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory);
        Self { path: path.into(), why, absent }
    }

    pub fn malformed(path: impl Into<PathBuf>, content: &str) -> Self {
        match content.trim() {
            "" => Self::new(path, "it is empty"),
            content => Self::new(path, format!("unexpected content '{}'", excerpt(content))),
        }
    }
}

/// Turns "there is no such file" into `None`.
pub fn optional<T>(reading: Reading<T>) -> Reading<Option<T>> {
    match reading {
        Err(error) if error.absent => Ok(None),
        other => other.map(Some),
    }
}

/// The whole of a small text file.
pub fn read_text(mut file: impl Read) -> io::Result<String> {
    let (mut bytes, mut chunk) = (Vec::new(), [0; 4096]);
    loop {
        match file.read(&mut chunk)? {
            0 => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
            _ if bytes.len() >= LARGEST_TEXT => return Err(io::Error::other("it is larger than 1 MiB")),
            length => bytes.extend_from_slice(&chunk[..length]),
        }
    }
}

/// An open directory of the kernel's one-value files, which knows its path for messages.
#[derive(Debug)]
pub struct Attributes {
    pub dir: Dir,
    pub path: PathBuf,
}

impl Attributes {
    pub fn subdir(&self, name: &str) -> Reading<Self> {
        let path = self.path.join(name.trim_start_matches('/'));
        match self.dir.subdir(name) {
            Ok(dir) => Ok(Self { dir, path }),
            Err(error) => Err(Unreadable::io(path, &error)),
        }
    }

    pub fn parse<T>(&self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Reading<T> {
        match self.dir.file(name).and_then(read_text) {
            Ok(text) => parse(text.trim()).ok_or_else(|| Unreadable::malformed(self.path.join(name), &text)),
            Err(error) => Err(Unreadable::io(self.path.join(name), &error)),
        }
    }

    pub fn text(&self, name: &str) -> Reading<String> {
        self.parse(name, |text| (!text.is_empty()).then(|| text.to_owned()))
    }

    pub fn number(&self, name: &str) -> Reading<u64> {
        self.parse(name, |text| text.parse().ok())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Access {
    Granted,
    Missing,
    Denied {
        mode: u32,
    },
    /// By the device cgroup, whatever the mode.
    Filtered,
    ReadOnly,
    Unknown(String),
}

#[derive(Clone, Debug, Default)]
pub struct Root {
    /// `None` for this process's own tree.
    base: Option<PathBuf>,
    /// Path inside, and the path outside that is mounted there; `None` for an empty mount.
    mounts: Vec<(PathBuf, Option<PathBuf>)>,
    resolved_dirs: RefCell<HashMap<PathBuf, PathBuf>>,
}

impl Root {
    pub fn host() -> Self {
        Self::default()
    }

    pub fn at(base: &Path) -> io::Result<Self> {
        let base = fs::canonicalize(base)?;
        Dir::open(&base)?;
        Ok(Self { base: (base != Path::new("/")).then_some(base), ..Self::default() })
    }

    pub fn is_host(&self) -> bool {
        self.base.is_none() && self.mounts.is_empty()
    }

    /// Whether /proc and /sys are the running kernel's, so that system calls tell the same story.
    pub fn is_live(&self) -> bool {
        self.outside(Path::new("/proc")).as_deref() == Some(Path::new("/proc"))
    }

    /// Lays `source`, a path of the host, or else an empty directory, over `target`.
    pub fn mount(&mut self, target: &Path, source: Option<&Path>) {
        let source = source.map(|source| fs::canonicalize(source).unwrap_or(source.into()));
        let target = self.walk(PathBuf::from("/"), target, &mut 0).unwrap_or(target.into());
        self.mounts.push((target, source));
        self.resolved_dirs.get_mut().clear();
    }

    /// Where a path without links lies on the host. A later mount covers an earlier one.
    fn outside(&self, inside: &Path) -> Option<PathBuf> {
        let below =
            |top: &Path, rest: &Path| rest.components().fold(top.to_owned(), |path, part| path.join(part));
        for (target, source) in self.mounts.iter().rev() {
            if let Ok(rest) = inside.strip_prefix(target) {
                return source.as_deref().map(|source| below(source, rest));
            }
        }
        Some(match &self.base {
            Some(base) => base.join(inside.strip_prefix("/").unwrap_or(inside)),
            None => inside.into(),
        })
    }

    /// Follows links from `at` on. What does not exist is kept as it is written.
    fn walk(&self, mut at: PathBuf, path: &Path, links: &mut u32) -> io::Result<PathBuf> {
        for part in path.components() {
            match part {
                Component::RootDir => at = "/".into(),
                Component::ParentDir => drop(at.pop()),
                Component::Normal(name) => {
                    at.push(name);
                    if let Some(Ok(target)) = self.outside(&at).map(fs::read_link) {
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
        self.resolved_dirs.borrow_mut().entry(parent.into()).or_insert_with(|| dir.clone());
        self.walk(dir, name.as_ref(), &mut 0)
    }

    pub fn host_path(&self, path: &Path) -> io::Result<PathBuf> {
        if self.is_host() {
            return Ok(path.into());
        }
        self.outside(&self.resolve(path)?).ok_or(Errno::ENOENT.into())
    }

    fn with<T>(&self, path: &Path, action: impl FnOnce(PathBuf) -> io::Result<T>) -> Reading<T> {
        self.host_path(path).and_then(action).map_err(|error| Unreadable::io(path, &error))
    }

    pub fn metadata(&self, path: impl AsRef<Path>) -> Reading<Metadata> {
        self.with(path.as_ref(), fs::metadata)
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(path).is_ok()
    }

    /// Opens a regular file, and nothing else: opening a device or a FIFO can hang.
    pub fn open(&self, path: impl AsRef<Path>) -> Reading<(File, Metadata)> {
        self.with(path.as_ref(), |path| {
            let metadata = fs::metadata(&path)?;
            if !metadata.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            let file =
                File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
            Ok((file, metadata))
        })
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Reading<String> {
        read_text(self.open(&path)?.0).map_err(|error| Unreadable::io(path.as_ref(), &error))
    }

    pub fn attributes(&self, path: impl AsRef<Path>) -> Reading<Attributes> {
        let path = path.as_ref();
        Ok(Attributes { dir: self.with(path, |path| Dir::open(&path))?, path: path.into() })
    }

    pub fn link_target(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let path = path.as_ref();
        fs::read_link(self.host_path(path.parent()?).ok()?.join(path.file_name()?)).ok()
    }

    /// Names in the order in which people count: `mlx5_2` before `mlx5_10`.
    pub fn list(&self, path: impl AsRef<Path>) -> Reading<Vec<String>> {
        let path = path.as_ref();
        let mut names = self.mounted_in(path);
        let listed = self.with(path, |path| {
            let entries = fs::read_dir(path)?.take(MOST_ENTRIES).map_while(Result::ok);
            names.extend(entries.filter_map(|entry| entry.file_name().into_string().ok()));
            Ok(())
        });
        if names.is_empty() {
            listed?;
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
        let below =
            self.mounts.iter().filter_map(|(target, _)| target.strip_prefix(&dir).ok()?.iter().next());
        below.map(|name| name.to_string_lossy().into_owned()).collect()
    }

    /// Whether this process may read and write `path`, without opening it.
    pub fn access(&self, path: impl AsRef<Path>, for_any_user: bool) -> Access {
        let found = self.with(path.as_ref(), |path| Ok((fs::metadata(&path)?, path)));
        let (metadata, path) = match found {
            Ok(found) => found,
            Err(error) if error.absent => return Access::Missing,
            Err(error) if error.why == Errno::EACCES.desc() => return Access::Denied { mode: 0 },
            Err(error) => return Access::Unknown(error.to_string()),
        };
        let mode = metadata.mode() & 0o7777;
        let second = if metadata.is_dir() { AccessFlags::X_OK } else { AccessFlags::R_OK };
        match nix::unistd::access(&path, AccessFlags::W_OK | second) {
            Ok(()) if for_any_user && mode & 0o022 == 0 => Access::Denied { mode },
            Ok(()) => Access::Granted,
            Err(Errno::EACCES) => Access::Denied { mode },
            Err(Errno::EPERM) => Access::Filtered,
            Err(Errno::EROFS) => Access::ReadOnly,
            Err(errno) => Access::Unknown(Unreadable::io(path, &errno.into()).to_string()),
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
        File::create(tree.path().join("huge")).unwrap().set_len(1 << 40).unwrap();
        let root = Root::at(tree.path()).unwrap();
        for (name, why) in
            [("/loop", "symbolic links"), ("/fifo", "not a regular file"), ("/huge", "larger than")]
        {
            let error = root.read(name).unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(why), "{error}");
        }
    }

    #[test]
    fn a_mount_appears_even_where_the_image_has_no_directory() {
        let (image, host) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(host.path().join("rxe.driver"), "driver rxe").unwrap();
        let mut root = Root::at(image.path()).unwrap();
        root.mount("/etc/verbs/rxe.driver".as_ref(), Some(&host.path().join("rxe.driver")));
        assert_eq!(root.list("/etc/verbs").unwrap(), ["rxe.driver"]);
        assert_eq!(root.read("/etc/verbs/rxe.driver").unwrap(), "driver rxe");
    }
}
