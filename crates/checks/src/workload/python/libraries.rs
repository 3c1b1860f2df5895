//! Goes from a program's imports to the MPI and the NCCL that it will load.

use super::environment::Environment;
use super::imports::{self, Imports};
use super::invocation::Invocation;
use crate::files::{Root, noted};
use crate::workload::elf;
use crate::workload::launch::{Change, Launch};
use crate::workload::loader::{Closure, EXECUTABLE, Runtime};
use crate::workload::model::{Blind, Cuda, Evidence, Stack, Workload};
use crate::workload::mpi::Banner;
use crate::workload::program::Program;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

const MOST_OVERRIDDEN_VARIABLES: usize = 256;
/// jax has a plugin for each of these releases of CUDA.
const JAXS_CUDA_MAJORS: RangeInclusive<u32> = 11..=13;

/// Fills in a workload and its closure, one package after the other.
pub(super) struct Reader<'a> {
    pub root: &'a Root,
    pub launch: &'a Launch,
    pub environment: Environment,
    pub invocation: &'a Invocation,
    pub imports: Imports,
    pub closure: Closure,
    pub workload: Workload,
}

/// Reads a Python program, and notes in `launch` what its source may change.
/// `interpreter` is `None` if it is not there yet, as before a `module load`.
pub fn read(
    root: &Root,
    launch: &mut Launch,
    interpreter: Option<&Path>,
    invocation: &Invocation,
    banner: Banner,
) -> Program {
    let environment = match interpreter {
        Some(path) => Environment::of(root, launch, path, invocation),
        None => Environment::default(),
    };
    let mut workload = Workload {
        blind: Some(Blind::Python),
        ..Workload::default()
    };
    let imports = match imports::follow(root, launch, &environment, &invocation.target) {
        Ok(imports) => imports,
        Err(error) => {
            workload.unseen = Some(error.to_string());
            Imports::default()
        }
    };
    workload.is_plain_python = imports.are_plain();
    workload.is_one_python_process = imports.are_of_one_process();
    note_effects(launch, &imports);

    let closure = interpreters_closure(root, launch, interpreter);
    let mut reader = Reader {
        root,
        launch,
        environment,
        invocation,
        imports,
        closure,
        workload,
    };
    reader.mpi4py(banner);
    reader.torch();
    reader.jax();
    reader.cupy();
    reader.into_program()
}

/// Notes what the program's own source does to its launch.
fn note_effects(launch: &mut Launch, imports: &Imports) {
    let variables = imports.sources.iter().flat_map(|source| source.variables());
    for name in variables.take(MOST_OVERRIDDEN_VARIABLES) {
        launch.overridden.insert(name.into());
    }
    launch.differs_by_task |= imports.pick_their_own_work(launch);
    launch.sets_limits |= imports.mentions("setrlimit");
    let names_a_meeting_place = imports.mentions_any(&["file://", "tcp://", "store="]);
    if names_a_meeting_place {
        // With an init_method or a store of its own, PyTorch does not read this variable.
        launch.overridden.insert("MASTER_ADDR".into());
    }
}

/// Returns a closure that holds only the interpreter. The libraries that it needs tell nothing
/// about the program, but its RPATH also applies to the modules that it loads.
fn interpreters_closure(root: &Root, launch: &Launch, interpreter: Option<&Path>) -> Closure {
    let Some(path) = interpreter else {
        return Closure::empty(root, launch);
    };
    let linkage = elf::open_native(root, path).and_then(|elf| elf.linkage());
    let Some(mut linkage) = noted(linkage) else {
        return Closure::empty(root, launch);
    };
    linkage.needed.clear();
    Closure::load(root, launch, path, linkage, Runtime::LeftOut)
}

/// Whether a running Python process picks its own work, so that it is meant to run alone.
pub fn is_a_running_farm(root: &Root, launch: &Launch, invocation: &Invocation) -> bool {
    let target = invocation.behind_mpi4py();
    let is_a_farm_in = |cwd: PathBuf| {
        let started_there = Launch {
            cwd,
            ..launch.clone()
        };
        let imports = imports::follow(root, &started_there, &Environment::default(), &target);
        imports.is_ok_and(|imports| imports.pick_their_own_work(launch))
    };
    // The process may have left the directory in which it was started.
    if let Some(first_dir) = launch.env.raw("PWD")
        && is_a_farm_in(first_dir.into())
    {
        return true;
    }
    is_a_farm_in(launch.cwd.clone())
}

impl Reader<'_> {
    fn into_program(self) -> Program {
        let Self {
            closure,
            mut workload,
            ..
        } = self;
        let nccl = closure.library("libnccl.").or(closure.library("librccl."));
        workload.nccl_path = nccl.map(|nccl| nccl.path.to_string_lossy().into_owned());
        Program {
            workload,
            closure: Some(closure),
        }
    }

    /// The directory of an installed package.
    pub fn package(&self, name: &str) -> Option<PathBuf> {
        let home = self.environment.home_of(self.root, name);
        log::debug!("the package {name} is in {home:?}");
        home.map(|home| home.join(name))
    }

    pub fn may_be_installed_later(&self) -> bool {
        self.launch.change == Change::Likely
    }

    /// Whether the job has GPUs. Outside Slurm it is taken to have some, since nothing says otherwise.
    pub fn has_gpus(&self) -> bool {
        match self.launch.env.number("SLURM_GPUS_ON_NODE") {
            Some(count) => count > 0,
            None => !self.launch.in_slurm(),
        }
    }

    /// Loads the NCCL of NVIDIA's wheel, and returns whether there is one.
    pub fn load_wheels_nccl(&mut self) -> bool {
        const LIBRARY: &str = "nvidia/nccl/lib/libnccl.so.2";
        let Some(home) = self.environment.home_of(self.root, LIBRARY) else {
            return false;
        };
        self.closure
            .dlopen(self.root, home.join(LIBRARY), EXECUTABLE)
            .is_some()
    }

    /// Keeps the newest CUDA, since the driver must serve each of a program's packages.
    fn note_cuda(&mut self, package: &str, major: u32) {
        if let Some(known) = &self.workload.cuda
            && known.major >= major
        {
            return;
        }
        self.workload.cuda = Some(Cuda {
            package: Some(package.into()),
            major,
        });
    }

    fn cupy(&mut self) {
        if !self.imports.has("cupy") || !self.has_gpus() {
            return;
        }
        let Some(home) = self.environment.home_of(self.root, "cupy") else {
            return;
        };
        let names = noted(self.root.list(home)).unwrap_or_default();
        if let Some(major) = names.iter().filter_map(|name| cupys_cuda_major(name)).min() {
            self.note_cuda("cupy", major);
        }
    }

    fn jax(&mut self) {
        let is_imported = self.imports.has("jax") || self.imports.has("flax");
        if !is_imported || !self.has_gpus() {
            return;
        }
        for major in JAXS_CUDA_MAJORS {
            if self.package(&format!("jax_cuda{major}_plugin")).is_some() {
                self.note_cuda("jax", major);
                break;
            }
        }
        if self.load_wheels_nccl() || self.may_be_installed_later() {
            self.workload.note(Stack::Gpu, Evidence::Loadable);
            let is_called = self.imports.mentions("distributed.initialize");
            self.workload
                .note(Stack::Nccl, Evidence::called_or_loadable(is_called));
        }
    }
}

/// Only the name of cupy's wheel tells its CUDA, as in `cupy_cuda12x`.
fn cupys_cuda_major(name: &str) -> Option<u32> {
    name.strip_prefix("cupy_cuda")?.get(..2)?.parse().ok()
}
