//! Reads the machine into `Facts`. A file per source; no judgement is made here.

pub mod bundle;
pub mod cgroup;
pub mod command;
pub mod elf;
pub mod gpu;
pub mod launch;
pub mod ld_cache;
pub mod loader;
pub mod memlock;
pub mod mpi;
pub mod net;
pub mod pmix;
pub mod program;
pub mod rdma;
pub mod root;
pub mod settings;
pub mod shm;
pub mod surroundings;
pub mod verbs;

pub use launch::{Env, Front, Launch};
pub use root::{Reading, Root, Unreadable};

use crate::policy::{Mode, Policy};

/// What can be read without touching a driver or a file system that may stall.
pub struct Basics {
    pub surroundings: surroundings::Surroundings,
    pub shm: Reading<Option<shm::Shm>>,
    /// Read only for a full report.
    pub removes_ipc: bool,
    pub cgroups: Reading<cgroup::Cgroups>,
    pub allowed_cpus: Reading<Vec<u64>>,
}

pub struct Facts {
    pub launch: Launch,
    pub basics: Basics,
    pub program: program::Program,
    pub memlock: Reading<memlock::Memlock>,
    pub gpus: gpu::Gpus,
    /// `None` where nothing could depend on it: reading a port's state asks its firmware.
    pub network: Option<Network>,
}

pub struct Network {
    pub fabric: rdma::Fabric,
    pub interfaces: Reading<Vec<net::Interface>>,
    pub nccl: settings::Settings,
    pub ucx: settings::Settings,
    /// Read only where a setting depends on it.
    pub ucx_version: Option<(u32, u32)>,
    /// `None` unless there is hardware, and a program whose libraries can be seen.
    pub verbs: Option<verbs::Verbs>,
    /// `None` unless the fabric needs one.
    pub nccl_plugin: Option<verbs::NcclPlugin>,
}

impl Basics {
    pub fn gather(root: &Root, launch: &Launch, policy: &Policy) -> Self {
        let in_full = policy.mode == Mode::Report;
        Self {
            surroundings: surroundings::read(root, launch, in_full),
            shm: match launch.bundle.as_ref().and_then(|bundle| bundle.shm.clone()) {
                Some(shm) => Ok(Some(shm)),
                None => shm::read(root, launch.for_any_user),
            },
            removes_ipc: in_full && shm::logind_removes_ipc(root),
            cgroups: cgroup::read(root, launch.step_cgroup.as_deref()),
            allowed_cpus: surroundings::allowed_cpus(root),
        }
    }
}

impl Facts {
    pub fn gather(root: &Root, mut launch: Launch, policy: &Policy, basics: Basics) -> Self {
        let command = command::look_through_wrappers(root, &mut launch);
        let program = program::read(root, &launch, command, policy.mode == Mode::Report);
        Self::for_program(root, launch, policy, basics, program)
    }

    pub fn for_program(
        root: &Root,
        launch: Launch,
        policy: &Policy,
        basics: Basics,
        program: program::Program,
    ) -> Self {
        let in_full = policy.mode == Mode::Report;
        let mut facts = Self {
            memlock: memlock::read(root, &launch),
            gpus: gpu::read(root, &launch, in_full || policy.needs.gpus.is_some()),
            network: None,
            launch,
            basics,
            program,
        };
        let asked = policy.mode == Mode::Strict && facts.launch.nodes > 1;
        if in_full || asked || policy.needs.fabric() || facts.communicates() {
            facts.network = Some(Network::gather(root, &facts.launch, &facts.program));
        }
        facts
    }

    pub fn communicates(&self) -> bool {
        let links = ["libnccl.", "librccl.", "libucp.", "libibverbs."];
        self.program.mpi().is_some()
            || links.iter().any(|library| self.program.links(library))
            || self.shows_nccl()
            || ["UCX_", "FI_"].iter().any(|prefix| self.launch.env.has_prefix(prefix))
            || self.has_gpus() && self.launch.nodes > 1
    }

    pub fn has_gpus(&self) -> bool {
        self.gpus.allocated > 0 || !self.launch.in_slurm() && self.gpus.usable() > 0
    }

    pub fn links_nccl(&self) -> bool {
        self.program.links("libnccl.") || self.program.links("librccl.")
    }

    pub fn shows_nccl(&self) -> bool {
        // Images and modules set these to say that NCCL is installed, whatever the job.
        const INSTALLED: [&str; 4] = ["NCCL_VERSION", "NCCL_HOME", "NCCL_ROOT", "NCCL_DIR"];
        self.links_nccl() || self.launch.env.with_prefix("NCCL_").any(|(name, _)| !INSTALLED.contains(&name))
    }
}

impl Network {
    fn gather(root: &Root, launch: &Launch, program: &program::Program) -> Self {
        let nccl = settings::read_nccl(root, launch);
        let ucx = settings::read_ucx(root, launch, program);
        let gid_indexes = [nccl.gid_index("NCCL_IB_GID_INDEX"), ucx.gid_index("UCX_IB_GID_INDEX")];
        let fabric = rdma::read(root, launch.for_any_user, gid_indexes.into_iter().flatten().collect());
        Self {
            interfaces: net::read(root),
            ucx_version: ucx.get("UCX_NET_DEVICES").and_then(|_| program::ucx_version(root, program)),
            verbs: verbs::read(root, launch, program, &fabric),
            nccl_plugin: verbs::find_nccl_plugin(root, launch, program, &fabric, &nccl),
            fabric,
            nccl,
            ucx,
        }
    }
}
