//! What a `Root` needs of a file tree that is packed into one file.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

/// A packed file tree. Paths are absolute, and have no link before their last name.
pub trait Packed: std::fmt::Debug + Send + Sync {
    fn metadata(&self, path: &Path) -> io::Result<Metadata>;
    fn read_link(&self, path: &Path) -> io::Result<PathBuf>;
    fn list(&self, path: &Path) -> io::Result<Vec<String>>;
    fn open(&self, path: &Path) -> io::Result<File>;
}

/// A file's metadata. The type in std cannot be made for a packed file.
#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub mode: u32,
    pub len: u64,
    pub dev: u64,
    pub ino: u64,
}

impl Metadata {
    /// This avoids std's call, which also asks for the time of birth. Some builds of squashfuse, which Apptainer
    /// runs images from, never answer that.
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        let stat = nix::sys::stat::stat(path)?;
        Ok(Self {
            mode: stat.st_mode,
            len: stat.st_size as u64,
            dev: stat.st_dev,
            ino: stat.st_ino,
        })
    }

    pub fn is_file(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFREG
    }

    pub fn is_dir(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }

    pub fn is_char_device(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFCHR
    }

    pub fn mode(&self) -> u32 {
        self.mode
    }

    pub fn size(&self) -> u64 {
        self.len
    }

    pub fn dev(&self) -> u64 {
        self.dev
    }

    pub fn ino(&self) -> u64 {
        self.ino
    }
}
