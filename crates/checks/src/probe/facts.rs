//! All that the checks may know. The mode decides whether a costly fact is read, and never its value.

use super::bundle::Bundle;
use super::cgroup::{self, Cgroups, Location};
use super::network::Network;
use super::surroundings::{self, Surroundings};
use super::{disk, gpu, gpu_driver, jobs, meeting, memlock, pmix, process, shm, tmpdir};
use crate::files::{Reading, Root};
use crate::workload::loader::Closure;
use crate::workload::program::Program;
use crate::workload::{Blind, Evidence, Launch, Stack, Workload};
use protocol::policy::{Mode, Policy};
use protocol::probe::{InUse, NodeMounts};

/// The place from which the node is seen.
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
    /// Whether other jobs run on the node. This is read only if /dev/shm holds enough to matter.
    pub has_other_jobs: Option<bool>,
    /// The bytes of other users' files in /dev/shm. They are counted only if no other job runs.
    pub shm_of_other_users: u64,
    /// Whether logind empties /dev/shm. This is read only for a full report.
    pub removes_ipc: bool,
    pub cgroups: Reading<Cgroups>,
    pub allowed_cpus: Reading<Vec<u64>>,
    pub memlock: Reading<memlock::Memlock>,
    pub in_use: InUse,
}

/// The limits of `ulimit -v`, `-d` and `-t`. Each is `None` if it was not read.
#[derive(Default)]
pub struct ProcessLimits {
    pub address_space: Option<memlock::Memlock>,
    pub data: Option<memlock::Memlock>,
    pub cpu_time: Option<memlock::Memlock>,
}

/// All that has been read of the launch, the program and the node.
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
    pub process_limits: ProcessLimits,
    /// This is `None` where nothing that is shown could depend on it: reading a port's state asks its firmware.
    pub network: Option<Network>,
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
        let surroundings = root.answer("surroundings", || {
            surroundings::read(root, launch, bundle, vantage.node_mounts.as_ref(), in_full)
        });
        let has_other_jobs = match &shm {
            Ok(Some(shm)) if shm.is_short_of(policy.needs.shm) => {
                root.answer("other jobs", || jobs::others_run(root, launch))
            }
            _ => None,
        };
        let shm_of_other_users = if has_other_jobs == Some(false) {
            root.answer("shm of other users", || shm::bytes_of_other_users(root))
        } else {
            0
        };
        let removes_ipc =
            in_full && root.answer("logind removes ipc", || shm::logind_removes_ipc(root));
        let cgroups = match &vantage.step_cgroup {
            Some(step) => cgroup::read_for_step(root, step, launch.local_tasks, &vantage.in_use),
            None => cgroup::read(root, None),
        };
        Self {
            surroundings,
            shm,
            has_other_jobs,
            shm_of_other_users,
            removes_ipc,
            cgroups,
            allowed_cpus: root.answer("cpus", || process::allowed_cpus(root)),
            memlock: root.answer("memlock", || memlock::read(root, launch, bundle)),
            in_use: vantage.in_use.clone(),
        }
    }
}

