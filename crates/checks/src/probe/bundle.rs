//! The OCI bundle of `srun --container`, which the runtime enters only after our hook.

use super::shm::{self, Shm};
use crate::files::{Access, Reading, Root, Unreadable};
use protocol::finding::Limit;
use serde_json::Value;
use std::path::{Path, PathBuf};

const MOST_MOUNTS: usize = 1024;
const MOST_DEVICES: usize = 1024;

/// What the container will look like from inside, according to its `config.json`.
#[derive(Debug)]
pub struct Bundle {
    pub root: Root,
    /// This is `None` if the container gets the host's /dev/shm, or none at all.
    pub shm: Option<Shm>,
    /// The soft and the hard limit, if the bundle sets them.
    pub memlock: Option<(Limit, Limit)>,
    pub has_own_network: bool,
}

pub fn read(dir: &Path) -> Reading<Bundle> {
    let file = dir.join("config.json");
    let text = Root::host().read(&file)?;
    let config: Value =
        serde_json::from_str(&text).map_err(|error| Unreadable::new(&file, error.to_string()))?;
    let rootfs = config["root"]["path"]
        .as_str()
        .ok_or_else(|| Unreadable::new(&file, "it names no root"))?;
    let rootfs = dir.join(rootfs);
    let mut root = Root::at(&rootfs).map_err(|error| Unreadable::io(rootfs, &error))?;

    let mut own_shm = None;
    for entry in items(&config, "/mounts").take(MOST_MOUNTS) {
        let Some(mount) = Mount::parse(entry) else {
            continue;
        };
        // A mount on /dev or on / covers an earlier /dev/shm too.
        if Path::new(shm::PATH).starts_with(mount.target) {
            own_shm = mount.own_shm();
        }
        root.mount(
            mount.target.as_ref(),
            mount.source_on_the_host(dir).as_deref(),
        );
    }
    for device in items(&config, "/linux/devices").take(MOST_DEVICES) {
        if let Some(path) = device["path"].as_str() {
            let path = Path::new(path);
            root.mount(path, Some(path));
        }
    }

    Ok(Bundle {
        root,
        shm: own_shm,
        memlock: memlock(&config),
        has_own_network: items(&config, "/linux/namespaces")
            .any(|namespace| namespace["type"] == "network"),
    })
}

/// The items of the array at `pointer`. Anything but an array has none.
fn items<'a>(value: &'a Value, pointer: &str) -> std::slice::Iter<'a, Value> {
    match value.pointer(pointer) {
        Some(Value::Array(items)) => items.iter(),
        _ => [].iter(),
    }
}

fn memlock(config: &Value) -> Option<(Limit, Limit)> {
    let limits =
        items(config, "/process/rlimits").find(|limit| limit["type"] == "RLIMIT_MEMLOCK")?;
    let soft = Limit::from_rlimit(limits["soft"].as_u64()?);
    let hard = Limit::from_rlimit(limits["hard"].as_u64()?);
    Some((soft, hard))
}

/// One of the bundle's mounts.
struct Mount<'a> {
    target: &'a str,
    source: Option<&'a str>,
    kind: Option<&'a str>,
    options: Vec<&'a str>,
}

impl<'a> Mount<'a> {
    fn parse(entry: &'a Value) -> Option<Self> {
        Some(Self {
            target: entry["destination"].as_str()?,
            source: entry["source"].as_str(),
            kind: entry["type"].as_str(),
            options: items(entry, "/options").filter_map(Value::as_str).collect(),
        })
    }

    fn is_bind(&self) -> bool {
        self.kind == Some("bind")
            || self.options.contains(&"bind")
            || self.options.contains(&"rbind")
    }

    /// Returns `None` for a mount that starts out empty.
    fn source_on_the_host(&self, bundle_dir: &Path) -> Option<PathBuf> {
        if self.is_bind() {
            return Some(bundle_dir.join(self.source?));
        }
        match self.kind? {
            "proc" => Some("/proc".into()),
            "sysfs" => Some("/sys".into()),
            "cgroup" | "cgroup2" => Some("/sys/fs/cgroup".into()),
            _ => None,
        }
    }

    /// The new /dev/shm that this mount makes, if it makes one.
    fn own_shm(&self) -> Option<Shm> {
        if self.target != shm::PATH || self.is_bind() {
            return None;
        }
        let sized = shm::from_mount_options(self.options.iter().copied(), Access::Granted);
        // Without a size, tmpfs takes half of the machine's memory.
        Some(sized.unwrap_or(Shm::empty(Limit::Unlimited, Access::Granted)))
    }
}
