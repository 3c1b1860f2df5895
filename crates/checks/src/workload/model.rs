//! The one answer to "what will this job use?", and how sure we are of it.

use super::apptainer::Apptainer;
use super::command::base_name;
use super::launch::Launch;
use super::loader::Missing;
use super::mpi::Mpi;
use super::sbatch::LateDirective;
use crate::files::{Reading, Unreadable};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsStr;

/// A layer of software that a program may use, and that has checks of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stack {
    /// NCCL, or AMD's RCCL.
    Nccl,
    Mpi,
    /// UCX, without an MPI above it.
    Ucx,
    /// Verbs, without any of the others above it.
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
    /// These stacks carry data between tasks.
    pub const NETWORK: [Self; 5] = [Self::Nccl, Self::Mpi, Self::Ucx, Self::Verbs, Self::Unnamed];
}

/// How sure we are that a program uses a stack, from the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Evidence {
    /// Nothing rules it out.
    Guessed,
    /// Its variables are set, which a site's modules do for every job.
    Configured,
    /// Its library will be loaded, perhaps only for another library's sake.
    Loadable,
    /// The program's own code calls it.
    Called,
    /// A running process has started it.
    Observed,
}

impl Evidence {
    /// The evidence for a library that will be loaded, which the program may also be known to call.
    pub(super) fn called_or_loadable(is_called: bool) -> Self {
        if is_called {
            Self::Called
        } else {
            Self::Loadable
        }
    }

    /// The evidence for a stack that the libraries do not show, at which a variable may still hint.
    fn configured_or_guessed(is_hinted: bool) -> Self {
        if is_hinted {
            Self::Configured
        } else {
            Self::Guessed
        }
    }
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
    /// The Python package that brings it, or `None` for a program that links it.
    pub package: Option<String>,
    pub major: u32,
}

impl Cuda {
    /// Finds the oldest among libraries such as `libcudart.so.12`, or a wheel's
    /// `libcudart-d0da41ae.so.11.0`.
    pub fn among<'a>(
        libraries: impl Iterator<Item = &'a OsStr>,
        package: Option<&str>,
    ) -> Option<Self> {
        let major = libraries.map(base_name).filter_map(cudart_major).min()?;
        Some(Self {
            package: package.map(String::from),
            major,
        })
    }
}

fn cudart_major(library: &str) -> Option<u32> {
    let (_, version) = library.strip_prefix("libcudart")?.split_once(".so.")?;
    version.split('.').next()?.parse().ok()
}

/// How much there is to judge in a command. The fields compare in order, so the first weighs most.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Interest {
    communicates: Option<Evidence>,
    torch: Option<Evidence>,
    is_container: bool,
    /// A job that has GPUs for one of its containers does not need them in all.
    container_has_gpus: bool,
    has_cuda: bool,
    is_python: bool,
    is_not_plain_python: bool,
    is_not_plain: bool,
}

