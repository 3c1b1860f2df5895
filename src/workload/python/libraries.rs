//! From a program's imports to the MPI and the NCCL that it will load.

use super::environment::Environment;
use super::imports::{self, Imports};
use super::invocation::Invocation;
use crate::files::{Root, noted};
use crate::workload::elf;
use crate::workload::launch::{Change, Launch};
use crate::workload::loader::Closure;
use crate::workload::model::{Blind, Evidence, Stack, Workload};
use crate::workload::mpi::{self, Banner, Caller};
use crate::workload::program::Program;
use std::path::{Path, PathBuf};

const BUILT_ON_TORCH: [&str; 8] = [
    "torch",
    "torchvision",
    "transformers",
    "accelerate",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
    "timm",
];

const STARTS_MPI: [&str; 4] = ["mpi4py.MPI", "mpi4py.futures", "mpi4py.bench", "mpi4py.util.pkl5"];

struct Reader<'a> {
    root: &'a Root,
    launch: &'a Launch,
    environment: Environment,
    imports: Imports,
    closure: Closure,
    workload: Workload,
}

/// `interpreter` is `None` if it is not there yet, as before a `module load`.
pub fn read(
    root: &Root,
    launch: &mut Launch,
    interpreter: Option<&Path>,
    invocation: &Invocation,
    banner: Banner,
) -> Program {
    let environment =
        interpreter.map(|path| Environment::of(root, launch, path, invocation)).unwrap_or_default();
    let mut workload = Workload { blind: Some(Blind::Python), ..Workload::default() };
    let imports = imports::follow(root, launch, &environment, &invocation.target).unwrap_or_else(|error| {
        workload.unseen = Some(error.to_string());
        Imports::default()
    });
    launch
        .overridden
        .extend(imports.sources.iter().flat_map(|source| source.variables()).take(256).map(String::from));
    launch.sets_limits |= imports.mentions("setrlimit");
    if ["file://", "tcp://", "store="].iter().any(|meeting_place| imports.mentions(meeting_place)) {
        launch.overridden.insert("MASTER_ADDR".into());
    }
    // The interpreter's own libraries lead nowhere, but its RPATH is handed down.
    let linkage = interpreter
        .and_then(|path| Some((path, noted(elf::open_native(root, path).and_then(|elf| elf.linkage()))?)));
    let closure = match linkage {
        Some((path, linkage)) => {
            Closure::load(root, launch, path, elf::Linkage { needed: Vec::new(), ..linkage }, false)
        }
        None => Closure::empty(root, launch),
    };
    let mut reader = Reader { root, launch, environment, imports, closure, workload };
    reader.mpi4py(banner);
    reader.torch();
    reader.jax();
    let Reader { closure, mut workload, .. } = reader;
    workload.nccl_path = closure
        .library("libnccl.")
        .or(closure.library("librccl."))
        .map(|nccl| nccl.path.to_string_lossy().into_owned());
    Program { workload, closure: Some(closure) }
}

