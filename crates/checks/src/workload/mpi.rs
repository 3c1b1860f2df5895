//! Identifies an MPI library from its file, and what the launcher offers it.

mod bootstrap;
mod caller;
mod mpich;
mod open_mpi;

pub use bootstrap::Bootstrap;
pub use caller::{Caller, read_caller};

use super::command::base_name;
use super::elf;
use super::launch::Launch;
use super::loader::{Closure, Object};
use super::options::starts_with_any;
use super::settings::Settings;
use crate::files::{Reading, Root};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::PathBuf;

/// The names of an MPI's core library and of its language bindings start like this.
const LIBRARIES: &[&str] = &[
    "libmpi.so",
    "libmpi_",
    "libmpich",
    "libmpifort",
    "libmpicxx",
];
const CORES: &[&str] = &["libmpi.so", "libmpich.so", "libmpi_abi.so", "libmpi_ibm.so"];
/// Cray has a core library for each compiler.
const CRAYS_CORES: &[&str] = &[
    "libmpi_gnu",
    "libmpi_cray",
    "libmpi_intel",
    "libmpi_nvidia",
    "libmpi_aocc",
    "libmpi_amd",
];

/// The binary interface of an MPI. A program that is built for one does not run on another.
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

/// When to read MPICH's banner, which lies somewhere in megabytes of constants. A launch that fits
/// needs none of it.
#[derive(Clone, Copy, PartialEq)]
pub enum Banner {
    IfNeeded,
    /// It is also read to name the MPI in a report. No verdict may depend on that.
    ForItsName,
    Always,
}

/// What is known of an MPI library and its configuration.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Mpi {
    pub path: PathBuf,
    pub family: Option<Family>,
    pub derivative: Option<Derivative>,
    pub version: Option<String>,
    /// The name from a banner that only a report has read.
    pub full_name: Option<String>,
    /// MPICH's device, such as `ch3:nemesis`.
    pub device: Option<String>,
    /// File names of the libraries that it needs, and of Open MPI's components.
    pub parts: Vec<String>,
    /// The directory of Open MPI's components.
    pub components: Option<PathBuf>,
    pub parameters: Settings,
    pub parameter_file: Option<PathBuf>,
    /// The family that the program was built for, if that shows.
    pub built_for: Option<Family>,
    /// `I_MPI_PMI_LIBRARY` names a file that is not there.
    pub lacks_pmi_library: bool,
}

impl Mpi {
    /// Whether the name of one of its `parts` starts with `prefix`.
    pub fn has(&self, prefix: &str) -> bool {
        self.parts.iter().any(|part| part.starts_with(prefix))
    }

    /// The most exact name that is known, for a report.
    pub fn name_in_full(&self) -> String {
        self.full_name.clone().unwrap_or_else(|| self.to_string())
    }

    pub fn major(&self) -> Option<u32> {
        self.version_numbers().first().copied()
    }

    /// The numbers with which its version starts.
    pub fn version_numbers(&self) -> Vec<u32> {
        let version = self.version.as_deref().unwrap_or_default();
        let parts = version.split(|c: char| !c.is_ascii_digit());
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
        if let Some(version) = &self.version {
            write!(f, " {version}")?;
        }
        Ok(())
    }
}

/// Whether it names the core library of an MPI, or one of its language bindings.
pub fn is_mpi_name(name: &str) -> bool {
    starts_with_any(base_name(name.as_ref()), LIBRARIES)
}

fn is_core(object: &Object) -> bool {
    let name = base_name(object.name.as_ref());
    starts_with_any(name, CORES) || starts_with_any(name, CRAYS_CORES)
}

/// Identifies the MPI in `closure`, or returns `None` if it has none.
pub fn read(
    root: &Root,
    launch: &Launch,
    closure: &Closure,
    caller: Caller,
    banner: Banner,
) -> Option<Reading<Mpi>> {
    let index = closure.position_where(is_core)?;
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
    let implementation = closure.library("libopen_mpi.").unwrap_or(library);
    let elf = elf::open_native(root, &implementation.path)?;
    let symbols = elf.symbols()?;
    let parts = closure.with_dependencies(index);
    let mut mpi = Mpi {
        path: library.path.clone(),
        parts: parts
            .iter()
            .map(|part| base_name(part.name.as_ref()).into())
            .collect(),
        built_for: caller.built_for,
        lacks_pmi_library: lacks_pmi_library(root, launch),
        ..Mpi::default()
    };
    if mpi.built_for.is_none() && is_asked_for_as_mpich(library) {
        mpi.built_for = Some(Family::Mpich);
    }
    if mpi.parts[0].starts_with("libmpi_abi") {
        mpi.family = Some(Family::Standard);
    } else if symbols.address("ompi_mpi_comm_world").is_some() {
        open_mpi::identify(&elf, &symbols, &mut mpi);
        open_mpi::read_installation(root, launch, closure, &mut mpi);
    } else {
        mpich::identify(&elf, &symbols, launch, banner, &mut mpi);
    }
    Ok(mpi)
}

fn is_asked_for_as_mpich(library: &Object) -> bool {
    // Open MPI 1.10 really was libmpi.so.12, so the name alone proves nothing.
    let is_renamed = library.linkage.soname.as_deref() != Some(library.name.as_ref());
    library.name.starts_with("libmpich") || (library.name == "libmpi.so.12" && is_renamed)
}

fn lacks_pmi_library(root: &Root, launch: &Launch) -> bool {
    let path = launch.env.get("I_MPI_PMI_LIBRARY").unwrap_or_default();
    path.starts_with('/') && !root.exists(path)
}

fn is_version(text: &str) -> bool {
    const LONGEST: usize = 16;
    text.len() <= LONGEST
        && text.starts_with(|c: char| c.is_ascii_digit())
        && text.contains('.')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '.')
}
