//! A .sif or a .sqsh as a file tree, without mounting or unpacking it.

mod compression;
mod layout;
mod sif;
mod span;
mod squashfs;

use checks::files::{Metadata, Packed, Reading, Root, Unreadable, Why};
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use span::{FileSystem, Span, damaged};
use squashfs::{Cursor, Inode, Kind, Squashfs};
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

/// Files are copied into memory when they are opened.
const MOST_COPIED: u64 = 2 << 30;
/// No real device has this number, so no file of the host is taken for one of the image.
const DEVICE: u64 = u64::MAX;
/// This many bytes at the start of a file are enough to tell its format.
const TELLING_BYTES: u64 = 64;

/// An open image file. `Root::packed` makes a file tree of it.
#[derive(Debug)]
pub struct Image {
    /// An overlay's files are not part of the tree.
    pub has_overlay: bool,
    path: PathBuf,
    reader: Mutex<Reader>,
    /// This keeps the first sign of damage. Every later read fails with it.
    fault: OnceLock<Unreadable>,
}

/// The file system, with the directories and files that were read so far.
#[derive(Debug)]
struct Reader {
    squashfs: Squashfs,
    directories: HashMap<Cursor, BTreeMap<OsString, Cursor>>,
    copies: HashMap<Cursor, File>,
    copied: u64,
}

impl Image {
    pub fn open(path: &Path) -> Reading<Self> {
        let (file, metadata) = Root::host().open(path)?;
        let unreadable = |error| Unreadable::io(path, &error);
        let whole = Span {
            file,
            start: 0,
            len: metadata.size(),
        };
        let FileSystem { span, has_overlay } = file_system(whole).map_err(unreadable)?;
        let reader = Mutex::new(Reader::new(span).map_err(unreadable)?);
        Ok(Self {
            has_overlay,
            path: path.into(),
            reader,
            fault: OnceLock::new(),
        })
    }

    /// Ask this last. To those who search the tree, a damaged file looks like a missing one.
    pub fn was_readable(&self) -> Reading<()> {
        match self.fault.get() {
            Some(fault) => Err(fault.clone()),
            None => Ok(()),
        }
    }

    /// Finds the inode at `path`, and hands it to `read`.
    fn with_inode<T>(
        &self,
        path: &Path,
        read: impl FnOnce(&mut Reader, Cursor, Inode) -> io::Result<T>,
    ) -> io::Result<T> {
        if let Some(fault) = self.fault.get() {
            return Err(io::Error::other(fault.why.to_string()));
        }
        let mut reader = self.reader.lock().unwrap_or_else(PoisonError::into_inner);
        let result = reader.find(path).and_then(|at| {
            let inode = reader.squashfs.inode(at)?;
            read(&mut reader, at, inode)
        });
        if let Err(error) = &result {
            self.remember_damage(error);
        }
        result
    }

    /// A file that is missing, or of another type than the caller expects, is no damage.
    fn remember_damage(&self, error: &io::Error) {
        let fault = Unreadable::io(&self.path, error);
        if !fault.is_absent() && fault.why != Why::Errno(libc::EINVAL) {
            let _ = self.fault.set(fault);
        }
    }
}

fn file_system(whole: Span) -> io::Result<FileSystem> {
    let first_bytes = whole.bytes(0, whole.len.min(TELLING_BYTES))?;
    if first_bytes.starts_with(squashfs::MAGIC) {
        return Ok(FileSystem {
            span: whole,
            has_overlay: false,
        });
    }
    if sif::is_sif(&first_bytes) {
        return sif::root_partition(whole);
    }
    let why = if first_bytes.is_empty() {
        "it is empty"
    } else if first_bytes.starts_with(b"LUKS") {
        "it is encrypted. Unpack it, and give that directory"
    } else {
        "it is neither a SIF nor a squashfs image. Unpack it, and give that directory"
    };
    Err(io::Error::other(why))
}

impl Reader {
    fn new(span: Span) -> io::Result<Self> {
        let mut squashfs = Squashfs::open(span)?;
        if !matches!(squashfs.inode(squashfs.root)?.kind, Kind::Directory(_)) {
            return Err(damaged("its root is not a directory"));
        }
        Ok(Self {
            squashfs,
            directories: HashMap::new(),
            copies: HashMap::new(),
            copied: 0,
        })
    }

    fn directory(&mut self, at: Cursor) -> io::Result<&BTreeMap<OsString, Cursor>> {
        if !self.directories.contains_key(&at) {
            let inode = self.squashfs.inode(at)?;
            let Kind::Directory(listing) = inode.kind else {
                return Err(Errno::ENOTDIR.into());
            };
            let entries = self.squashfs.entries(listing, inode.size)?;
            self.directories.insert(at, entries);
        }
        Ok(&self.directories[&at])
    }

    fn find(&mut self, path: &Path) -> io::Result<Cursor> {
        let mut at = self.squashfs.root;
        for name in path.iter().filter(|name| *name != "/") {
            at = *self.directory(at)?.get(name).ok_or(Errno::ENOENT)?;
        }
        Ok(at)
    }
}

impl Packed for Image {
    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.with_inode(path, |_, _, inode| {
            let kind = match inode.kind {
                Kind::Directory(_) => libc::S_IFDIR,
                Kind::File(_) => libc::S_IFREG,
                Kind::Link(_) => libc::S_IFLNK,
                // No device works from inside an image.
                Kind::Special => 0,
            };
            Ok(Metadata {
                mode: kind | inode.permissions,
                len: inode.size,
                dev: DEVICE,
                ino: inode.number,
            })
        })
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        self.with_inode(path, |reader, _, inode| match inode.kind {
            Kind::Link(target) => Ok(reader.squashfs.link_target(target, inode.size)?.into()),
            _ => Err(Errno::EINVAL.into()),
        })
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        self.with_inode(path, |reader, at, _| {
            let names = reader.directory(at)?.keys();
            Ok(names
                .filter_map(|name| name.to_str())
                .map(String::from)
                .collect())
        })
    }

    /// Two opens of one file share their position, so read each to its end or by offsets.
    fn open(&self, path: &Path) -> io::Result<File> {
        self.with_inode(path, |reader, at, inode| {
            let Kind::File(extent) = &inode.kind else {
                return Err(Errno::EINVAL.into());
            };
            if !reader.copies.contains_key(&at) {
                reader.copied = reader.copied.saturating_add(inode.size);
                if reader.copied > MOST_COPIED {
                    return Err(io::Error::other(format!(
                        "with {path:?}, the files to read are larger than the limit of {} GiB. \
                         Unpack the image, and give that directory",
                        MOST_COPIED >> 30
                    )));
                }
                let copy = File::from(memfd_create(c"image", MFdFlags::MFD_CLOEXEC)?);
                reader.squashfs.copy(extent, inode.size, &copy)?;
                reader.copies.insert(at, copy);
            }
            let mut file = reader.copies[&at].try_clone()?;
            file.rewind()?;
            Ok(file)
        })
    }
}