impl Facts {
    /// Starts with nothing known but the basics.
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
            process_limits: ProcessLimits::default(),
            network: None,
        }
    }

    pub fn add_gpus(&mut self, root: &Root, policy: &Policy) {
        let always = policy.reads_everything || policy.needs.gpus.is_some();
        self.gpus = gpu::read(root, &self.launch, always);
    }

    /// Reads the node's own devices, before any path of the user's is touched.
    /// Returns whether there was anything to read.
    pub fn add_node(&mut self, root: &Root, policy: &Policy) -> bool {
        self.add_gpus(root, policy);
        self.workload
            .add_hints(&self.launch, self.gpus.are_the_jobs);
        if self.wants_network(policy) {
            self.network = Some(Network::of_the_node(root, &self.launch));
        }
        self.gpus.are_the_jobs || self.network.is_some()
    }

    /// Adds the program, and reads those facts that matter only for such a program.
    pub fn add_program(&mut self, root: &Root, program: Program, policy: &Policy) {
        let Program { workload, closure } = program;
        self.workload = workload;
        self.workload
            .add_hints(&self.launch, self.gpus.are_the_jobs);
        let name = &self.workload.name;
        for (stack, evidence) in &self.workload.uses {
            log::debug!("{name} may use {stack:?} (evidence: {evidence:?})");
        }
        if let Some(reason) = &self.workload.blind {
            log::debug!("{name} may use more than can be seen (reason: {reason:?})");
        }
        if self.gpus.are_the_jobs && self.gpus.vendor == Some(gpu::Vendor::Nvidia) {
            self.gpu_driver = gpu_driver::read(root, &self.launch, closure.as_ref());
        }
        if self.workload.mpi.is_some() {
            let has_own_network = self.basics.surroundings.bundle_has_own_network;
            self.pmix_obstacle = root.answer("pmix", || {
                pmix::obstacle(root, &self.launch, has_own_network)
            });
        }
        self.add_limits(root);
        if self.wants_tmpdir(policy) {
            self.tmpdir = root.answer("tmpdir", || {
                tmpdir::read(root, &self.launch, &self.basics.in_use)
            });
        }
        if self.workload.needs_a_gpu {
            self.gpus = gpu::read(root, &self.launch, true);
        }
        self.add_meeting(root, false);
        self.add_network(root, closure, policy);
    }

    fn add_limits(&mut self, root: &Root) {
        let launch = &self.launch;
        if self.workload.evidence(Stack::Nccl) > Some(Evidence::Guessed) && launch.spans_nodes() {
            self.open_files = root.answer("open files", || {
                let [open_files] = memlock::read_others(root, launch, [memlock::OPEN_FILES]);
                open_files
            });
        }
        // A running program may have set its own on purpose.
        if !launch.is_running() && !launch.is_health_check() {
            let names = [
                memlock::ADDRESS_SPACE,
                memlock::DATA_SIZE,
                memlock::CPU_TIME,
            ];
            // `check --save` stores them as a list, in this order.
            let [address_space, data, cpu_time] = root.answer("process limits", || {
                memlock::read_others(root, launch, names)
            });
            self.process_limits = ProcessLimits {
                address_space,
                data,
                cpu_time,
            };
        }
    }

    fn wants_tmpdir(&self, policy: &Policy) -> bool {
        // A container may get a /tmp of its own.
        let enters_a_container = matches!(self.workload.blind, Some(Blind::Container { .. }));
        if enters_a_container || self.launch.is_running() {
            return false;
        }
        policy.is_asked || !self.workload.is_plain()
    }

    fn add_network(&mut self, root: &Root, closure: Option<Closure>, policy: &Policy) {
        let known = self.network.take();
        if self.wants_network(policy) {
            let node = known.unwrap_or_else(|| Network::of_the_node(root, &self.launch));
            self.network = Some(node.for_program(root, &self.launch, &self.workload, closure));
        } else {
            log::debug!("the fabric is not read, since this step shows no sign of using it");
        }
    }

    /// Reads how PyTorch's ranks find each other, if the program uses PyTorch.
    pub fn add_meeting(&mut self, root: &Root, asks_name_service: bool) {
        if self.workload.evidence(Stack::Torch).is_some() && !self.launch.is_shell {
            self.meeting = Some(root.answer("meeting", || {
                meeting::read(root, &self.launch, asks_name_service)
            }));
        }
    }

    fn wants_network(&self, policy: &Policy) -> bool {
        if policy.reads_everything || policy.needs.fabric() {
            return true;
        }
        // What is only guessed is shown only from `report` upwards.
        let is_shown = policy.mode >= Mode::Report
            || self.workload.communicates() > Some(Evidence::Guessed)
            || self
                .workload
                .apptainer
                .as_ref()
                .is_some_and(|apptainer| apptainer.contains.is_some());
        is_shown && self.network_matters(policy)
    }

    /// Whether a fault of the network counts for this step, whether or not the network was read.
    pub fn network_matters(&self, policy: &Policy) -> bool {
        if policy.needs.fabric() {
            return true;
        }
        let workload = &self.workload;
        let evidence = workload.communicates();
        let has_reason = self.launch.spans_nodes()
            || evidence > Some(Evidence::Guessed)
            || workload.blind == Some(Blind::NoProgram);
        let may_use_it =
            policy.is_asked || workload.blind.is_some() || evidence >= Some(Evidence::Loadable);
        has_reason && may_use_it
    }
}
