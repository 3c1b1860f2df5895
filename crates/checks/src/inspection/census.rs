//! The step's processes. Only what is cheap is read of each, and none of it takes a process's locks.

use crate::files::read_text;
use protocol::counter;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const MOST_PROCESSES: usize = 2048;
const MOST_CGROUPS: usize = 2048;
const MOST_DESCRIPTORS: usize = 4096;

/// Processes with the same code are one program. A library that is loaded late makes it another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Code {
    pub libraries_kib: u64,
    own_kib: u64,
    has_threads: bool,
}

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub name: String,
    pub code: Code,
    /// The kernel's letter for it.
    state: char,
    /// How often its first thread has gone to sleep.
    pub sleeps: u64,
}

#[derive(Debug, Default)]
pub struct Census {
    pub processes: Vec<Process>,
    /// By which the kernel names the owner of a socket.
    pub cgroup_ids: Vec<u64>,
    pub is_frozen: bool,
    /// Some processes hide from us, or there are too many.
    pub is_partial: bool,
}

pub fn read(path: impl AsRef<Path>) -> Option<String> {
    read_text(File::open(path).ok()?).ok()
}

impl Census {
    pub fn of(cgroup: &Path) -> Self {
        let is_frozen = read(cgroup.join("cgroup.events"))
            .is_some_and(|events| counter(&events, "frozen") == Some(1));
        let (mut census, mut dirs) = (
            Self {
                is_frozen,
                ..Self::default()
            },
            vec![cgroup.to_owned()],
        );
        while let Some(dir) = dirs.pop() {
            let Ok(metadata) = fs::metadata(&dir) else {
                continue;
            };
            census.cgroup_ids.push(metadata.ino());
            for pid in read(dir.join("cgroup.procs"))
                .unwrap_or_default()
                .lines()
                .flat_map(str::parse)
            {
                census.add(pid);
            }
            // Only a directory with subdirectories has more than two links, and listing one is slow.
            if metadata.nlink() > 2 {
                let entries = fs::read_dir(&dir).into_iter().flatten().flatten();
                dirs.extend(
                    entries
                        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                        .map(|entry| entry.path()),
                );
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

    /// Also while a debugger holds a process. One stopped rank, for which the others wait, is a stall.
    pub fn is_suspended(&self) -> bool {
        let has = |states: &str| {
            self.processes
                .iter()
                .any(|process| states.contains(process.state))
        };
        self.is_frozen || has("t") || has("T") && !has("RS")
    }

    pub fn has_one_named(&self, names: &[&str]) -> bool {
        self.processes
            .iter()
            .any(|process| names.contains(&process.name.as_str()))
    }
}

/// `None` for one that has exited.
fn parse_status(pid: u32, status: &str) -> Option<Process> {
    let field = |key: &str| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(key))
            .map(str::trim)
    };
    let number = |key: &str| field(key)?.split(' ').next()?.parse::<u64>().ok();
    Some(Process {
        pid,
        parent: field("PPid:")?.parse().ok()?,
        name: field("Name:")?.into(),
        state: field("State:")?.chars().next()?,
        sleeps: number("voluntary_ctxt_switches:").unwrap_or(0),
        code: Code {
            libraries_kib: number("VmLib:")?,
            own_kib: number("VmExe:")?,
            has_threads: number("Threads:")? > 1,
        },
    })
}

pub fn command_line(pid: u32) -> Option<Vec<OsString>> {
    Some(
        read(format!("/proc/{pid}/cmdline"))?
            .trim_end_matches('\0')
            .split('\0')
            .map(OsString::from)
            .collect(),
    )
}

pub fn socket_inodes(pids: impl Iterator<Item = u32>) -> HashSet<u32> {
    let inode = |file: String| {
        file.strip_prefix("socket:[")?
            .strip_suffix(']')?
            .parse()
            .ok()
    };
    pids.flat_map(open_files).filter_map(inode).collect()
}

/// As the kernel names them: a path, or `socket:[123]`.
pub fn open_files(pid: u32) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten()
        .take(MOST_DESCRIPTORS);
    entries.filter_map(|entry| {
        fs::read_link(entry.path())
            .ok()?
            .into_os_string()
            .into_string()
            .ok()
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
