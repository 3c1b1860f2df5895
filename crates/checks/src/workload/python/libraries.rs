//! From a program's imports to the MPI and the NCCL that it will load.

use super::environment::Environment;
use super::imports::{self, Imports};
use super::invocation::Invocation;
use crate::files::{Root, noted};
use crate::workload::elf;
use crate::workload::launch::{Change, Launch};
use crate::workload::loader::Closure;
use crate::workload::model::{Blind, Cuda, Evidence, Stack, Workload};
use crate::workload::mpi::{self, Banner, Caller};
use crate::workload::program::{NCCL, Program};
use std::path::{Path, PathBuf};

const BUILT_ON_TORCH: &str = "torch torchvision torchaudio torch_geometric transformers accelerate deepspeed lightning \
    pytorch_lightning timm diffusers peft trl vllm ultralytics sentence_transformers";
const STARTS_MPI: [&str; 4] = [
    "mpi4py.MPI",
    "mpi4py.futures",
    "mpi4py.bench",
    "mpi4py.util.pkl5",
];

struct Reader<'a> {
    root: &'a Root,
    launch: &'a Launch,
    environment: Environment,
    invocation: &'a Invocation,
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
    let environment = interpreter
        .map(|path| Environment::of(root, launch, path, invocation))
        .unwrap_or_default();
    let mut workload = Workload {
        blind: Some(Blind::Python),
        ..Workload::default()
    };
    let imports =
        imports::follow(root, launch, &environment, &invocation.target).unwrap_or_else(|error| {
            workload.unseen = Some(error.to_string());
            Imports::default()
        });
    launch.overridden.extend(
        imports
            .sources
            .iter()
            .flat_map(|source| source.variables())
            .take(256)
            .map(String::from),
    );
    (workload.is_plain_python, workload.is_one_python_process) =
        (imports.are_plain(), imports.are_of_one_process());
    launch.differs_by_task |= imports.pick_their_own_work(launch);
    launch.sets_limits |= imports.mentions("setrlimit");
    if ["file://", "tcp://", "store="]
        .iter()
        .any(|meeting_place| imports.mentions(meeting_place))
    {
        launch.overridden.insert("MASTER_ADDR".into());
    }
    // The interpreter's own libraries lead nowhere, but its RPATH is handed down.
    let linkage = interpreter.and_then(|path| {
        Some((
            path,
            noted(elf::open_native(root, path).and_then(|elf| elf.linkage()))?,
        ))
    });
    let closure = match linkage {
        Some((path, linkage)) => Closure::load(
            root,
            launch,
            path,
            elf::Linkage {
                needed: Vec::new(),
                ..linkage
            },
            false,
        ),
        None => Closure::empty(root, launch),
    };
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
    let Reader {
        closure,
        mut workload,
        ..
    } = reader;
    workload.nccl_path = closure
        .library("libnccl.")
        .or(closure.library("librccl."))
        .map(|nccl| nccl.path.to_string_lossy().into_owned());
    Program {
        workload,
        closure: Some(closure),
    }
}

