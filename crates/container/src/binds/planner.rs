//! An image and the host, and the plan of binds between them.

use checks::files::Root;
use checks::probe::rdma::{self, Fabric};
use checks::probe::verbs::{Provider, Verbs};
use checks::workload::loader::{Closure, Object, is_runtime};
use checks::workload::mpi::{self, Banner};
use checks::workload::program::Program;
use checks::workload::{Blind, Env, Front, Launch, command, elf};
use serde::Serialize;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// An MPI program links one of these, whatever its language.
pub const CORE_LIBRARIES: [&str; 4] = [
    "libmpi.so.40",
    "libmpich.so.12",
    "libmpi.so.12",
    "libmpi_abi.so.1",
];
/// A step hands the host's variables to the container, and those with these prefixes steer the transport.
const STEERING: [&str; 5] = ["UCX_", "OMPI_MCA_", "FI_", "I_MPI_", "NCCL_"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Model {
    /// The host's MPI replaces the image's
    Hybrid,
    /// The image's own MPI, started by Slurm's PMI
    Pmi,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_device: bool,
}

/// The mounts and the variables that a container must get.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Plan {
    pub binds: Vec<Bind>,
    pub env: BTreeMap<&'static str, String>,
    /// This lists all that was asked for, also the libraries that need no bind since their folder has one.
    #[serde(skip)]
    pub sources: Vec<PathBuf>,
}

/// What is known of an image and of the host, from which the plans are made.
pub struct Planner {
    pub image: Root,
    pub host: Root,
    pub fabric: Fabric,
    /// This is what runs in the container, with the image's own environment.
    pub inside: Launch,
    pub outside: Launch,
    /// This is the program as the image has it, without any bind.
    pub program: Program,
    /// If no program is named, this is the library that one would link.
    pub library: Option<PathBuf>,
    pub host_mpi: Option<PathBuf>,
    pub libc: Option<Object>,
}

impl Planner {
    /// `library_path` is the image's own `LD_LIBRARY_PATH`.
    pub fn new(
        mut image: Root,
        program: Option<&OsStr>,
        library_path: Option<&OsStr>,
        host_mpi: Option<PathBuf>,
    ) -> Result<Self, String> {
        let host = Root::host();
        let outside = Launch::new(Front::Command, Vec::new(), Env::of_this_process());
        let mut env: Env = STEERING
            .iter()
            .flat_map(|prefix| outside.env.with_prefix(prefix))
            .collect();
        if let Some(dirs) = library_path {
            env.set("LD_LIBRARY_PATH".as_ref(), dirs);
        }
        let inside = Launch {
            argv: program.into_iter().map(Into::into).collect(),
            env,
            cwd: "/".into(),
            ..Launch::default()
        };
        // Every runtime gives a container these.
        for dir in ["/proc", "/sys", "/dev/shm"].map(Path::new) {
            image.mount(dir, Some(dir));
        }
        let mut bare = Closure::empty(&image, &inside);
        let libc = bare
            .dlopen(&image, "libc.so.6", 0)
            .map(|index| bare.objects[index].clone());
        let library = match program {
            Some(_) => None,
            None => Some(find_core_library(&image, &inside).ok_or(
                "found no MPI library in the image; name the program, or give --library-path",
            )?),
        };
        let program = load(&image, &inside, library.as_deref());
        let fabric = rdma::read(&host, false);
        let planner = Self {
            image,
            host,
            fabric,
            inside,
            outside,
            program,
            library,
            host_mpi,
            libc,
        };
        planner.vet_program()?;
        Ok(planner)
    }

    fn vet_program(&self) -> Result<(), String> {
        let name = &self.program.workload.name;
        let hidden = |what| {
            Err(format!(
                "{name} is {what}, so its MPI cannot be seen; name a program that links MPI, or name no program"
            ))
        };
        match &self.program.workload.blind {
            None if self.wanted_libraries().is_empty() => Err(format!(
                "{name} links no MPI; name a program that links MPI, or name no program"
            )),
            None => Ok(()),
            Some(Blind::Static) => hidden("a static program"),
            Some(Blind::Script | Blind::Python) => hidden("a script"),
            Some(Blind::Unreadable(error)) => Err(error.to_string()),
            Some(_) => Err(format!(
                "{name} is not in the image; give its path inside the image"
            )),
        }
    }

