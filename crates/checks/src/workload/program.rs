//! Makes a `Workload` from the libraries that a program links.

use super::elf::Linkage;
use super::launch::Launch;
use super::loader::{Closure, EXECUTABLE, Runtime};
use super::model::{Blind, Cuda, Evidence, Stack, Workload};
use super::mpi::{self, Banner, Caller};
use crate::files::Root;
use std::ffi::OsString;
use std::path::Path;

/// The names of NCCL's and RCCL's libraries start like this.
pub const NCCL: &[&str] = &["libnccl.", "librccl."];
/// The names of CUDA's and ROCm's libraries start like this.
pub const GPU: &[&str] = &["libcuda.", "libcudart.", "libamdhip64."];
/// The names of OpenMP runtimes, and of libraries that obey their variables, start like this.
pub const THREADS: &[&str] = &[
    "libgomp",
    "libomp",
    "libiomp",
    "libnvomp",
    "libcraymp",
    "libopenblas",
    "libblas.",
    "libflexiblas",
    "libmkl_",
    "libblis",
];

/// A workload, with the libraries from which it was read.
#[derive(Debug, Default)]
pub struct Program {
    pub workload: Workload,
    /// What it will have loaded, for asking what else it could load. `None` if that cannot be seen.
    pub closure: Option<Closure>,
}

impl Program {
    /// An MPI program that needs nothing but `library`.
    pub fn linking(root: &Root, launch: &Launch, library: &Path, banner: Banner) -> Self {
        let mut closure = Closure::empty(root, launch);
        closure.dlopen(root, library, EXECUTABLE);
        let mut program = Self::of_closure(root, launch, closure, banner);
        program.workload.name = "a program".into();
        program.workload.note(Stack::Mpi, Evidence::Called);
        program
    }

    /// A program of which nothing is known but why that is so.
    pub fn blind(blind: Blind) -> Self {
        Self {
            workload: Workload {
                blind: Some(blind),
                ..Workload::default()
            },
            closure: None,
        }
    }

    /// Reads the executable at `path` by resolving its libraries.
    pub fn of_elf(
        root: &Root,
        launch: &Launch,
        path: &Path,
        linkage: Linkage,
        banner: Banner,
    ) -> Self {
        if linkage.interpreter.is_none() && linkage.needed.is_empty() {
            return Self::blind(Blind::Static);
        }
        let closure = Closure::load(root, launch, path, linkage, Runtime::LeftOut);
        Self::of_closure(root, launch, closure, banner)
    }

    fn of_closure(root: &Root, launch: &Launch, closure: Closure, banner: Banner) -> Self {
        let executable = &closure.objects[EXECUTABLE];
        let needed = executable.linkage.needed.iter().map(OsString::as_os_str);
        let mut workload = Workload {
            missing: closure.missing.clone(),
            cuda: Cuda::among(needed, None),
            doubts: closure.doubts.clone(),
            ..Workload::default()
        };
        let mut caller = Caller::default();
        if links_mpi(&closure) {
            caller = mpi::read_caller(root, &executable.path);
            workload.mpi = mpi::read(root, launch, &closure, caller, banner);
            // A task farm may link MPI through HDF5 and never start it.
            workload.note(Stack::Mpi, Evidence::called_or_loadable(caller.calls_init));
        }
        note_linked(&mut workload, &closure, Stack::Nccl, NCCL);
        note_linked(&mut workload, &closure, Stack::Gpu, GPU);
        note_linked(&mut workload, &closure, Stack::Threads, THREADS);
        if caller.calls_ucx {
            workload.note(Stack::Ucx, Evidence::Called);
        } else {
            note_lower_layer(&mut workload, &closure, Stack::Ucx, "libucp.");
        }
        if caller.calls_verbs {
            workload.note(Stack::Verbs, Evidence::Called);
        } else {
            note_lower_layer(&mut workload, &closure, Stack::Verbs, "libibverbs.");
        }
        Self {
            workload,
            closure: Some(closure),
        }
    }
}

/// An MPI that does not resolve counts too.
fn links_mpi(closure: &Closure) -> bool {
    let mut libraries = closure.objects.iter().skip(1);
    libraries.any(|library| mpi::is_mpi_name(&library.name))
        || closure
            .missing
            .iter()
            .any(|missing| mpi::is_mpi_name(&missing.name))
}

fn note_linked(workload: &mut Workload, closure: &Closure, stack: Stack, libraries: &[&str]) {
    if libraries
        .iter()
        .any(|library| closure.links_directly(library))
    {
        workload.note(stack, Evidence::Called);
    } else if libraries.iter().any(|library| closure.links(library)) {
        workload.note(stack, Evidence::Loadable);
    }
}

/// Notes UCX or verbs, unless the library is only there for a stack above it.
fn note_lower_layer(workload: &mut Workload, closure: &Closure, stack: Stack, library: &str) {
    // Some of MPI's compiler wrappers link its lower layers into every program.
    let is_the_mpis = workload.known_mpi().is_some_and(|mpi| mpi.has(library));
    if closure.links_directly(library) && !is_the_mpis {
        workload.note(stack, Evidence::Called);
    } else if closure.links(library) && workload.communicates().is_none() {
        workload.note(stack, Evidence::Loadable);
    }
}