/// For a process that runs. It may have left the directory in which it was started.
pub fn is_a_running_farm(root: &Root, launch: &Launch, invocation: &Invocation) -> bool {
    let target = invocation.behind_mpi4py();
    let dirs = launch
        .env
        .raw("PWD")
        .map(PathBuf::from)
        .into_iter()
        .chain([launch.cwd.clone()]);
    dirs.filter_map(|cwd| {
        imports::follow(
            root,
            &Launch {
                cwd,
                ..launch.clone()
            },
            &Environment::default(),
            &target,
        )
        .ok()
    })
    .any(|imports| imports.pick_their_own_work(launch))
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
        let Some(is_certain) = STARTS_MPI
            .iter()
            .filter_map(|module| self.imports.has(module))
            .max()
        else {
            return;
        };
        let is_off = |value: &str| {
            matches!(
                value.to_ascii_lowercase().as_str(),
                "0" | "no" | "off" | "false"
            )
        };
        let does_not_start_it = self
            .imports
            .sources
            .iter()
            .any(|source| source.turns_off_mpi())
            || self
                .launch
                .env
                .get("MPI4PY_RC_INITIALIZE")
                .is_some_and(is_off);
        let package = self.package("mpi4py");
        if does_not_start_it && !self.imports.mentions("MPI.Init")
            || package.is_none() && !self.may_be_installed_later()
        {
            return;
        }
        self.workload.note(
            Stack::Mpi,
            if is_certain && !does_not_start_it {
                Evidence::Called
            } else {
                Evidence::Loadable
            },
        );
        let Some(module) = package.and_then(|package| self.mpi_module(&package)) else {
            return;
        };
        self.closure.dlopen(self.root, &module, 0);
        self.workload.mpi = mpi::read(
            self.root,
            self.launch,
            &self.closure,
            Caller::default(),
            banner,
        );
        // A `try` around the import lets the program go on without it.
        let finds_its_own = ["sys.path", "addsitedir", "CDLL"]
            .iter()
            .any(|text| self.imports.mentions(text));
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
        let of_family = |family: &str| {
            names
                .iter()
                .find(|name| name.starts_with(&format!("MPI.{family}.")))
        };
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
            false => ["libmpi.so", "libmpi.so.12", "libmpi.so.40"]
                .map(|name| place.join(name))
                .into(),
        };
        let index = places
            .into_iter()
            .take(8)
            .flat_map(files_in)
            .find_map(|file| self.closure.dlopen(self.root, file, 0))?;
        let is_open_mpi = self.closure.objects[index]
            .linkage
            .soname
            .as_ref()
            .is_some_and(|name| name == "libmpi.so.40");
        Some(if is_open_mpi { "openmpi" } else { "mpich" })
    }

    fn has_gpus(&self) -> bool {
        self.launch
            .env
            .number("SLURM_GPUS_ON_NODE")
            .map_or(!self.launch.in_slurm(), |count| count > 0)
    }

    fn mentions_any(&self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.imports.mentions(text))
    }

    /// An argument such as `--backend=gloo` overrules what the source names.
    fn names_backend(&self, name: &str, other: &str) -> bool {
        let is_given = |name: &str| {
            let mut values = self
                .invocation
                .arguments
                .iter()
                .filter_map(|word| word.to_str()?.rsplit('=').next());
            values.any(|value| {
                value == name || name == "gloo" && ["--cpu", "--use_cpu"].contains(&value)
            })
        };
        is_given(name)
            || !is_given(other)
                && self
                    .imports
                    .sources
                    .iter()
                    .any(|source| source.names_backend(name))
    }

    fn forms_group(&self) -> bool {
        let has_lightning = self
            .imports
            .has("lightning")
            .or(self.imports.has("pytorch_lightning"))
            .is_some();
        self.mentions_any(&["init_process_group", "init_device_mesh", "deepspeed.init"])
            || has_lightning && self.launch.tasks > 1 && self.mentions_any(&["Trainer(", "Fabric("])
            || self.launch.env.has("LOCAL_RANK") && self.imports.mentions("Accelerator(")
    }

    fn torch(&mut self) {
        let has_launcher = self.launch.ranks.is_some();
        if !has_launcher
            && BUILT_ON_TORCH
                .split_whitespace()
                .all(|package| self.imports.has(package).is_none())
        {
            return;
        }
        // Processes that it spawns itself may well stay on their node.
        let forms_group = self.forms_group() && (has_launcher || !self.imports.mentions("spawn"));
        // Scripts commonly form their group only if there are other ranks.
        let has_peers = has_launcher
            || self.launch.tasks > 1
            || self.launch.nodes > 1
            || self.launch.env.has("WORLD_SIZE");
        let meets = has_launcher || forms_group && has_peers;
        self.workload.note(
            Stack::Torch,
            if meets {
                Evidence::Called
            } else {
                Evidence::Loadable
            },
        );
        let (names_nccl, names_gloo) = (
            self.names_backend("nccl", "gloo"),
            self.names_backend("gloo", "nccl"),
        );
        self.workload.uses_gloo = names_gloo && !names_nccl || !self.has_gpus();
        if !self.has_gpus() {
            self.workload.needs_a_gpu =
                forms_group && names_nccl && !names_gloo && !self.imports.mentions("is_available");
            return;
        }
        let is_for_gpus = match self.package("torch") {
            Some(package) => self.load_torch(&package),
            None => self.may_be_installed_later(),
        };
        if is_for_gpus && !self.workload.uses_gloo {
            self.workload.note(Stack::Gpu, Evidence::Loadable);
            // With GPUs, NCCL is the default. Importing torch does not prove that it will be used.
            let is_used = meets && (forms_group && names_nccl || self.launch.spans_nodes());
            self.workload.note(
                Stack::Nccl,
                if is_used {
                    Evidence::Called
                } else {
                    Evidence::Loadable
                },
            );
        }
    }

    /// Whether this torch is built for GPUs. It has an NCCL then, which may be linked into it.
    fn load_torch(&mut self, package: &Path) -> bool {
        // Its other libraries are many, and lead nowhere. Debian's also links an MPI that it never starts.
        let wanted = if self.workload.uses_gloo { &[] } else { NCCL };
        let mut libraries = ["libtorch_cuda.so", "libtorch_hip.so"]
            .into_iter()
            .map(|name| package.join("lib").join(name));
        let Some(needed) =
            libraries.find_map(|library| self.closure.dlopen_for(self.root, &library, wanted))
        else {
            return false;
        };
        self.workload.cuda = Cuda::among(needed.iter().map(|name| &**name), Some("torch"));
        if !self.workload.uses_gloo && !NCCL.iter().any(|name| self.closure.library(name).is_some())
        {
            self.load_wheels_nccl();
        }
        true
    }

    fn load_wheels_nccl(&mut self) -> bool {
        const LIBRARY: &str = "nvidia/nccl/lib/libnccl.so.2";
        let home = self.environment.home_of(self.root, LIBRARY);
        home.is_some_and(|home| {
            self.closure
                .dlopen(self.root, home.join(LIBRARY), 0)
                .is_some()
        })
    }

    /// The driver must serve each of a program's packages.
    fn note_cuda(&mut self, package: &str, major: Option<u32>) {
        if let Some(major) = major.filter(|major| {
            self.workload
                .cuda
                .as_ref()
                .is_none_or(|known| known.major < *major)
        }) {
            self.workload.cuda = Some(Cuda {
                package: Some(package.into()),
                major,
            });
        }
    }

    /// Only the name of its wheel tells, as in `cupy_cuda12x`.
    fn cupy(&mut self) {
        let home = self
            .imports
            .has("cupy")
            .filter(|_| self.has_gpus())
            .and_then(|_| self.environment.home_of(self.root, "cupy"));
        let names = home
            .and_then(|home| noted(self.root.list(home)))
            .unwrap_or_default();
        let major = names
            .iter()
            .filter_map(|name| name.strip_prefix("cupy_cuda")?.get(..2)?.parse().ok())
            .min();
        self.note_cuda("cupy", major);
    }

    fn jax(&mut self) {
        let is_imported = self
            .imports
            .has("jax")
            .or(self.imports.has("flax"))
            .is_some();
        if is_imported && self.has_gpus() {
            let major =
                (11..=13).find(|major| self.package(&format!("jax_cuda{major}_plugin")).is_some());
            self.note_cuda("jax", major);
        }
        if is_imported
            && self.has_gpus()
            && (self.load_wheels_nccl() || self.may_be_installed_later())
        {
            self.workload.note(Stack::Gpu, Evidence::Loadable);
            let is_called = self.imports.mentions("distributed.initialize");
            self.workload.note(
                Stack::Nccl,
                if is_called {
                    Evidence::Called
                } else {
                    Evidence::Loadable
                },
            );
        }
    }
}
