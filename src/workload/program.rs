//! A `Workload` from a command line: finds the program, and follows its libraries.

use super::command::{self, Command, base_name};
use super::elf::{self, Opened};
use super::launch::Launch;
use super::loader::Closure;
use super::model::{Blind, Evidence, Stack, Workload};
use super::mpi::{self, Banner, Caller};
use crate::files::{Reading, Root, Unreadable};
use crate::finding::text::excerpt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const NCCL: &[&str] = &["libnccl.", "librccl."];
const GPU: &[&str] = &["libcuda.", "libcudart.", "libamdhip64."];
const THREADS: &[&str] = &[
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
    /// Also applies to `launch` what its wrappers do.
    pub fn read(root: &Root, launch: &mut Launch, banner: Banner) -> Self {
        let command = command::look_through_wrappers(root, launch);
        let name = launch.argv.first().map(|word| base_name(word)).unwrap_or_default();
        let mut program = match command {
            Command::None => Self::blind(Blind::NoProgram),
            _ if launch.is_shell => Self::blind(Blind::Shell),
            Command::Container { launcher, checks_itself } => {
                Self::blind(Blind::Container { launcher, checks_itself })
            }
            Command::NotFound => Self::blind(Blind::NotFound),
            Command::Found(path) => Self::of_file(root, launch, &path, banner)
                .unwrap_or_else(|error| Self::blind(why_unread(root, launch, &path, error))),
        };
        if !launch.is_shell && (name.starts_with("python") || name.ends_with(".py")) {
            program.workload.blind = Some(Blind::Python);
        }
        program.workload.name = excerpt(name);
        program
    }

    /// An MPI program that needs nothing but `library`.
    pub fn linking(root: &Root, launch: &Launch, library: &Path) -> Self {
        let mut closure = Closure::empty(root, launch);
        closure.dlopen(root, library, 0);
        let mut program = Self::of_closure(root, launch, closure, Banner::Always);
        program.workload.name = "a program".into();
        program.workload.note(Stack::Mpi, Evidence::Called);
        program
    }

    pub fn blind(blind: Blind) -> Self {
        Self { workload: Workload { blind: Some(blind), ..Workload::default() }, closure: None }
    }

    fn of_file(root: &Root, launch: &Launch, path: &Path, banner: Banner) -> Reading<Self> {
        let linkage = match elf::open(root, path)? {
            Opened::Script { first_line } if first_line.contains("python") => {
                return Ok(Self::blind(Blind::Python));
            }
            Opened::Script { .. } => return Ok(Self::blind(Blind::Script)),
            Opened::Foreign => return Err(Unreadable::new(path, "it is a 32-bit or big-endian program")),
            Opened::Elf(elf) => elf.linkage()?,
        };
        if linkage.interpreter.is_none() && linkage.needed.is_empty() {
            return Ok(Self::blind(Blind::Static));
        }
        Ok(Self::of_closure(root, launch, Closure::load(root, launch, path, linkage, false), banner))
    }

    fn of_closure(root: &Root, launch: &Launch, closure: Closure, banner: Banner) -> Self {
        let mut workload = Workload {
            missing: closure.missing.clone(),
            doubts: closure.doubts.clone(),
            ..Workload::default()
        };
        let names = closure.objects.iter().skip(1).map(|object| &object.name);
        let mut caller = Caller::default();
        if names.chain(closure.missing.iter().map(|missing| &missing.name)).any(|name| mpi::is_mpi_name(name))
        {
            caller = mpi::read_caller(root, &closure.objects[0].path);
            workload.mpi = mpi::read(root, launch, &closure, caller, banner);
            // A task farm may link MPI through HDF5 and never start it.
            workload.note(Stack::Mpi, if caller.calls_init { Evidence::Called } else { Evidence::Loadable });
        }
        for (stack, libraries) in [(Stack::Nccl, NCCL), (Stack::Gpu, GPU), (Stack::Threads, THREADS)] {
            if libraries.iter().any(|library| closure.links_directly(library)) {
                workload.note(stack, Evidence::Called);
            } else if libraries.iter().any(|library| closure.links(library)) {
                workload.note(stack, Evidence::Loadable);
            }
        }
        for (stack, library, is_called) in
            [(Stack::Ucx, "libucp.", caller.calls_ucx), (Stack::Verbs, "libibverbs.", caller.calls_verbs)]
        {
            // Some of MPI's compiler wrappers link its lower layers into every program.
            let is_the_mpis = workload.known_mpi().is_some_and(|mpi| mpi.has(library));
            if is_called || closure.links_directly(library) && !is_the_mpis {
                workload.note(stack, Evidence::Called);
            } else if closure.links(library) && workload.communicates().is_none() {
                workload.note(stack, Evidence::Loadable);
            }
        }
        Self { workload, closure: Some(closure) }
    }
}

fn why_unread(root: &Root, launch: &Launch, path: &Path, error: Unreadable) -> Blind {
    if error.is_absent() {
        Blind::NotFound
    } else if launch.in_plugin() && root.metadata(path).is_ok_and(|file| file.mode() & 0o111 == 0) {
        Blind::MultiProg
    } else {
        Blind::Unreadable(error)
    }
}
