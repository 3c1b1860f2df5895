//! A .sif or a .sqsh as a file tree, without mounting or unpacking it.

mod compression;
mod sif;
mod span;
mod squashfs;

use checks::files::{Metadata, Packed, Reading, Root, Unreadable, Why};
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use span::{Span, damaged};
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

#[derive(Debug)]
pub struct Image {
    /// Its files are not part of the tree.
    pub has_overlay: bool,
    path: PathBuf,
    reader: Mutex<Reader>,
    fault: OnceLock<Unreadable>,
}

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
        let (span, has_overlay) = file_system(whole).map_err(unreadable)?;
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
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    fn at<T>(
        &self,
        path: &Path,
        read: impl FnOnce(&mut Reader, Cursor, Inode) -> io::Result<T>,
    ) -> io::Result<T> {
        if let Some(fault) = self.fault.get() {
            return Err(io::Error::other(fault.why.to_string()));
        }
        let mut reader = self.reader.lock().unwrap_or_else(PoisonError::into_inner);
        let found = reader
            .find(path)
            .and_then(|at| Ok((at, reader.squashfs.inode(at)?)));
        found
            .and_then(|(at, inode)| read(&mut reader, at, inode))
            .inspect_err(|error| {
                let fault = Unreadable::io(&self.path, error);
                if !fault.is_absent() && fault.why != Why::Errno(libc::EINVAL) {
                    let _ = self.fault.set(fault);
                }
            })
    }
}

fn file_system(whole: Span) -> io::Result<(Span, bool)> {
    let first_bytes = whole.bytes(0, whole.len.min(64))?;
    let why = match &first_bytes[..] {
        bytes if bytes.starts_with(squashfs::MAGIC) => return Ok((whole, false)),
        bytes if sif::is_sif(bytes) => return sif::root_partition(whole),
        [] => "it is empty",
        [b'L', b'U', b'K', b'S', ..] => "it is encrypted. Unpack it, and give that directory",
        _ => "it is neither a SIF nor a squashfs image. Unpack it, and give that directory",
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
            let Inode {
                kind: Kind::Directory(listing),
                size,
                ..
            } = self.squashfs.inode(at)?
            else {
                return Err(Errno::ENOTDIR.into());
            };
            self.directories
                .insert(at, self.squashfs.entries(listing, size)?);
        }
        Ok(&self.directories[&at])
    }

    fn find(&mut self, path: &Path) -> io::Result<Cursor> {
        let mut names = path.iter().filter(|name| *name != "/");
        names.try_fold(self.squashfs.root, |at, name| {
            Ok(*self.directory(at)?.get(name).ok_or(Errno::ENOENT)?)
        })
    }
}

impl Packed for Image {
    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.at(path, |_, _, inode| {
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
        self.at(path, |reader, _, inode| match inode.kind {
            Kind::Link(target) => Ok(reader.squashfs.link_target(target, inode.size)?.into()),
            _ => Err(Errno::EINVAL.into()),
        })
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        self.at(path, |reader, at, _| {
            Ok(reader
                .directory(at)?
                .keys()
                .filter_map(|name| Some(name.to_str()?.into()))
                .collect())
        })
    }

    /// Two opens of one file share their position, so read each to its end or by offsets.
    fn open(&self, path: &Path) -> io::Result<File> {
        self.at(path, |reader, at, inode| {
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
