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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Runtime {
    Apptainer,
    Enroot,
    Podman,
    /// Of `srun --container`.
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

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Surroundings {
    /// Of the job's own container.
    pub runtime: Option<Runtime>,
    /// Of the container that slurmd runs in, which is the node.
    pub node_runtime: Option<Runtime>,
    /// The job's container has a /dev of its own, and not the node's.
    pub has_own_dev: bool,
    pub has_own_shm: bool,
    /// `None` without a bundle.
    pub bundle_has_own_network: Option<bool>,
    /// Read only for a full report.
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

#[derive(Debug, Serialize, Deserialize)]
pub struct Details {
    pub hostname: Option<String>,
    pub init: Option<String>,
    pub private_namespaces: Vec<String>,
}

pub fn mounts_of(root: &Root) -> NodeMounts {
    NodeMounts(
        NodeMounts::PLACES.map(|dir| noted(root.metadata(dir)).map(|dir| (dir.dev(), dir.ino()))),
    )
}

/// `node` is how slurmstepd sees them, which settles whose container this is.
pub fn read(
    root: &Root,
    launch: &Launch,
    bundle: Option<&Bundle>,
    node: Option<&NodeMounts>,
    in_full: bool,
) -> Surroundings {
    let line = |path| noted(root.read(path)).map(|text| text.trim().to_owned());
    let details = in_full.then(|| Details {
        hostname: line("/proc/sys/kernel/hostname"),
        init: line("/proc/1/comm"),
        private_namespaces: private_namespaces(root),
    });
    let found = if bundle.is_some() {
        Some(Runtime::Bundle)
    } else {
        runtime(root, launch)
    };
    let [has_own_root, has_own_dev, has_own_shm] = match node {
        Some(node) => {
            let own = mounts_of(root);
            std::array::from_fn(|index| own.0[index] != node.0[index])
        }
        None if found.is_none() || launch.is_health_check() => [false; 3],
        None => {
            let has_own_dev = !has_the_hosts_dev(root);
            // These two bring the host's /dev/shm along with its /dev.
            let shares_shm =
                !has_own_dev && matches!(found, Some(Runtime::Apptainer | Runtime::Enroot));
            [true, has_own_dev, !shares_shm]
        }
    };
    if !has_own_root && bundle.is_none() {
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
    let found = if is_pyxis && bundle.is_none() && found != Some(Runtime::Apptainer) {
        Some(Runtime::Enroot)
    } else {
        found
    };
    Surroundings {
        runtime: found.or(Some(Runtime::Other("unknown runtime".into()))),
        node_runtime: None,
        has_own_dev,
        has_own_shm,
        bundle_has_own_network: bundle.map(|bundle| bundle.has_own_network),
        details,
    }
}

/// No container can mount a devtmpfs of its own.
fn has_the_hosts_dev(root: &Root) -> bool {
    let table = noted(root.read("/proc/self/mounts")).unwrap_or_default();
    let mut mounts = table.lines().rev().map(|line| line.split(' ').skip(1));
    mounts.find_map(|mut fields| {
        fields
            .next()
            .filter(|dir| *dir == "/dev")
            .and(fields.next())
    }) == Some("devtmpfs")
}

fn runtime(root: &Root, launch: &Launch) -> Option<Runtime> {
    let other = |name: &str| Runtime::Other(name.into());
    // A step inherits the variables of the container that it was submitted from.
    let variable = |name| {
        launch
            .env
            .get(name)
            .filter(|_| root.is_host() && !launch.in_plugin())
    };
    let has = |name| variable(name).is_some();
    Some(
        if has("APPTAINER_CONTAINER") || has("SINGULARITY_CONTAINER") {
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
        } else if let Some(name) = variable("container") {
            other(name)
        } else if in_initial_user_namespace(root) == Some(false) {
            // enroot, like every rootless runtime, maps a single user.
            other("user namespace")
        } else if is_in_hosts_pid_namespace(root) == Some(false) {
            other("unknown runtime")
        } else {
            return None;
        },
    )
}

fn is_in_hosts_pid_namespace(root: &Root) -> Option<bool> {
    Some(namespace(root, "self", "pid")? == HOST_PID_NAMESPACE)
}

fn namespace(root: &Root, process: &str, kind: &str) -> Option<u32> {
    let link = root.link_target(format!("/proc/{process}/ns/{kind}"))?;
    link.to_str()?.split(['[', ']']).nth(1)?.parse().ok()
}

fn private_namespaces(root: &Root) -> Vec<String> {
    // The kernel gives the host's namespaces fixed numbers, except for these two.
    let fixed = [
        ("pid", HOST_PID_NAMESPACE),
        ("user", 0xEFFF_FFFD),
        ("uts", 0xEFFF_FFFE),
        ("ipc", 0xEFFF_FFFF),
        ("cgroup", 0xEFFF_FFFB),
    ];
    let hosts = fixed
        .map(|(kind, host)| (kind, Some(host)))
        .into_iter()
        .chain(["mnt", "net"].map(|kind| (kind, namespace(root, "1", kind))));
    hosts
        .filter(|(kind, host)| {
            host.zip(namespace(root, "self", kind))
                .is_some_and(|(host, own)| host != own)
        })
        .map(|(kind, _)| kind.into())
        .collect()
}