impl Reader<'_> {
    fn package(&self, name: &str) -> Option<PathBuf> {
        let home = self.environment.home_of(self.root, name);
        log::debug!("the package {name} is in {home:?}");
        home.map(|home| home.join(name))
    }

    fn may_be_installed_later(&self) -> bool {
        self.launch.change == Change::Likely
    }

    fn mpi4py(&mut self, banner: Banner) {
        let Some(is_certain) = STARTS_MPI.iter().filter_map(|module| self.imports.has(module)).max() else {
            return;
        };
        let is_off =
            |value: &str| matches!(value.to_ascii_lowercase().as_str(), "0" | "no" | "off" | "false");
        let does_not_start_it = self.imports.sources.iter().any(|source| source.turns_off_mpi())
            || self.launch.env.get("MPI4PY_RC_INITIALIZE").is_some_and(is_off);
        let package = self.package("mpi4py");
        if does_not_start_it && !self.imports.mentions("MPI.Init")
            || package.is_none() && !self.may_be_installed_later()
        {
            return;
        }
        self.workload.note(
            Stack::Mpi,
            if is_certain && !does_not_start_it { Evidence::Called } else { Evidence::Loadable },
        );
        let Some(module) = package.and_then(|package| self.mpi_module(&package)) else { return };
        self.closure.dlopen(self.root, &module, 0);
        self.workload.mpi = mpi::read(self.root, self.launch, &self.closure, Caller::default(), banner);
        // A `try` around the import lets the program go on without it.
        let finds_its_own = ["sys.path", "addsitedir", "CDLL"].iter().any(|text| self.imports.mentions(text));
        if is_certain && !finds_its_own {
            (self.workload.missing, self.workload.doubts) =
                (self.closure.missing.clone(), self.closure.doubts.clone());
        }
    }

    /// A build from source has one. A wheel has one for each family, and goes by the MPI that it can load.
    fn mpi_module(&mut self, package: &Path) -> Option<PathBuf> {
        let tag = format!(".cpython-{}", self.environment.version.replace('.', ""));
        let mut names = noted(self.root.list(package))?;
        names.retain(|name| {
            name.starts_with("MPI.")
                && name.ends_with(".so")
                && (name.contains(&tag) || !name.contains(".cpython-"))
        });
        let of_family = |family: &str| names.iter().find(|name| name.starts_with(&format!("MPI.{family}.")));
        if of_family("mpich").is_none() || of_family("openmpi").is_none() {
            return names.first().map(|name| package.join(name));
        }
        let family = match self
            .launch
            .env
            .get("MPI4PY_MPIABI")
            .map(|name| name.to_ascii_lowercase().replace([' ', '-', '_'], ""))
        {
            Some(name) if name == "openmpi" => "openmpi",
            Some(_) => "mpich",
            None => self.family_of_first_libmpi()?,
        };
        of_family(family).map(|name| package.join(name))
    }

    fn family_of_first_libmpi(&mut self) -> Option<&'static str> {
        let own = self
            .environment
            .prefixes
            .iter()
            .filter(|prefix| *prefix != Path::new("/usr"))
            .map(|prefix| prefix.join("lib"));
        let places: Vec<_> = match self.launch.env.raw("MPI4PY_LIBMPI") {
            Some(list) => std::env::split_paths(list).collect(),
            None => own.chain([PathBuf::new()]).collect(),
        };
        let files_in = |place: PathBuf| match place
            .file_name()
            .is_some_and(|name| name.to_string_lossy().contains(".so"))
        {
            true => vec![place],
            false => ["libmpi.so", "libmpi.so.12", "libmpi.so.40"].map(|name| place.join(name)).into(),
        };
        let index = places
            .into_iter()
            .take(8)
            .flat_map(files_in)
            .find_map(|file| self.closure.dlopen(self.root, file, 0))?;
        let is_open_mpi =
            self.closure.objects[index].linkage.soname.as_ref().is_some_and(|name| name == "libmpi.so.40");
        Some(if is_open_mpi { "openmpi" } else { "mpich" })
    }

    fn has_gpus(&self) -> bool {
        self.launch.env.number("SLURM_GPUS_ON_NODE").map_or(!self.launch.in_slurm(), |count| count > 0)
    }

    fn names_backend(&self, name: &str) -> bool {
        [format!("{name}\""), format!("{name}'"), format!("Backend.{}", name.to_uppercase())]
            .iter()
            .any(|text| self.imports.mentions(text))
    }

    fn torch(&mut self) {
        if self.launch.ranks.is_none()
            && BUILT_ON_TORCH.iter().all(|package| self.imports.has(package).is_none())
        {
            return;
        }
        let forms_group = self.imports.mentions("init_process_group");
        // Processes that it spawns itself may well stay on their node.
        let is_certain = self.launch.ranks.is_some() || forms_group && !self.imports.mentions("spawn");
        self.workload.note(Stack::Torch, if is_certain { Evidence::Called } else { Evidence::Loadable });
        let names_nccl = self.names_backend("nccl");
        self.workload.uses_gloo = self.names_backend("gloo") && !names_nccl || !self.has_gpus();
        if self.workload.uses_gloo {
            return;
        }
        let has_nccl = match self.package("torch") {
            Some(package) => self.load_torchs_nccl(&package),
            None => self.may_be_installed_later(),
        };
        if has_nccl {
            self.workload.note(Stack::Gpu, Evidence::Loadable);
            // Importing torch does not prove that NCCL will be used.
            self.workload.note(
                Stack::Nccl,
                if is_certain && forms_group && names_nccl { Evidence::Called } else { Evidence::Loadable },
            );
        }
    }

    /// Whether this torch is built for GPUs. It has an NCCL then, which may be linked into it.
    fn load_torchs_nccl(&mut self, package: &Path) -> bool {
        // Its other libraries are many, and lead nowhere. Debian's also links an MPI that it never starts.
        let mut libraries =
            ["libtorch_cuda.so", "libtorch_hip.so"].into_iter().map(|name| package.join("lib").join(name));
        let is_for_gpus =
            libraries.any(|library| self.closure.dlopen_for(self.root, &library, &["libnccl.", "librccl."]));
        if is_for_gpus
            && self.closure.library("libnccl.").is_none()
            && self.closure.library("librccl.").is_none()
        {
            self.load_wheels_nccl();
        }
        is_for_gpus
    }

    fn load_wheels_nccl(&mut self) -> bool {
        const LIBRARY: &str = "nvidia/nccl/lib/libnccl.so.2";
        let home = self.environment.home_of(self.root, LIBRARY);
        home.is_some_and(|home| self.closure.dlopen(self.root, home.join(LIBRARY), 0).is_some())
    }

    fn jax(&mut self) {
        let is_imported = self.imports.has("jax").or(self.imports.has("flax")).is_some();
        if is_imported && self.has_gpus() && (self.load_wheels_nccl() || self.may_be_installed_later()) {
            self.workload.note(Stack::Gpu, Evidence::Loadable);
            let is_called = self.imports.mentions("distributed.initialize");
            self.workload.note(Stack::Nccl, if is_called { Evidence::Called } else { Evidence::Loadable });
        }
    }
}
