//! A `Workload` from the libraries that a program links.

use super::elf::Linkage;
use super::launch::Launch;
use super::loader::Closure;
use super::model::{Blind, Cuda, Evidence, Stack, Workload};
use super::mpi::{self, Banner, Caller};
use crate::files::Root;
use std::path::Path;

pub const NCCL: &[&str] = &["libnccl.", "librccl."];
pub const GPU: &[&str] = &["libcuda.", "libcudart.", "libamdhip64."];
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
        closure.dlopen(root, library, 0);
        let mut program = Self::of_closure(root, launch, closure, banner);
        program.workload.name = "a program".into();
        program.workload.note(Stack::Mpi, Evidence::Called);
        program
    }

    pub fn blind(blind: Blind) -> Self {
        Self {
            workload: Workload {
                blind: Some(blind),
                ..Workload::default()
            },
            closure: None,
        }
    }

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
        Self::of_closure(
            root,
            launch,
            Closure::load(root, launch, path, linkage, false),
            banner,
        )
    }

    fn of_closure(root: &Root, launch: &Launch, closure: Closure, banner: Banner) -> Self {
        let cuda = Cuda::among(
            closure.objects[0].linkage.needed.iter().map(|name| &**name),
            None,
        );
        let mut workload = Workload {
            missing: closure.missing.clone(),
            cuda,
            doubts: closure.doubts.clone(),
            ..Workload::default()
        };
        let names = closure.objects.iter().skip(1).map(|object| &object.name);
        let mut caller = Caller::default();
        if names
            .chain(closure.missing.iter().map(|missing| &missing.name))
            .any(|name| mpi::is_mpi_name(name))
        {
            caller = mpi::read_caller(root, &closure.objects[0].path);
            workload.mpi = mpi::read(root, launch, &closure, caller, banner);
            // A task farm may link MPI through HDF5 and never start it.
            workload.note(
                Stack::Mpi,
                if caller.calls_init {
                    Evidence::Called
                } else {
                    Evidence::Loadable
                },
            );
        }
        for (stack, libraries) in [
            (Stack::Nccl, NCCL),
            (Stack::Gpu, GPU),
            (Stack::Threads, THREADS),
        ] {
            if libraries
                .iter()
                .any(|library| closure.links_directly(library))
            {
                workload.note(stack, Evidence::Called);
            } else if libraries.iter().any(|library| closure.links(library)) {
                workload.note(stack, Evidence::Loadable);
            }
        }
        for (stack, library, is_called) in [
            (Stack::Ucx, "libucp.", caller.calls_ucx),
            (Stack::Verbs, "libibverbs.", caller.calls_verbs),
        ] {
            // Some of MPI's compiler wrappers link its lower layers into every program.
            let is_the_mpis = workload.known_mpi().is_some_and(|mpi| mpi.has(library));
            if is_called || closure.links_directly(library) && !is_the_mpis {
                workload.note(stack, Evidence::Called);
            } else if closure.links(library) && workload.communicates().is_none() {
                workload.note(stack, Evidence::Loadable);
            }
        }
        Self {
            workload,
            closure: Some(closure),
        }
    }
}
