//! Where we are: on the node, or in a container that the job has entered.

use super::bundle::Bundle;
use super::process::in_initial_user_namespace;
use crate::files::{Root, noted};
use crate::workload::Launch;
use protocol::finding::Owner;
use protocol::probe::NodeMounts;
use serde::{Deserialize, Serialize};
use std::fmt;

const HOST_PID_NAMESPACE: u32 = 0xEFFF_FFFC;

/// The program that has started a container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Runtime {
    Apptainer,
    Enroot,
    Podman,
    /// The container is that of `srun --container`.
    Bundle,
    Other(String),
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Apptainer => "Apptainer",
            Self::Enroot => "enroot",
            Self::Podman => "podman",
            Self::Bundle => "OCI bundle",
            Self::Other(name) => name,
        })
    }
}

/// Which containers the job runs in, and what they keep from the node.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Surroundings {
    /// The runtime of the job's own container.
    pub runtime: Option<Runtime>,
    /// The runtime of the container that slurmd runs in, which is the node.
    pub node_runtime: Option<Runtime>,
    /// The job's container has a /dev of its own, and not the node's.
    pub has_own_dev: bool,
    pub has_own_shm: bool,
    /// This is `None` without a bundle.
    pub bundle_has_own_network: Option<bool>,
    /// These are read only for a full report.
    pub details: Option<Details>,
}

impl Surroundings {
    pub fn in_container(&self) -> bool {
        self.runtime.is_some()
    }

    /// Who installs libraries here.
    pub fn installer(&self) -> Owner {
        if self.in_container() {
            Owner::Image
        } else {
            Owner::Node
        }
    }
}

/// What a full report tells about the place, and no check depends on.
#[derive(Debug, Serialize, Deserialize)]
pub struct Details {
    pub hostname: Option<String>,
    pub init: Option<String>,
    pub private_namespaces: Vec<String>,
}

impl Details {
    fn read(root: &Root) -> Self {
        let line = |path| noted(root.read(path)).map(|text| text.trim().to_owned());
        Self {
            hostname: line("/proc/sys/kernel/hostname"),
            init: line("/proc/1/comm"),
            private_namespaces: private_namespaces(root),
        }
    }
}

/// Which of these directories are not the node's.
#[derive(Default)]
struct OwnMounts {
    root: bool,
    dev: bool,
    shm: bool,
}

impl OwnMounts {
    fn compared_with(node: &NodeMounts, root: &Root) -> Self {
        let [nodes_root, nodes_dev, nodes_shm] = node.0;
        let [own_root, own_dev, own_shm] = mounts_of(root).0;
        Self {
            root: own_root != nodes_root,
            dev: own_dev != nodes_dev,
            shm: own_shm != nodes_shm,
        }
    }

    /// Infers them for a container, where slurmstepd's view is not known.
    fn inferred(runtime: &Runtime, root: &Root) -> Self {
        let has_own_dev = !has_the_hosts_dev(root);
        // These two bring the host's /dev/shm along with its /dev.
        let shares_shm = !has_own_dev && matches!(runtime, Runtime::Apptainer | Runtime::Enroot);
        Self {
            root: true,
            dev: has_own_dev,
            shm: !shares_shm,
        }
    }
}

/// Identifies /, /dev and /dev/shm by their devices and inodes.
pub fn mounts_of(root: &Root) -> NodeMounts {
    NodeMounts(
        NodeMounts::PLACES.map(|dir| noted(root.metadata(dir)).map(|dir| (dir.dev(), dir.ino()))),
    )
}

