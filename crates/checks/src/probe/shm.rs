//! /dev/shm, and logind's habit of emptying it.

use super::file_owners;
use crate::files::{Access, Reading, Root, Unreadable, Why, optional};
use nix::sys::statvfs::{FsFlags, Statvfs, statvfs};
use protocol::finding::{GIB, Limit};
use protocol::probe::InUse;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

pub const PATH: &str = "/dev/shm";
/// With more than this free, only a stated need can make it too small.
pub const ROOMY: u64 = 2 * GIB;

/// The state of /dev/shm.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shm {
    pub access: Access,
    pub size: Limit,
    pub free: Limit,
    /// This is `None` if the file system does not count them.
    pub free_inodes: Option<u64>,
}

impl Shm {
    pub fn empty(size: Limit, access: Access) -> Self {
        Self {
            access,
            size,
            free: size,
            free_inodes: None,
        }
    }

    /// Whether files take room that a job may miss.
    pub fn is_short_of(&self, need: Option<u64>) -> bool {
        if self.free_inodes == Some(0) {
            return true;
        }
        self.free < self.size && self.free <= Limit::Bytes(need.unwrap_or(ROOMY))
    }

    #[allow(clippy::useless_conversion, reason = "the types differ by platform")]
    pub fn from_statvfs(stats: &Statvfs, access: Access) -> Self {
        let bytes = |blocks: u64| match stats.blocks() {
            0 => Limit::Unlimited,
            _ => Limit::Bytes(blocks.saturating_mul(stats.fragment_size().into())),
        };
        Self {
            access: if stats.flags().contains(FsFlags::ST_RDONLY) {
                Access::ReadOnly
            } else {
                access
            },
            size: bytes(stats.blocks().into()),
            free: bytes(stats.blocks_available().into()),
            free_inodes: match stats.files() {
                0 => None,
                _ => Some(stats.files_available().into()),
            },
        }
    }
}

/// Reads /dev/shm, with the room that it had before the step's tasks started. Returns `None` if there is none.
pub fn read(root: &Root, for_any_user: bool, before: &InUse) -> Reading<Option<Shm>> {
    let Some(directory) = optional(root.metadata(PATH))?.filter(|metadata| metadata.is_dir())
    else {
        return Ok(None);
    };
    let access = root.access(PATH, for_any_user);
    // In a saved tree the directory lies on some other file system.
    if !root.is_live()
        && let Some(shm) = from_mount_table(root, &access)
    {
        return Ok(Some(shm));
    }
    let stats = root
        .host_path(PATH.as_ref())
        .and_then(|path| Ok(statvfs(&path)?))
        .map_err(|error| Unreadable::io(PATH, &error))?;
    let mut shm = Shm::from_statvfs(&stats, access);
    if let Some(room) = before.room_on(directory.dev()) {
        if shm.size != Limit::Unlimited {
            shm.free = Limit::Bytes(room.bytes);
        }
        if shm.free_inodes.is_some() {
            shm.free_inodes = Some(room.inodes);
        }
    }
    Ok(Some(shm))
}

/// Returns a lower bound for the size of the files in /dev/shm that belong to other users.
pub fn bytes_of_other_users(root: &Root) -> u64 {
    if !root.is_host() {
        return 0;
    }
    file_owners::count(PATH).other_users
}

fn from_mount_table(root: &Root, access: &Access) -> Option<Shm> {
    let tables = ["/proc/self/mountinfo", "/proc/self/mounts", "/proc/mounts"];
    let table = tables.iter().find_map(|path| root.read(path).ok())?;
    let line = table
        .lines()
        .rfind(|line| line.split(' ').any(|field| field == PATH))?;
    from_mount_options(line.split([' ', ',']), access.clone())
}

/// An empty /dev/shm with these options. Returns `None` if they give no size in bytes.
pub fn from_mount_options<'a>(
    options: impl Iterator<Item = &'a str> + Clone,
    access: Access,
) -> Option<Shm> {
    let size = options
        .clone()
        .find_map(|option| option.strip_prefix("size="))?;
    let size = match size.parse() {
        Ok(bytes) => Limit::Bytes(bytes),
        Err(_) => protocol::policy::parse_size(size).ok()?,
    };
    let size = if size == Limit::Bytes(0) {
        Limit::Unlimited
    } else {
        size
    };
    let read_only = options.into_iter().any(|option| option == "ro");
    Some(Shm::empty(
        size,
        if read_only { Access::ReadOnly } else { access },
    ))
}

/// Writes to a file that has no name, so that nothing is left however this process ends.
/// A failure comes with the number of bytes that did fit.
pub fn try_writing(bytes: u64) -> Result<(), (u64, Why)> {
    let mut file = File::options()
        .write(true)
        .custom_flags(libc::O_TMPFILE)
        .open(PATH)
        .map_err(|error| (0, Why::from(&error)))?;
    if let Err(error) = io::copy(&mut io::repeat(1).take(bytes), &mut file) {
        let written = file.metadata().map_or(0, |metadata| metadata.len());
        return Err((written, Why::from(&error)));
    }
    Ok(())
}

/// Whether logind runs, and deletes a user's files in /dev/shm when their last session ends.
pub fn logind_removes_ipc(root: &Root) -> bool {
    // Installing systemd leaves the first in a container's image. Only a running systemd makes the second.
    if !root.exists("/run/systemd/seats") || !root.exists("/run/systemd/system") {
        return false;
    }
    // Distributions differ in their default, and show it in a commented line.
    let mut default = true;
    let mut chosen = None;
    for text in logind_configuration(root) {
        for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
            match (key.trim(), protocol::policy::parse_switch(value)) {
                ("#RemoveIPC", Ok(value)) => default = value,
                ("RemoveIPC", Ok(value)) => chosen = Some(value),
                _ => {}
            }
        }
    }
    chosen.unwrap_or(default)
}

/// The texts of logind's main file and of its drop-ins, in the order in which they apply.
fn logind_configuration(root: &Root) -> Vec<String> {
    let dirs = [
        "/usr/lib/systemd",
        "/usr/local/lib/systemd",
        "/run/systemd",
        "/etc/systemd",
    ];
    // Drop-ins apply in the order of their names; of two with one name, the later directory's.
    let mut drop_ins = BTreeMap::new();
    for dir in dirs {
        let names = root
            .list(format!("{dir}/logind.conf.d"))
            .unwrap_or_default();
        for name in names.into_iter().filter(|name| name.ends_with(".conf")) {
            drop_ins.insert(name.clone(), format!("{dir}/logind.conf.d/{name}"));
        }
    }
    let main = dirs
        .iter()
        .rev()
        .find_map(|dir| root.read(format!("{dir}/logind.conf")).ok());
    let mut texts = Vec::new();
    texts.extend(main);
    texts.extend(drop_ins.values().filter_map(|path| root.read(path).ok()));
    texts
}
