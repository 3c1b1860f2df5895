//! Identifies an MPI library from its file, and what the launcher offers it.

use super::command::base_name;
use super::elf::{self, Constants, Elf};
use super::env::Env;
use super::launch::Launch;
use super::loader::{Closure, Object};
use super::settings::{Settings, assignments};
use crate::files::{Reading, Root, noted};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::{Path, PathBuf};

const INIT_SYMBOLS: [&str; 10] = [
    "MPI_Init",
    "MPI_Init_thread",
    "mpi_init_",
    "mpi_init_thread_",
    "mpi_init_f08_",
    "mpi_init_thread_f08_",
    "mpi_init__",
    "mpi_init",
    "mpi_init_thread",
    "MPI_INIT",
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Family {
    OpenMpi,
    Mpich,
    /// The ABI of MPI 5, which either of the two may be behind.
    Standard,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OpenMpi => "Open MPI",
            Self::Mpich => "MPICH",
            Self::Standard => "standard-ABI MPI",
        })
    }
}

/// An MPI whose habits differ from its ancestor's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Derivative {
    Intel,
    Cray,
    Mvapich,
    ParaStation,
    Spectrum,
}

impl fmt::Display for Derivative {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Intel => "Intel MPI",
            Self::Cray => "Cray MPICH",
            Self::Mvapich => "MVAPICH",
            Self::ParaStation => "ParaStation MPI",
            Self::Spectrum => "Spectrum MPI",
        })
    }
}

/// MPICH's banner lies somewhere in megabytes of constants. A launch that fits needs none of it.
#[derive(Clone, Copy, PartialEq)]
pub enum Banner {
    IfNeeded,
    /// Also to name the MPI in a report. No verdict may depend on that.
    ForItsName,
    Always,
}

/// A way for tasks to find each other, named as `srun --mpi=` names it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bootstrap {
    None,
    Pmi2,
    Pmix,
    CrayShasta,
}

impl Bootstrap {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Pmi2 => "pmi2",
            Self::Pmix => "pmix",
            Self::CrayShasta => "cray_shasta",
        }
    }

    pub fn offered(env: &Env) -> Self {
        match () {
            // MPICH's mpiexec, which may itself run in a step with PMIx.
            () if env.has("MPI_LOCALNRANKS")
                && env.has("PMI_FD")
                && !env.has("OMPI_COMM_WORLD_SIZE") =>
            {
                Self::Pmi2
            }
            () if env.has("PMIX_NAMESPACE") => Self::Pmix,
            () if env.has("PMI_FD") || env.has("PMI_PORT") => Self::Pmi2,
            () if env.has("PMI_CONTROL_PORT") || env.has("PALS_APID") => Self::CrayShasta,
            () => Self::None,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Mpi {
    pub path: PathBuf,
    pub family: Option<Family>,
    pub derivative: Option<Derivative>,
    pub version: Option<String>,
    /// From a banner that only a report has read.
    pub full_name: Option<String>,
    /// MPICH's device, such as `ch3:nemesis`.
    pub device: Option<String>,
    /// File names of the libraries that it needs, and of Open MPI's components.
    pub parts: Vec<String>,
    pub components: Option<PathBuf>,
    pub parameters: Settings,
    pub parameter_file: Option<PathBuf>,
    pub built_for: Option<Family>,
    /// `I_MPI_PMI_LIBRARY` names a file that is not there.
    pub lacks_pmi_library: bool,
}

impl Mpi {
    pub fn has(&self, prefix: &str) -> bool {
        self.parts.iter().any(|part| part.starts_with(prefix))
    }

    pub fn name_in_full(&self) -> String {
        self.full_name.clone().unwrap_or_else(|| self.to_string())
    }

    pub fn major(&self) -> Option<u32> {
        self.version_numbers().first().copied()
    }

    pub fn version_numbers(&self) -> Vec<u32> {
        let parts = self
            .version
            .iter()
            .flat_map(|version| version.split(|c: char| !c.is_ascii_digit()));
        parts.map_while(|part| part.parse().ok()).collect()
    }
}

impl fmt::Display for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.derivative, self.family) {
            (Some(derivative), _) => derivative.fmt(f)?,
            (None, Some(family)) => family.fmt(f)?,
            (None, None) => f.write_str("an unknown MPI")?,
        }
        self.version
            .iter()
            .try_for_each(|version| write!(f, " {version}"))
    }
}

/// The core library or one of its language bindings.
pub fn is_mpi_name(name: &str) -> bool {
    [
        "libmpi.so",
        "libmpi_",
        "libmpich",
        "libmpifort",
        "libmpicxx",
    ]
    .iter()
    .any(|prefix| base_name(name.as_ref()).starts_with(prefix))
}

