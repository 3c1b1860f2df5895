//! All that the checks may know. The mode decides whether a costly fact is read, and never its value.

use super::bundle::Bundle;
use super::cgroup::{self, Cgroups, Location};
use super::settings::{self, Ucx};
use super::surroundings::{self, Surroundings};
use super::{
    disk, gpu, gpu_driver, jobs, meeting, memlock, nccl_interface, net, pmix, process, rdma, shm,
    verbs,
};
use crate::files::{Reading, Root};

use crate::workload::loader::Closure;
use crate::workload::program::Program;
use crate::workload::settings::Settings;
use crate::workload::{Blind, Evidence, Launch, Stack, Workload};
use protocol::policy::{Mode, Policy};
use protocol::probe::{InUse, NodeMounts};

/// From where the node is seen.
#[derive(Default)]
pub struct Vantage {
    pub root: Root,
    /// These two come from slurmstepd, since a container may hide them from the task.
    pub step_cgroup: Option<Location>,
    pub node_mounts: Option<NodeMounts>,
    /// It is empty outside the plugin, and then what is in use is read like everything else.
    pub in_use: InUse,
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
    pub in_use: InUse,
}

pub struct Facts {
    pub launch: Launch,
    pub workload: Workload,
    pub basics: Basics,
    pub gpus: gpu::Gpus,
    pub gpu_driver: Option<gpu_driver::Driver>,
    /// The first thing that a PMIx client needs and cannot reach from here.
    pub pmix_obstacle: Option<pmix::Obstacle>,
    /// These three are read only for a program that may depend on them.
    pub meeting: Option<meeting::Meeting>,
    pub open_files: Option<memlock::Memlock>,
    pub tmpdir: Option<disk::Disk>,
    /// `ulimit -v`, `-d` and `-t`.
    pub process_limits: [Option<memlock::Memlock>; 3],
    /// `None` where nothing that is shown could depend on it: reading a port's state asks its firmware.
    pub network: Option<Network>,
}

pub struct Network {
    pub fabric: rdma::Fabric,
    pub interfaces: Reading<Vec<net::Interface>>,
    pub nccl: Settings,
    /// Read only where NCCL's interface depends on it.
    pub nccl_version: Option<[u32; 3]>,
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
            None => root.answer("shm", || {
                shm::read(root, launch.is_health_check(), &vantage.in_use)
            }),
        };
        let is_filling = shm
            .iter()
            .flatten()
            .any(|shm| shm.is_short_of(policy.needs.shm));
        let place =
            || surroundings::read(root, launch, bundle, vantage.node_mounts.as_ref(), in_full);
        Self {
            surroundings: root.answer("surroundings", place),
            shm,
            has_other_jobs: is_filling
                .then(|| root.answer("other jobs", || jobs::others_run(root, launch)))
                .flatten(),
            removes_ipc: in_full
                && root.answer("logind removes ipc", || shm::logind_removes_ipc(root)),
            cgroups: match &vantage.step_cgroup {
                Some(step) => {
                    cgroup::read_for_step(root, step, launch.local_tasks, &vantage.in_use)
                }
                None => cgroup::read(root, None),
            },
            allowed_cpus: root.answer("cpus", || process::allowed_cpus(root)),
            memlock: root.answer("memlock", || memlock::read(root, launch, bundle)),
            in_use: vantage.in_use.clone(),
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
            meeting: None,
            open_files: None,
            tmpdir: None,
            process_limits: [None; 3],
            network: None,
        }
    }

    pub fn add_gpus(&mut self, root: &Root, policy: &Policy) {
        self.gpus = gpu::read(
            root,
            &self.launch,
            policy.reads_everything || policy.needs.gpus.is_some(),
        );
    }

    /// The node's own devices, before any path of the user's is touched. Whether there was anything to read.
    pub fn add_node(&mut self, root: &Root, policy: &Policy) -> bool {
        self.add_gpus(root, policy);
        self.workload
            .add_hints(&self.launch, self.gpus.are_the_jobs);
        if self.wants_network(policy) {
            self.network = Some(Network::of_the_node(root, &self.launch));
        }
        self.gpus.are_the_jobs || self.network.is_some()
    }

    pub fn add_program(&mut self, root: &Root, program: Program, policy: &Policy) {
        let (
            Program {
                mut workload,
                closure,
            },
            launch,
            gpus,
        ) = (program, &self.launch, &self.gpus);
        workload.add_hints(launch, gpus.are_the_jobs);
        log::debug!(
            "{} uses {:?}, and the rest is hidden by {:?}",
            workload.name,
            workload.uses,
            workload.blind
        );
        if gpus.are_the_jobs && gpus.vendor == Some(gpu::Vendor::Nvidia) {
            self.gpu_driver = gpu_driver::read(root, launch, closure.as_ref());
        }
        if workload.mpi.is_some() {
            let has_own_network = self.basics.surroundings.bundle_has_own_network;
            self.pmix_obstacle =
                root.answer("pmix", || pmix::obstacle(root, launch, has_own_network));
        }
        if workload.evidence(Stack::Nccl) > Some(Evidence::Guessed) && launch.spans_nodes() {
            self.open_files = root.answer("open files", || {
                memlock::read_others(root, launch, [("Max open files", "NOFILE")])[0]
            });
        }
        // A running program may have set its own on purpose.
        if !launch.is_running() && !launch.is_health_check() {
            let names = [
                ("Max address space", "AS"),
                ("Max data size", "DATA"),
                ("Max cpu time", "CPU"),
            ];
            self.process_limits = root.answer("process limits", || {
                memlock::read_others(root, launch, names)
            });
        }
        // A container may get a /tmp of its own, and a health check must not hang on a user's.
        let has_this_tmp =
            !matches!(workload.blind, Some(Blind::Container { .. })) && !launch.is_health_check();
        if has_this_tmp && !launch.is_running() && (policy.is_asked || !workload.is_plain()) {
            self.tmpdir = root.answer("tmpdir", || {
                disk::read_tmpdir(root, launch, &self.basics.in_use)
            });
        }
        if workload.needs_a_gpu {
            self.gpus = gpu::read(root, &self.launch, true);
        }
        self.workload = workload;
        self.add_meeting(root, false);
        let known = self.network.take();
        if self.wants_network(policy) {
            let node = known.unwrap_or_else(|| Network::of_the_node(root, &self.launch));
            self.network = Some(node.for_program(root, &self.launch, &self.workload, closure));
        } else {
            log::debug!("the fabric is not read, since this step shows no sign of using it");
        }
    }

    pub fn add_meeting(&mut self, root: &Root, asks_name_service: bool) {
        if self.workload.evidence(Stack::Torch).is_some() && !self.launch.is_shell {
            self.meeting = Some(root.answer("meeting", || {
                meeting::read(root, &self.launch, asks_name_service)
            }));
        }
    }

    fn wants_network(&self, policy: &Policy) -> bool {
        // What is only guessed is shown only from `report` upwards.
        let is_shown = policy.mode >= Mode::Report
            || self.workload.communicates() > Some(Evidence::Guessed)
            || self
                .workload
                .apptainer
                .as_ref()
                .is_some_and(|apptainer| apptainer.contains.is_some());
        policy.reads_everything || policy.needs.fabric() || is_shown && self.network_matters(policy)
    }

    /// If not, no fault of the network counts, whether or not it was read.
    pub fn network_matters(&self, policy: &Policy) -> bool {
        let (workload, evidence) = (&self.workload, self.workload.communicates());
        let has_reason = self.launch.spans_nodes()
            || evidence > Some(Evidence::Guessed)
            || workload.blind == Some(Blind::NoProgram);
        let may_use_it =
            policy.is_asked || workload.blind.is_some() || evidence >= Some(Evidence::Loadable);
        policy.needs.fabric() || has_reason && may_use_it
    }
}

