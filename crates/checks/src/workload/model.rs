//! The one answer to "what will this job use?", and how sure we are of it.

use super::apptainer::Apptainer;
use super::command::base_name;
use super::launch::Launch;
use super::loader::Missing;
use super::mpi::Mpi;
use crate::files::{Reading, Unreadable};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stack {
    /// NCCL, or AMD's RCCL.
    Nccl,
    Mpi,
    /// Without an MPI above it.
    Ucx,
    /// Without any of the others above it.
    Verbs,
    /// Whatever a program uses between nodes, if we cannot name it.
    Unnamed,
    /// torch.distributed, whose ranks meet over TCP whatever carries their data.
    Torch,
    /// CUDA or ROCm.
    Gpu,
    /// OpenMP, or a numerical library that obeys the same variables.
    Threads,
}

impl Stack {
    pub const NETWORK: [Self; 5] = [Self::Nccl, Self::Mpi, Self::Ucx, Self::Verbs, Self::Unnamed];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Evidence {
    /// Nothing rules it out.
    Guessed,
    /// Its variables are set, which a site's modules do for every job.
    Configured,
    /// Its library will be loaded, perhaps only for another library's sake.
    Loadable,
    Called,
    /// A running process has started it.
    Observed,
}

/// Why the program may use more than we can see.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Blind {
    /// Somebody asks about a machine, with no job in mind.
    NoProgram,
    /// A batch script or an interactive shell.
    Shell,
    Script,
    Python,
    Static,
    MultiProg,
    /// mpirun's helper, which will start the program.
    MpiDaemon,
    /// What runs inside is out of our sight, unless it is `slurm-preflight exec`.
    Container {
        launcher: String,
        checks_itself: bool,
    },
    NotFound,
    Unreadable(Unreadable),
}

/// The CUDA runtime that a program brings along.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cuda {
    /// `None` for a program that links it.
    pub package: Option<String>,
    pub major: u32,
}

impl Cuda {
    /// The oldest among libraries such as `libcudart.so.12`, or a wheel's `libcudart-d0da41ae.so.11.0`.
    pub fn among<'a>(
        libraries: impl Iterator<Item = &'a OsStr>,
        package: Option<&str>,
    ) -> Option<Self> {
        let major = |name: &str| {
            name.strip_prefix("libcudart")?
                .split_once(".so.")?
                .1
                .split('.')
                .next()?
                .parse()
                .ok()
        };
        Some(Self {
            package: package.map(String::from),
            major: libraries.map(base_name).filter_map(major).min()?,
        })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    pub name: String,
    pub uses: BTreeMap<Stack, Evidence>,
    pub blind: Option<Blind>,
    /// Why a script could not be read.
    pub unseen: Option<String>,
    pub apptainer: Option<Apptainer>,
    /// In a container that we cannot see into.
    pub runs_python: bool,
    /// PyTorch's ranks will talk through Gloo, and not through NCCL.
    pub uses_gloo: bool,
    /// It forms a group on NCCL, and has no other way.
    pub needs_a_gpu: bool,
    pub cuda: Option<Cuda>,
    /// Python that was read whole, and imports only plain parts of the standard library.
    pub is_plain_python: bool,
    /// The same, but it may compute with numpy and its like.
    pub is_one_python_process: bool,
    /// A running process has one open, so it lacks no library for it.
    pub holds_rdma_device: bool,
    pub nccl_path: Option<String>,
    /// The interpreters on the way, with their arguments. They are private, so a saved tree does not get them.
    #[serde(skip)]
    pub commands: Vec<String>,
    pub mpi: Option<Reading<Mpi>>,
    /// Libraries that it needs in order to start, and that do not resolve.
    pub missing: Vec<Missing>,
    /// With any of these, the real loader may find what we did not.
    pub doubts: Vec<Unreadable>,
}

impl Workload {
    pub fn evidence(&self, stack: Stack) -> Option<Evidence> {
        self.uses.get(&stack).copied()
    }

