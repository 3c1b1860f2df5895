//! All that the checks may know. The mode decides whether a costly fact is read, and never its value.

use super::bundle::Bundle;
use super::cgroup::{self, Cgroups, StepCgroup};
use super::settings::{self, Ucx};
use super::surroundings::{self, NodeMounts, Surroundings};
use super::{gpu, gpu_driver, jobs, memlock, net, pmix, process, rdma, shm, verbs};
use crate::files::{Reading, Root};
use crate::policy::{Mode, Policy};
use crate::workload::loader::Closure;
use crate::workload::program::Program;
use crate::workload::settings::Settings;
use crate::workload::{Blind, Evidence, Launch, Stack, Workload};

/// From where the node is seen.
#[derive(Default)]
pub struct Vantage {
    pub root: Root,
    /// These two come from slurmstepd, since a container may hide them from the task.
    pub step_cgroup: Option<StepCgroup>,
    pub node_mounts: Option<NodeMounts>,
}

/// What can be read without touching a driver or a file system that may stall.
pub struct Basics {
    pub surroundings: Surroundings,
    pub shm: Reading<Option<shm::Shm>>,
    /// Whether other jobs run on the node. Read only if /dev/shm holds enough to matter.
    pub has_other_jobs: Option<bool>,
    /// Read only for a full report.
    pub removes_ipc: bool,
    pub cgroups: Reading<Cgroups>,
    pub allowed_cpus: Reading<Vec<u64>>,
    pub memlock: Reading<memlock::Memlock>,
}

pub struct Facts {
    pub launch: Launch,
    pub workload: Workload,
    pub basics: Basics,
    pub gpus: gpu::Gpus,
    pub gpu_driver: Option<gpu_driver::Driver>,
    /// The first thing that a PMIx client needs and cannot reach from here.
    pub pmix_obstacle: Option<pmix::Obstacle>,
    /// `None` where nothing that is shown could depend on it: reading a port's state asks its firmware.
    pub network: Option<Network>,
}

pub struct Network {
    pub fabric: rdma::Fabric,
    pub interfaces: Reading<Vec<net::Interface>>,
    pub nccl: Settings,
    pub ucx: Ucx,
    pub libraries: verbs::Libraries,
}

impl Basics {
    pub fn gather(
        root: &Root,
        vantage: &Vantage,
        bundle: Option<&Bundle>,
        launch: &Launch,
        policy: &Policy,
    ) -> Self {
        let in_full = policy.reads_everything;
        let shm = match bundle.and_then(|bundle| bundle.shm.clone()) {
            Some(shm) => Ok(Some(shm)),
            None => root.answer("shm", || shm::read(root, launch.is_health_check())),
        };
        let is_filling = shm.iter().flatten().any(|shm| shm.is_short_of(policy.needs.shm));
        let place = || surroundings::read(root, launch, bundle, vantage.node_mounts.as_ref(), in_full);
        Self {
            surroundings: root.answer("surroundings", place),
            shm,
            has_other_jobs: is_filling
                .then(|| root.answer("other jobs", || jobs::others_run(root, launch)))
                .flatten(),
            removes_ipc: in_full && root.answer("logind removes ipc", || shm::logind_removes_ipc(root)),
            cgroups: cgroup::read(root, vantage.step_cgroup.as_ref()),
            allowed_cpus: root.answer("cpus", || process::allowed_cpus(root)),
            memlock: root.answer("memlock", || memlock::read(root, launch, bundle)),
        }
    }
}

impl Facts {
    /// With nothing known but the basics.
    pub fn basic(launch: Launch, workload: Workload, basics: Basics) -> Self {
        Self {
            launch,
            workload,
            basics,
            gpus: gpu::Gpus::default(),
            gpu_driver: None,
            pmix_obstacle: None,
            network: None,
        }
    }

    pub fn add_program(&mut self, root: &Root, program: Program, policy: &Policy) {
        let (Program { mut workload, closure }, launch) = (program, &self.launch);
        let gpus = gpu::read(root, launch, policy.reads_everything || policy.needs.gpus.is_some());
        workload.add_hints(launch, gpus.are_the_jobs);
        log::debug!(
            "{} uses {:?}, and what hides the rest is {:?}",
            workload.name,
            workload.uses,
            workload.blind
        );
        if gpus.are_the_jobs && gpus.vendor == Some(gpu::Vendor::Nvidia) {
            self.gpu_driver = gpu_driver::read(root, launch, closure.as_ref());
        }
        if workload.mpi.is_some() {
            let has_own_network = self.basics.surroundings.bundle_has_own_network;
            self.pmix_obstacle = root.answer("pmix", || pmix::obstacle(root, launch, has_own_network));
        }
        (self.workload, self.gpus) = (workload, gpus);
        // What is only guessed is shown only from `report` upwards.
        let is_shown = policy.mode >= Mode::Report || self.workload.communicates() > Some(Evidence::Guessed);
        if policy.reads_everything || policy.needs.fabric() || is_shown && self.network_matters(policy) {
            self.network = Some(Network::gather(root, &self.launch, &self.workload, closure));
        } else {
            log::debug!("the fabric is not read, since this step shows no sign of using it");
        }
    }

    /// If not, no fault of the network counts, whether or not it was read.
    pub fn network_matters(&self, policy: &Policy) -> bool {
        let (workload, evidence) = (&self.workload, self.workload.communicates());
        let has_reason = self.launch.nodes > 1
            || evidence > Some(Evidence::Guessed)
            || workload.blind == Some(Blind::NoProgram);
        let may_use_it = policy.is_asked || workload.blind.is_some() || evidence >= Some(Evidence::Loadable);
        policy.needs.fabric() || has_reason && may_use_it
    }
}

impl Network {
    fn gather(root: &Root, launch: &Launch, workload: &Workload, closure: Option<Closure>) -> Self {
        let closure = closure.map(|closure| verbs::with_mpi_components(root, closure, workload));
        let nccl = root.answer("nccl", || settings::read_nccl(root, launch, closure.as_ref()));
        let ucx = root.answer("ucx", || settings::read_ucx(root, launch, closure.as_ref()));
        let gid_indexes = [nccl.gid_index("NCCL_IB_GID_INDEX"), ucx.settings.gid_index("UCX_IB_GID_INDEX")];
        let fabric = rdma::read(root, launch.is_health_check(), gid_indexes.into_iter().flatten().collect());
        let may_use_nccl =
            workload.evidence(Stack::Nccl) > Some(Evidence::Guessed) || nccl.get("NCCL_NET").is_some();
        let libraries = || match workload.blind {
            Some(Blind::Container { .. }) => verbs::Libraries::default(),
            _ => verbs::read(root, launch, closure, &fabric, may_use_nccl.then_some(&nccl)),
        };
        let libraries = root.answer("libraries", libraries);
        Self { interfaces: root.answer("interfaces", || net::read(root)), fabric, nccl, ucx, libraries }
    }
}
