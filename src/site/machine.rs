//! What the configuration files do not say: Slurm's release, the plugin's, and how slurmd runs.

use super::slurm_conf::SlurmConf;
use crate::finding::Limit;
use crate::probe::{Reading, Root, Unreadable, cgroup, elf, memlock, rdma, shm};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Where distributions and `./configure` put Slurm's plugins.
const PLUGIN_DIRS: [&str; 5] = [
    "/usr/lib64/slurm",
    "/usr/lib/x86_64-linux-gnu/slurm-wlm",
    "/usr/lib/aarch64-linux-gnu/slurm-wlm",
    "/usr/lib/x86_64-linux-gnu/slurm",
    "/usr/local/lib/slurm",
];

pub struct Machine {
    /// As in `24.11`.
    pub slurm_release: Option<String>,
    /// The hard limit. `None` where no slurmd runs.
    pub slurmd_memlock: Option<Limit>,
    pub has_cgroup_v1: bool,
    pub has_rdma: bool,
    pub removes_ipc: bool,
}

impl Machine {
    pub fn read() -> Self {
        let root = Root::host();
        let is_slurmd =
            |pid: &String| root.read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "slurmd\n");
        let slurmd = root.list("/proc").unwrap_or_default().into_iter().find(is_slurmd);
        let limits = slurmd.and_then(|pid| root.read(format!("/proc/{pid}/limits")).ok());
        Self {
            slurm_release: ["sinfo", "slurmd"].into_iter().find_map(release_of),
            slurmd_memlock: limits
                .and_then(|limits| memlock::parse_limits(&limits))
                .map(|memlock| memlock.hard),
            has_cgroup_v1: cgroup::locate(&root).is_ok_and(|found| found.memory.is_some()),
            has_rdma: !rdma::read(&root, false, Default::default()).ports.is_empty(),
            removes_ipc: shm::logind_removes_ipc(&root),
        }
    }
}

/// Neither program loads SPANK plugins for `-V`, so a broken plugin cannot keep us from the answer.
fn release_of(program: &str) -> Option<String> {
    let output = Command::new(program)
        .arg("-V")
        .stdin(Stdio::null())
        .output()
        .ok()
        .filter(|output| output.status.success())?;
    let mut numbers = str::from_utf8(&output.stdout).ok()?.split_whitespace().nth(1)?.split('.');
    Some(format!("{}.{}", numbers.next()?.parse::<u32>().ok()?, numbers.next()?))
}

/// Slurm looks for a relative name in `PluginDir`.
pub fn find_plugin(conf: &SlurmConf, name: &Path) -> PathBuf {
    let dirs: Vec<_> = conf.get("PluginDir").map_or(PLUGIN_DIRS.into(), |dirs| dirs.split(':').collect());
    dirs.iter().map(|dir| Path::new(dir).join(name)).find(|path| path.exists()).unwrap_or(name.into())
}

/// The Slurm release that the plugin was built for. The file is read, not loaded.
pub fn plugin_release(plugin: &Path) -> Reading<String> {
    let elf = elf::open_native(&Root::host(), plugin)?;
    let address = elf.symbols()?.address("plugin_version");
    let [_, month, year, _] =
        elf.bytes_at(address.ok_or_else(|| Unreadable::new(plugin, "it is no Slurm plugin"))?)?;
    Ok(format!("{year}.{month:02}"))
}

/// The line that a package or `make install` left for the admin to copy.
pub fn shipped_line() -> PathBuf {
    const NAME: &str = "share/slurm-preflight/zz-preflight.conf";
    let own = std::env::current_exe().ok().and_then(|own| Some(own.parent()?.parent()?.join(NAME)));
    own.filter(|path| path.exists()).unwrap_or(Path::new("/usr").join(NAME))
}