    /// Lists the names of the MPI libraries that the program asks for, whether or not the image has them.
    pub fn wanted_libraries(&self) -> Vec<String> {
        let Some(closure) = &self.program.closure else {
            return Vec::new();
        };
        let found = closure.objects.iter().skip(1).map(|object| &object.name);
        let missing = closure.missing.iter().map(|missing| &missing.name);
        found
            .chain(missing)
            .filter(|name| mpi::is_mpi_name(name))
            .map(|name| command::base_name(name.as_ref()).into())
            .collect()
    }

    /// A library that needs a newer glibc than the image's does not load.
    pub fn vet_glibc(&self, plan: &Plan) -> Result<(), String> {
        let needs = plan
            .sources
            .iter()
            .filter_map(|source| Some((newest_glibc(&self.host, source)?, source)));
        let Some((needed, library)) = needs.max_by_key(|(needed, _)| *needed) else {
            return Ok(());
        };
        let library = library.display();
        let libc = self.libc.as_ref();
        match libc.and_then(|libc| newest_glibc(&self.image, &libc.path)) {
            Some(offered) if offered >= needed => Ok(()),
            Some(offered) => Err(format!(
                "the host's {library} needs glibc 2.{needed}, and the image has 2.{offered}"
            )),
            None => Err(format!(
                "the host's {library} needs glibc, and the image has none"
            )),
        }
    }

    pub fn image_lacks(&self, name: &str) -> bool {
        Closure::empty(&self.image, &self.inside)
            .dlopen(&self.image, name, 0)
            .is_none()
    }

    /// The C library is always the image's own, and so are the compiler's libraries if it has them.
    pub fn may_bind(&self, object: &Object) -> bool {
        let is_compilers = ["libgcc_s.", "libstdc++."]
            .iter()
            .any(|name| object.name.starts_with(name));
        if !is_runtime(&object.name) {
            return true;
        }
        is_compilers && self.image_lacks(&object.name)
    }
}

impl Plan {
    /// Adds the bind, unless an earlier one already covers its target.
    pub fn add(&mut self, bind: Bind) {
        let covers = |earlier: &Bind| {
            let is_in_place = earlier.source == earlier.target;
            let is_inside = bind.target.starts_with(&earlier.target);
            earlier.target == bind.target || (is_in_place && is_inside)
        };
        if !self.binds.iter().any(covers) {
            self.binds.push(bind);
        }
    }

    pub fn bind(&mut self, source: &Path, target: &Path) {
        self.sources.push(source.into());
        self.add(Bind {
            source: source.into(),
            target: target.into(),
            is_device: false,
        });
    }

    /// Binds the files that tell libibverbs to load the providers of the host's adapters.
    pub fn bind_driver_files(&mut self, host: &Verbs, config_dir: &Path) {
        let Some(Ok(layout)) = &host.layout else {
            return;
        };
        for (name, provider) in &host.providers {
            if !matches!(provider, Provider::Loads(_)) {
                continue;
            }
            let file = format!("{name}.driver");
            let source = layout.config_dir.join(&file);
            if source.exists() {
                self.bind(&source, &config_dir.join(&file));
            }
        }
    }
}

/// Returns the highest N of the `GLIBC_2.N` versions that the file names.
fn newest_glibc(root: &Root, path: &Path) -> Option<u32> {
    let elf = elf::open_native(root, path).ok()?;
    elf.symbols().ok()?.newest_glibc()
}

/// Returns the name of the first of `CORE_LIBRARIES` that the loader finds.
pub fn find_core_library(root: &Root, launch: &Launch) -> Option<PathBuf> {
    let mut closure = Closure::empty(root, launch);
    CORE_LIBRARIES
        .iter()
        .find(|name| closure.dlopen(root, name, 0).is_some())
        .map(PathBuf::from)
}

/// Reads the launch's program, or makes up one that links `library`.
pub fn load(root: &Root, launch: &Launch, library: Option<&Path>) -> Program {
    match library {
        Some(library) => Program::linking(root, launch, library, Banner::Always),
        None => checks::workload::walk::read(root, &mut launch.clone(), Banner::Always),
    }
}
