//! An open directory of kernel files, which stays within reach after a change of root.

use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::Mode;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

const DIRECTORY: OFlag = OFlag::O_PATH
    .union(OFlag::O_DIRECTORY)
    .union(OFlag::O_CLOEXEC);

#[derive(Debug)]
pub struct Dir(OwnedFd);

impl Dir {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(open(path, DIRECTORY, Mode::empty())?))
    }

    /// `path` is relative, whether or not it starts with a slash.
    pub fn subdir(&self, path: &str) -> io::Result<Self> {
        let relative = match path.trim_start_matches('/') {
            "" => ".",
            relative => relative,
        };
        Ok(Self(openat(self, relative, DIRECTORY, Mode::empty())?))
    }

    pub fn file(&self, name: &str) -> io::Result<File> {
        self.file_with(name, OFlag::O_RDONLY)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        io::read_to_string(self.file(name).ok()?).ok()
    }

    pub fn file_with(&self, name: &str, access: OFlag) -> io::Result<File> {
        let flags =
            access | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        Ok(openat(self, name, flags, Mode::empty())?.into())
    }

    pub fn subdir_names(&self) -> io::Result<Vec<String>> {
        let flags = OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let mut listing = nix::dir::Dir::openat(self, ".", flags, Mode::empty())?;
        let entries = listing.iter().map_while(Result::ok);
        let mut names: Vec<_> = entries
            .filter(|entry| entry.file_type() == Some(nix::dir::Type::Directory))
            .filter_map(|entry| entry.file_name().to_str().ok().map(String::from))
            .filter(|name| name != "." && name != "..")
            .collect();
        names.sort_unstable();
        Ok(names)
    }
}

impl From<OwnedFd> for Dir {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