/// What is known of the program that does the work.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    pub name: String,
    pub uses: BTreeMap<Stack, Evidence>,
    pub blind: Option<Blind>,
    /// Why a script could not be read.
    pub unseen: Option<String>,
    pub apptainer: Option<Apptainer>,
    /// It runs Python in a container that we cannot see into.
    pub runs_python: bool,
    /// PyTorch's ranks will talk through Gloo, and not through NCCL.
    pub uses_gloo: bool,
    /// It forms a group on NCCL, and has no other way.
    pub needs_a_gpu: bool,
    pub cuda: Option<Cuda>,
    /// It is Python that was read whole, and imports only plain parts of the standard library.
    pub is_plain_python: bool,
    /// It is plain Python, except that it may compute with numpy and its like.
    pub is_one_python_process: bool,
    /// A running process has one open, so it lacks no library for it.
    pub holds_rdma_device: bool,
    pub nccl_path: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub late_directives: Vec<LateDirective>,
    /// The interpreters on the way, with their arguments. They are private, so a saved tree does
    /// not get them.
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

    /// Whether the stack's library will at least be loaded.
    pub fn loads(&self, stack: Stack) -> bool {
        self.evidence(stack) >= Some(Evidence::Loadable)
    }

    /// Records evidence for a stack, unless stronger evidence is known.
    pub fn note(&mut self, stack: Stack, evidence: Evidence) {
        let known = self.uses.entry(stack).or_insert(evidence);
        *known = evidence.max(*known);
    }

    /// Its MPI, if it has one that could be read.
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

    /// Whether it was seen whole and has none of the stacks that we know, like `hostname` or
    /// `mkdir`.
    pub fn is_plain(&self) -> bool {
        self.blind.is_none()
            && self
                .uses
                .values()
                .all(|evidence| *evidence < Evidence::Loadable)
    }

    /// Lowers the evidence, for a command that may not run.
    pub fn weaken(&mut self) {
        self.needs_a_gpu = false;
        for evidence in self.uses.values_mut() {
            *evidence = Evidence::Loadable.min(*evidence);
        }
    }

    /// Ranks a script's commands: the step is judged for the one of the most interest.
    pub fn interest(&self) -> impl Ord + use<> {
        let apptainer = self.apptainer.as_ref();
        Interest {
            communicates: self.communicates(),
            torch: self.evidence(Stack::Torch),
            is_container: matches!(self.blind, Some(Blind::Container { .. })),
            container_has_gpus: apptainer.is_some_and(|apptainer| apptainer.has_gpu_libraries),
            has_cuda: self.cuda.is_some(),
            is_python: self.is_python(),
            is_not_plain_python: !self.is_plain_python,
            is_not_plain: !self.is_plain(),
        }
    }

    /// Adds what the variables and the allocation suggest, where the libraries have not settled it.
    pub fn add_hints(&mut self, launch: &Launch, has_gpus: bool) {
        if has_gpus {
            self.note(Stack::Gpu, Evidence::Configured);
        }
        if launch.is_running() {
            return;
        }
        if self.communicates() >= Some(Evidence::Loadable) {
            if has_gpus && self.blind.is_some() {
                // It may load NCCL late.
                self.note(Stack::Nccl, Evidence::Guessed);
            }
            return;
        }
        if launch.env.has("MASTER_ADDR") || launch.env.has("GLOO_SOCKET_IFNAME") {
            self.note(Stack::Torch, Evidence::Configured);
        }
        let talks_only_through_gloo = self.uses_gloo
            && self.communicates().is_none()
            && self.evidence(Stack::Torch) >= Some(Evidence::Called);
        if !talks_only_through_gloo {
            self.guess_network(launch, has_gpus);
        }
    }

    fn guess_network(&mut self, launch: &Launch, has_gpus: bool) {
        // Images and modules set these to say that NCCL is installed.
        const INSTALLED: [&str; 4] = ["NCCL_VERSION", "NCCL_HOME", "NCCL_ROOT", "NCCL_DIR"];
        let env = &launch.env;
        let has_gpus_elsewhere = has_gpus && launch.spans_nodes();
        let sets_nccl = env
            .with_prefix("NCCL_")
            .any(|(name, _)| !INSTALLED.contains(&name));
        let sets_ucx = env.has_prefix("UCX_");
        // Most Python jobs move their data through NCCL, and very few through UCX.
        let suggests_nccl = sets_nccl || (self.is_python() && has_gpus_elsewhere);
        let suggests_ucx = sets_ucx && !self.is_python();
        self.note(Stack::Nccl, Evidence::configured_or_guessed(suggests_nccl));
        self.note(Stack::Ucx, Evidence::configured_or_guessed(suggests_ucx));
        if suggests_nccl || (suggests_ucx && !has_gpus_elsewhere) {
            return;
        }
        let suggests_any = has_gpus_elsewhere || env.has_prefix("FI_") || sets_ucx;
        self.note(
            Stack::Unnamed,
            Evidence::configured_or_guessed(suggests_any),
        );
    }
}
