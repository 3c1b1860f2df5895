//! The OCI bundle of `srun --container`, which the runtime enters only after our hook.

use super::shm::{self, Shm};
use crate::files::{Access, Reading, Root, Unreadable};
use protocol::finding::Limit;
use serde_json::Value;
use std::path::{Path, PathBuf};

#[derive(Debug)]
pub struct Bundle {
    pub root: Root,
    /// `None` if the container gets the host's /dev/shm, or none at all.
    pub shm: Option<Shm>,
    /// Soft and hard, if the bundle sets them.
    pub memlock: Option<(Limit, Limit)>,
    pub has_own_network: bool,
}

pub fn read(dir: &Path) -> Reading<Bundle> {
    let file = dir.join("config.json");
    let text = Root::host().read(&file)?;
    let config: Value =
        serde_json::from_str(&text).map_err(|error| Unreadable::new(&file, error.to_string()))?;
    let items = |pointer: &str| {
        config
            .pointer(pointer)
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
    };

    let rootfs = config["root"]["path"]
        .as_str()
        .ok_or_else(|| Unreadable::new(&file, "it names no root"))?;
    let rootfs = dir.join(rootfs);
    let mut root = Root::at(&rootfs).map_err(|error| Unreadable::io(rootfs, &error))?;
    let mut own_shm = None;
    for mount in items("/mounts").take(1024) {
        let Some(target) = mount["destination"].as_str() else {
            continue;
        };
        let options: Vec<_> = mount["options"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect();
        let is_bind = mount["type"] == "bind"
            || options
                .iter()
                .any(|option| matches!(*option, "bind" | "rbind"));
        let source = match mount["type"].as_str() {
            _ if is_bind => mount["source"].as_str().map(|source| dir.join(source)),
            Some("proc") => Some("/proc".into()),
            Some("sysfs") => Some("/sys".into()),
            Some("cgroup" | "cgroup2") => Some("/sys/fs/cgroup".into()),
            _ => None,
        };
        if Path::new(shm::PATH).starts_with(target) {
            own_shm = (target == shm::PATH && !is_bind).then(|| {
                // Without a size, tmpfs takes half of the machine's memory.
                shm::from_mount_options(options.iter().copied(), Access::Granted)
                    .unwrap_or(Shm::empty(Limit::Unlimited, Access::Granted))
            });
        }
        root.mount(target.as_ref(), source.as_deref());
    }
    for device in items("/linux/devices")
        .take(1024)
        .filter_map(|device| device["path"].as_str())
        .map(PathBuf::from)
    {
        root.mount(&device, Some(&device));
    }

    let memlock = items("/process/rlimits").find(|limit| limit["type"] == "RLIMIT_MEMLOCK");
    let limit = |value: &Value| value.as_u64().map(Limit::from_rlimit);
    Ok(Bundle {
        root,
        shm: own_shm,
        memlock: memlock.and_then(|memlock| limit(&memlock["soft"]).zip(limit(&memlock["hard"]))),
        has_own_network: items("/linux/namespaces").any(|namespace| namespace["type"] == "network"),
    })
}