fn is_core(object: &Object) -> bool {
    let name = base_name(object.name.as_ref());
    let cores = ["libmpi.so", "libmpich.so", "libmpi_abi.so", "libmpi_ibm.so"];
    let crays = [
        "libmpi_gnu",
        "libmpi_cray",
        "libmpi_intel",
        "libmpi_nvidia",
        "libmpi_aocc",
        "libmpi_amd",
    ];
    cores
        .iter()
        .chain(&crays)
        .any(|prefix| name.starts_with(prefix))
}

/// What the file that links the MPI shows of its use.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub calls_init: bool,
    pub calls_ucx: bool,
    pub calls_verbs: bool,
    built_for: Option<Family>,
}

pub fn read(
    root: &Root,
    launch: &Launch,
    closure: &Closure,
    caller: Caller,
    banner: Banner,
) -> Option<Reading<Mpi>> {
    let index = closure.objects.iter().skip(1).position(is_core)? + 1;
    Some(identify(root, launch, closure, index, caller, banner))
}

fn identify(
    root: &Root,
    launch: &Launch,
    closure: &Closure,
    index: usize,
    caller: Caller,
    banner: Banner,
) -> Reading<Mpi> {
    let library = &closure.objects[index];
    // From Open MPI 6 on, libmpi is only a front for this one.
    let elf = elf::open_native(
        root,
        &closure.library("libopen_mpi.").unwrap_or(library).path,
    )?;
    let symbols = elf.symbols()?;
    // Open MPI 1.10 really was libmpi.so.12, so the name alone proves nothing.
    let is_renamed = library.linkage.soname.as_deref() != Some(library.name.as_ref());
    let asks_for_mpich =
        library.name.starts_with("libmpich") || library.name == "libmpi.so.12" && is_renamed;
    let mut mpi = Mpi {
        path: library.path.clone(),
        parts: closure
            .with_dependencies(index)
            .iter()
            .map(|object| base_name(object.name.as_ref()).into())
            .collect(),
        built_for: caller.built_for.or(asks_for_mpich.then_some(Family::Mpich)),
        lacks_pmi_library: launch
            .env
            .get("I_MPI_PMI_LIBRARY")
            .is_some_and(|path| path.starts_with('/') && !root.exists(path)),
        ..Mpi::default()
    };
    if mpi.parts[0].starts_with("libmpi_abi") {
        mpi.family = Some(Family::Standard);
    } else if symbols.address("ompi_mpi_comm_world").is_some() {
        mpi.family = Some(Family::OpenMpi);
        let ident = symbols
            .address("ompi_version_string")
            .and_then(|address| elf.string_at(address).ok());
        mpi.version = ident.filter(|ident| is_version(ident));
        mpi.derivative = mpi.parts[0]
            .starts_with("libmpi_ibm")
            .then_some(Derivative::Spectrum);
        read_open_mpi(root, launch, closure, &mut mpi);
    } else {
        mpi.family = symbols.address("MPIR_Dup_fn").map(|_| Family::Mpich);
        let expected = if mpi.has("libpmix.") {
            Bootstrap::Pmix
        } else {
            Bootstrap::Pmi2
        };
        let fits = Bootstrap::offered(&launch.env) == expected
            && (mpi.has("libucp.") || mpi.has("libfabric."));
        let is_needed = mpi.family.is_none()
            || launch.tasks.max(launch.nodes) > 1 && !fits
            || launch.env.has_prefix("I_MPI_");
        if is_needed || banner == Banner::Always {
            read_banner(&elf, &mut mpi);
        } else if banner == Banner::ForItsName {
            let mut named = mpi.clone();
            read_banner(&elf, &mut named);
            mpi.full_name = Some(named.to_string());
        }
    }
    Ok(mpi)
}

pub fn read_caller(root: &Root, file: &Path) -> Caller {
    let Some(symbols) = noted(elf::open_native(root, file).and_then(|elf| elf.symbols())) else {
        return Caller::default();
    };
    let imports = |name: &str| symbols.mentions(name) && symbols.address(name).is_none();
    // Open MPI's handles are addresses in its library, where MPICH's are plain numbers.
    let open_mpi = [
        "ompi_mpi_comm_world",
        "ompi_mpi_comm_self",
        "mpi_fortran_in_place_",
    ]
    .iter()
    .any(|name| symbols.mentions(name));
    Caller {
        calls_init: INIT_SYMBOLS.into_iter().any(imports),
        calls_ucx: imports("ucp_init_version"),
        calls_verbs: imports("ibv_open_device"),
        built_for: open_mpi.then_some(Family::OpenMpi),
    }
}

fn is_version(text: &str) -> bool {
    text.len() <= 16
        && text.starts_with(|c: char| c.is_ascii_digit())
        && text.contains('.')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '.')
}