impl Network {
    fn of_the_node(root: &Root, launch: &Launch) -> Self {
        let from_variables = |prefix| {
            let mut settings = Settings::default();
            settings.add_variables(launch, prefix, true);
            settings.hide_private_values();
            settings
        };
        Self {
            fabric: rdma::read(root, launch.is_health_check()),
            interfaces: root.answer("interfaces", || net::read(root)),
            nccl: from_variables("NCCL_"),
            nccl_version: None,
            ucx: Ucx {
                settings: from_variables("UCX_"),
                version: None,
            },
            libraries: verbs::Libraries::default(),
        }
    }

    fn for_program(
        self,
        root: &Root,
        launch: &Launch,
        workload: &Workload,
        closure: Option<Closure>,
    ) -> Self {
        let Self {
            mut fabric,
            interfaces,
            ..
        } = self;
        let closure = closure.map(|closure| verbs::with_mpi_components(root, closure, workload));
        let nccl = root.answer("nccl", || {
            settings::read_nccl(root, launch, closure.as_ref())
        });
        let choice = nccl_interface::choose(&nccl, interfaces.as_deref().unwrap_or_default(), None);
        let version = || {
            root.answer("nccl version", || {
                settings::nccl_version(root, closure.as_ref()?)
            })
        };
        let nccl_version = (choice == nccl_interface::DEPENDS_ON_THE_VERSION)
            .then(version)
            .flatten();
        let ucx = root.answer("ucx", || settings::read_ucx(root, launch, closure.as_ref()));
        for index in [
            nccl.gid_index("NCCL_IB_GID_INDEX"),
            ucx.settings.gid_index("UCX_IB_GID_INDEX"),
        ]
        .into_iter()
        .flatten()
        {
            rdma::read_gids(root, &mut fabric, index);
        }
        let may_use_nccl = workload.evidence(Stack::Nccl) > Some(Evidence::Guessed)
            || nccl.get("NCCL_NET").is_some();
        let libraries = || match workload.blind {
            Some(Blind::Container { .. }) => verbs::Libraries::default(),
            _ => verbs::read(
                root,
                launch,
                closure,
                &fabric,
                may_use_nccl.then_some(&nccl),
                workload.loads(Stack::Nccl),
            ),
        };
        Self {
            libraries: root.answer("libraries", libraries),
            interfaces,
            fabric,
            nccl,
            nccl_version,
            ucx,
        }
    }
}
