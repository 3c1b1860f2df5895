//! The step's processes. Only what is cheap is read of each, and none of it takes a process's locks.

use crate::files::read_text;
use protocol::counter;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MOST_PROCESSES: usize = 2048;
const MOST_CGROUPS: usize = 2048;
const MOST_DESCRIPTORS: usize = 4096;

// These are the kernel's letters for the states of a process.
const RUNNING: char = 'R';
const SLEEPING: char = 'S';
const STOPPED: char = 'T';
const HELD_BY_A_DEBUGGER: char = 't';

/// Processes with the same code are one program. A library that is loaded late makes it another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Code {
    pub libraries_kib: u64,
    own_kib: u64,
    has_threads: bool,
}

/// One process of the step, as its status file in /proc shows it.
#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub name: String,
    pub code: Code,
    pub threads: usize,
    /// The kernel's letter for its state.
    state: char,
    /// How often its first thread has gone to sleep.
    pub sleeps: u64,
}

impl Process {
    /// Whether its first thread is on a CPU or waits for one.
    pub fn is_runnable(&self) -> bool {
        self.state == RUNNING
    }
}

/// All the processes in a step's cgroup and below it.
#[derive(Debug, Default)]
pub struct Census {
    pub processes: Vec<Process>,
    /// The kernel names the owner of a socket by one of these.
    pub cgroup_ids: Vec<u64>,
    pub is_frozen: bool,
    /// Some processes hide from us, or there are too many.
    pub is_partial: bool,
}

/// Reads a small text file, if that is possible.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    read_text(File::open(path).ok()?).ok()
}

impl Census {
    pub fn of(cgroup: &Path) -> Self {
        let mut census = Self {
            is_frozen: is_frozen(cgroup),
            ..Self::default()
        };
        let mut dirs = vec![cgroup.to_owned()];
        while let Some(dir) = dirs.pop() {
            let Ok(metadata) = fs::metadata(&dir) else {
                continue;
            };
            census.cgroup_ids.push(metadata.ino());
            let pids = read(dir.join("cgroup.procs")).unwrap_or_default();
            for pid in pids.lines().flat_map(str::parse) {
                census.add(pid);
            }
            // Only a directory with subdirectories has more than two links, and listing one is slow.
            if metadata.nlink() > 2 {
                dirs.extend(subdirectories(&dir));
            }
            if census.cgroup_ids.len() >= MOST_CGROUPS {
                census.is_partial = true;
                break;
            }
        }
        census.processes.sort_by_key(|process| process.pid);
        census
    }

    fn add(&mut self, pid: u32) {
        if self.processes.len() >= MOST_PROCESSES {
            self.is_partial = true;
        } else if let Some(status) = read(format!("/proc/{pid}/status")) {
            self.processes.extend(parse_status(pid, &status));
        }
    }

    /// Whether the step is frozen, is stopped as a whole, or has a process that a debugger holds.
    /// One stopped rank, for which the others wait, is a stall instead.
    pub fn is_suspended(&self) -> bool {
        if self.is_frozen || self.has_one_in_state(HELD_BY_A_DEBUGGER) {
            return true;
        }
        self.has_one_in_state(STOPPED)
            && !self.has_one_in_state(RUNNING)
            && !self.has_one_in_state(SLEEPING)
    }

    fn has_one_in_state(&self, state: char) -> bool {
        self.processes.iter().any(|process| process.state == state)
    }

    pub fn has_one_named(&self, names: &[&str]) -> bool {
        self.processes
            .iter()
            .any(|process| names.contains(&process.name.as_str()))
    }
}

fn is_frozen(cgroup: &Path) -> bool {
    let Some(events) = read(cgroup.join("cgroup.events")) else {
        return false;
    };
    counter(&events, "frozen") == Some(1)
}

fn subdirectories(dir: &Path) -> impl Iterator<Item = PathBuf> {
    entries_of(dir)
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

/// Lists a directory, and leaves out whatever cannot be read.
pub(super) fn entries_of(dir: impl AsRef<Path>) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

/// Returns `None` for a process that has exited.
fn parse_status(pid: u32, status: &str) -> Option<Process> {
    let field = |key: &str| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(key))
            .map(str::trim)
    };
    let number = |key: &str| field(key)?.split(' ').next()?.parse::<u64>().ok();
    let threads = number("Threads:")? as usize;
    Some(Process {
        pid,
        parent: field("PPid:")?.parse().ok()?,
        name: field("Name:")?.into(),
        threads,
        state: field("State:")?.chars().next()?,
        sleeps: number("voluntary_ctxt_switches:").unwrap_or(0),
        code: Code {
            libraries_kib: number("VmLib:")?,
            own_kib: number("VmExe:")?,
            has_threads: threads > 1,
        },
    })
}

pub fn command_line(pid: u32) -> Option<Vec<OsString>> {
    let text = read(format!("/proc/{pid}/cmdline"))?;
    let words = text.trim_end_matches('\0').split('\0');
    Some(words.map(OsString::from).collect())
}

/// The inodes of all the sockets that these processes have open.
pub fn socket_inodes(pids: impl Iterator<Item = u32>) -> HashSet<u32> {
    pids.flat_map(open_files)
        .filter_map(|file| socket_inode(&file))
        .collect()
}

fn socket_inode(file: &str) -> Option<u32> {
    let number = file.strip_prefix("socket:[")?.strip_suffix(']')?;
    number.parse().ok()
}

/// The open files of a process, as the kernel names them: a path, or `socket:[123]`.
pub fn open_files(pid: u32) -> impl Iterator<Item = String> {
    let descriptors = entries_of(format!("/proc/{pid}/fd")).take(MOST_DESCRIPTORS);
    descriptors.filter_map(|descriptor| {
        let target = fs::read_link(descriptor.path()).ok()?;
        target.into_os_string().into_string().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_suspended_if_all_are_stopped_or_one_is_debugged() {
        let is_suspended = |states: &str| {
            let status = |state| {
                format!(
                    "Name: a\nState: {state} (x)\nPPid: 1\nVmLib: 1 kB\nVmExe: 1 kB\nThreads: 1"
                )
            };
            let processes = states
                .chars()
                .map(|state| parse_status(9, &status(state)).unwrap())
                .collect();
            Census {
                processes,
                ..Census::default()
            }
            .is_suspended()
        };
        assert_eq!(
            ["TT", "TD", "tR", "TR", "TS", "RS"].map(is_suspended),
            [true, true, true, false, false, false]
        );
    }
}