fn read_banner(elf: &Elf, mpi: &mut Mpi) {
    let markers = [
        ("Intel(R) MPI", Derivative::Intel),
        ("CRAY MPICH", Derivative::Cray),
        ("MVAPICH", Derivative::Mvapich),
        ("ParaStation", Derivative::ParaStation),
    ];
    let wanted: Vec<_> = markers
        .iter()
        .map(|(marker, _)| *marker)
        .chain(["MPICH Version:", "ch3:", "ch4:"])
        .collect();
    let Some(constants) = noted(elf.constants_around(&wanted)) else {
        return;
    };
    mpi.derivative = markers
        .iter()
        .find(|(marker, _)| constants.contains(marker))
        .map(|(_, name)| *name);
    if mpi.derivative.is_some() || constants.contains("MPICH Version:") {
        mpi.family = Some(Family::Mpich);
    }
    let is_device =
        |text: &&str| text.len() < 24 && (text.starts_with("ch3:") || text.starts_with("ch4:"));
    mpi.device = constants
        .strings_with("ch3:")
        .chain(constants.strings_with("ch4:"))
        .find(is_device)
        .map(String::from);
    if mpi.derivative.is_none() {
        mpi.version = mpi
            .device
            .as_deref()
            .and_then(|device| mpich_version(&constants, device));
    }
}

/// The version is a bare string, stored next to the device and the configure line.
fn mpich_version(constants: &Constants, device: &str) -> Option<String> {
    constants
        .strings_near(device, 8192)
        .find(|text| is_version(text) && text.starts_with(['3', '4', '5', '6']))
        .map(String::from)
}

fn read_open_mpi(root: &Root, launch: &Launch, closure: &Closure, mpi: &mut Mpi) {
    let real = root.resolve(&mpi.path).unwrap_or(mpi.path.clone());
    let Some(dir) = real.parent() else { return };
    // Debian moves the components and the configuration; other builds keep them under the prefix.
    let candidates = [
        "openmpi/lib/openmpi3",
        "openmpi/lib/openmpi40",
        "openmpi3",
        "openmpi40",
        "openmpi",
    ];
    // Its compiled-in path starts with /usr, also in an image that has it below /lib.
    let in_usr = dir
        .strip_prefix("/")
        .ok()
        .filter(|_| dir.starts_with("/lib"))
        .map(|dir| Path::new("/usr").join(dir));
    let dirs = [dir].into_iter().chain(in_usr.as_deref());
    for candidate in dirs.flat_map(|dir| candidates.map(|candidate| dir.join(candidate))) {
        let names = root.list(&candidate).unwrap_or_default();
        if names.iter().any(|name| name.starts_with("mca_")) {
            mpi.parts.extend(names);
            mpi.components = Some(candidate);
            break;
        }
    }
    if mpi.version.is_none() && closure.library("libopen-pal.so.80").is_some() {
        mpi.version = Some("5".into());
    }
    let prefix = launch
        .env
        .raw("OPAL_PREFIX")
        .map_or(dir.join(".."), PathBuf::from);
    let packaged =
        dir.starts_with("/usr/lib") || dir.starts_with("/lib") || dir.starts_with("/usr/lib64");
    let system = [
        "/etc/openmpi".into(),
        format!("/etc/openmpi-{}", std::env::consts::ARCH).into(),
    ];
    let dirs = [prefix.join("etc")]
        .into_iter()
        .chain(system.into_iter().filter(|_| packaged));
    let dirs: Vec<_> = dirs.collect();
    let find = |name: &str| {
        let file = dirs
            .iter()
            .map(|dir| dir.join(name))
            .find(|file| root.exists(file))?;
        root.resolve(&file).ok()
    };
    mpi.parameter_file = find("openmpi-mca-params.conf");
    let overriding = find("openmpi-mca-params-override.conf");
    mpi.parameters = read_parameters(
        root,
        launch,
        overriding.as_deref(),
        mpi.parameter_file.as_deref(),
    );
}

fn read_parameters(
    root: &Root,
    launch: &Launch,
    overriding: Option<&Path>,
    system: Option<&Path>,
) -> Settings {
    // The last line for a name wins.
    fn parse(text: &str) -> Vec<(&str, &str)> {
        assignments(
            text.lines()
                .rev()
                .filter(|line| !line.trim_start().starts_with('#')),
        )
    }
    let mut settings = Settings::default();
    overriding
        .iter()
        .for_each(|path| settings.add_file(root, path, parse));
    settings.add_variables(launch, "OMPI_MCA_", false);
    let personal = launch
        .home()
        .map(|home| home.join(".openmpi/mca-params.conf"));
    for path in personal.as_deref().into_iter().chain(system) {
        settings.add_file(root, path, parse);
    }
    settings.keep_only(|name| {
        ["pml", "mtl", "btl", "opal_common_"]
            .iter()
            .any(|start| name.starts_with(start))
    });
    settings
}