    pub fn loads(&self, stack: Stack) -> bool {
        self.evidence(stack) >= Some(Evidence::Loadable)
    }

    pub fn note(&mut self, stack: Stack, evidence: Evidence) {
        let known = self.uses.entry(stack).or_insert(evidence);
        *known = evidence.max(*known);
    }

    pub fn known_mpi(&self) -> Option<&Mpi> {
        self.mpi.as_ref()?.as_ref().ok()
    }

    /// The best evidence that its tasks will talk to each other.
    pub fn communicates(&self) -> Option<Evidence> {
        Stack::NETWORK
            .into_iter()
            .filter_map(|stack| self.evidence(stack))
            .max()
    }

    pub fn is_python(&self) -> bool {
        self.blind == Some(Blind::Python) || self.runs_python
    }

    /// Seen whole, and with none of the stacks that we know: `hostname`, `mkdir`.
    pub fn is_plain(&self) -> bool {
        self.blind.is_none()
            && self
                .uses
                .values()
                .all(|evidence| *evidence < Evidence::Loadable)
    }

    /// For a command that may not run.
    pub fn weaken(&mut self) {
        self.needs_a_gpu = false;
        self.uses
            .values_mut()
            .for_each(|evidence| *evidence = Evidence::Loadable.min(*evidence));
    }

    /// Of a script's commands, the step is judged for the one with the most.
    pub fn interest(&self) -> impl Ord + use<> {
        let is_container = matches!(self.blind, Some(Blind::Container { .. }));
        // A job that has GPUs for one of its containers does not need them in all.
        let has_gpus = self
            .apptainer
            .as_ref()
            .is_some_and(|apptainer| apptainer.has_gpu_libraries);
        (
            self.communicates(),
            self.evidence(Stack::Torch),
            is_container,
            has_gpus,
            self.cuda.is_some(),
            self.is_python(),
            !self.is_plain_python,
            !self.is_plain(),
        )
    }

    /// Adds what the variables and the allocation suggest, where the libraries have not settled it.
    pub fn add_hints(&mut self, launch: &Launch, has_gpus: bool) {
        use Evidence::{Configured, Guessed};
        // Images and modules set these to say that NCCL is installed.
        const INSTALLED: [&str; 4] = ["NCCL_VERSION", "NCCL_HOME", "NCCL_ROOT", "NCCL_DIR"];
        let hint = |is_hinted: bool| if is_hinted { Configured } else { Guessed };
        if has_gpus {
            self.note(Stack::Gpu, Configured);
        }
        if launch.is_running() {
            return;
        }
        let names_meeting = launch.env.has("MASTER_ADDR") || launch.env.has("GLOO_SOCKET_IFNAME");
        if names_meeting && self.communicates() < Some(Evidence::Loadable) {
            self.note(Stack::Torch, Configured);
        }
        if self.uses_gloo
            && self.communicates().is_none()
            && self.evidence(Stack::Torch) >= Some(Evidence::Called)
        {
            return;
        }
        if self.communicates() >= Some(Evidence::Loadable) {
            if has_gpus && self.blind.is_some() {
                // It may load NCCL late.
                self.note(Stack::Nccl, Guessed);
            }
            return;
        }
        let (env, has_gpus_elsewhere) = (&launch.env, has_gpus && launch.spans_nodes());
        let sets_nccl = env
            .with_prefix("NCCL_")
            .any(|(name, _)| !INSTALLED.contains(&name));
        // Most Python jobs move their data through NCCL, and very few through UCX.
        let nccl = sets_nccl || self.is_python() && has_gpus_elsewhere;
        let ucx = env.has_prefix("UCX_") && !self.is_python();
        self.note(Stack::Nccl, hint(nccl));
        self.note(Stack::Ucx, hint(ucx));
        if !nccl && (!ucx || has_gpus_elsewhere) {
            self.note(
                Stack::Unnamed,
                hint(has_gpus_elsewhere || env.has_prefix("FI_") || env.has_prefix("UCX_")),
            );
        }
    }
}
