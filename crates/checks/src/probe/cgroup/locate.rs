//! Finds this process's place in each cgroup hierarchy.

use super::limits::Controller;
use crate::files::{Attributes, Reading, Root, Unreadable};
use std::path::Path;
use sys::Dir;

const MEMBERSHIP: &str = "/proc/self/cgroup";
const MOUNT: &str = "/sys/fs/cgroup";
const DEEPEST: usize = 64;

/// A cgroup in one mounted hierarchy.
#[derive(Debug)]
pub struct Location {
    pub mount: Attributes,
    /// The path below the mount, with a leading slash.
    pub path: String,
}

impl Location {
    fn new(mount: Attributes, path: &str) -> Self {
        // Without a cgroup namespace, a container sees the host's path but has its own cgroup mounted.
        let reachable = !path.split('/').any(|part| part == "..") && mount.dir.subdir(path).is_ok();
        Self {
            mount,
            path: if reachable { path.into() } else { "/".into() },
        }
    }

    /// A cgroup below a mount that another process has opened.
    pub fn below(mount: Dir, path: String) -> Self {
        Self {
            mount: Attributes::of(mount, MOUNT.into()),
            path,
        }
    }

    /// The cgroup and each of its ancestors, innermost first.
    pub fn levels(&self) -> impl Iterator<Item = Reading<(&str, Attributes)>> {
        let paths = Path::new(&self.path)
            .ancestors()
            .take(DEEPEST)
            .filter_map(Path::to_str);
        paths.map(|path| Ok((path, self.mount.subdir(path)?)))
    }
}

/// This process's cgroup on v2, and for each controller of v1.
#[derive(Debug, Default)]
pub struct Hierarchies {
    pub unified: Option<Location>,
    pub memory: Option<Location>,
    pub cpu: Option<Location>,
    pub pids: Option<Location>,
    /// Controllers of v1 that are not mounted where they usually are.
    pub unreadable: Vec<(Controller, Unreadable)>,
}

/// Finds the cgroups that /proc/self/cgroup names.
pub fn locate(root: &Root) -> Reading<Hierarchies> {
    let membership = root.read(MEMBERSHIP);
    let is_unified = root.exists(format!("{MOUNT}/cgroup.controllers"));
    let membership = match membership {
        Err(error) if error.is_absent() && is_unified => "0::/".into(),
        other => other?,
    };
    let entries: Vec<_> = membership
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'))
        .collect();
    if entries.is_empty() {
        return Err(Unreadable::malformed(MEMBERSHIP, &membership));
    }
    let mut found = Hierarchies::default();
    for (controllers, path) in entries {
        if controllers.is_empty() && (is_unified || membership.lines().count() == 1) {
            found.unified = Some(Location::new(root.attributes(MOUNT)?, path));
        }
        for (name, controller, slot) in [
            ("memory", Controller::Memory, &mut found.memory),
            ("cpu", Controller::Cpu, &mut found.cpu),
            ("pids", Controller::Pids, &mut found.pids),
        ] {
            if !controllers.split(',').any(|listed| listed == name) {
                continue;
            }
            let mount = root.attributes(format!("{MOUNT}/{controllers}"));
            match mount.or_else(|_| root.attributes(format!("{MOUNT}/{name}"))) {
                Ok(mount) => *slot = Some(Location::new(mount, path)),
                Err(error) => found.unreadable.push((controller, error)),
            }
        }
    }
    Ok(found)
}