/// Finds out whose container this is, if any. `node` is how slurmstepd sees the mounts, which settles that.
pub fn read(
    root: &Root,
    launch: &Launch,
    bundle: Option<&Bundle>,
    node: Option<&NodeMounts>,
    in_full: bool,
) -> Surroundings {
    let details = if in_full {
        Some(Details::read(root))
    } else {
        None
    };
    let mut found = if bundle.is_some() {
        Some(Runtime::Bundle)
    } else {
        runtime(root, launch)
    };
    let own = if let Some(node) = node {
        OwnMounts::compared_with(node, root)
    } else if let Some(runtime) = &found
        && !launch.is_health_check()
    {
        OwnMounts::inferred(runtime, root)
    } else {
        OwnMounts::default()
    };
    if !own.root && bundle.is_none() {
        return Surroundings {
            node_runtime: found,
            details,
            ..Surroundings::default()
        };
    }
    // pyxis leaves no marker file, but its options are in the step's environment.
    let is_pyxis = launch.env.has_prefix("_SLURM_SPANK_OPTION_pyxis_")
        || launch
            .env
            .has_prefix("SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_");
    if is_pyxis && bundle.is_none() && found != Some(Runtime::Apptainer) {
        found = Some(Runtime::Enroot);
    }
    Surroundings {
        runtime: found.or(Some(Runtime::Other("unknown runtime".into()))),
        node_runtime: None,
        has_own_dev: own.dev,
        has_own_shm: own.shm,
        bundle_has_own_network: bundle.map(|bundle| bundle.has_own_network),
        details,
    }
}

/// No container can mount a devtmpfs of its own.
fn has_the_hosts_dev(root: &Root) -> bool {
    let table = noted(root.read("/proc/self/mounts")).unwrap_or_default();
    // A later mount covers an earlier one.
    for line in table.lines().rev() {
        let mut fields = line.split(' ').skip(1);
        if let (Some("/dev"), Some(kind)) = (fields.next(), fields.next()) {
            return kind == "devtmpfs";
        }
    }
    false
}

/// Tells the runtime by the first trace of one: a variable, a marker file or a namespace.
fn runtime(root: &Root, launch: &Launch) -> Option<Runtime> {
    let other = |name: &str| Runtime::Other(name.into());
    // A step inherits the variables of the container that it was submitted from.
    let trusts_variables = root.is_host() && !launch.in_plugin();
    let has = |name| trusts_variables && launch.env.get(name).is_some();
    let runtime = if has("APPTAINER_CONTAINER") || has("SINGULARITY_CONTAINER") {
        Runtime::Apptainer
    } else if has("ENROOT_PID") {
        Runtime::Enroot
    } else if has("CH_RUNNING") {
        other("Charliecloud")
    } else if has("SHIFTER_RUNTIME") {
        other("Shifter")
    } else if has("KUBERNETES_SERVICE_HOST") {
        other("Kubernetes")
    } else if root.exists("/.singularity.d") {
        Runtime::Apptainer
    } else if root.exists("/run/.containerenv") {
        Runtime::Podman
    } else if root.exists("/.dockerenv") {
        other("Docker")
    } else if trusts_variables && let Some(name) = launch.env.get("container") {
        other(name)
    } else if in_initial_user_namespace(root) == Some(false) {
        // enroot, like every rootless runtime, maps a single user.
        other("user namespace")
    } else if is_in_hosts_pid_namespace(root) == Some(false) {
        other("unknown runtime")
    } else {
        return None;
    };
    Some(runtime)
}

fn is_in_hosts_pid_namespace(root: &Root) -> Option<bool> {
    Some(namespace(root, "self", "pid")? == HOST_PID_NAMESPACE)
}

fn namespace(root: &Root, process: &str, kind: &str) -> Option<u32> {
    let link = root.link_target(format!("/proc/{process}/ns/{kind}"))?;
    link.to_str()?.split(['[', ']']).nth(1)?.parse().ok()
}

/// The kinds of namespace in which this process is not with the host.
fn private_namespaces(root: &Root) -> Vec<String> {
    // The kernel gives the host's namespaces fixed numbers, except for the last two.
    let hosts = [
        ("pid", Some(HOST_PID_NAMESPACE)),
        ("user", Some(0xEFFF_FFFD)),
        ("uts", Some(0xEFFF_FFFE)),
        ("ipc", Some(0xEFFF_FFFF)),
        ("cgroup", Some(0xEFFF_FFFB)),
        ("mnt", namespace(root, "1", "mnt")),
        ("net", namespace(root, "1", "net")),
    ];
    let mut private = Vec::new();
    for (kind, host) in hosts {
        if let (Some(host), Some(own)) = (host, namespace(root, "self", kind))
            && host != own
        {
            private.push(kind.into());
        }
    }
    private
}
