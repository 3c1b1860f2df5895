//! Reads Open MPI's version, components and parameters.

use super::{Derivative, Family, Mpi, is_version};
use crate::files::Root;
use crate::workload::elf::{Elf, Symbols};
use crate::workload::launch::Launch;
use crate::workload::loader::Closure;
use crate::workload::options::starts_with_any;
use crate::workload::settings::{Settings, assignments};
use std::path::{Path, PathBuf};

/// Debian moves the components and the configuration; other builds keep them under the prefix.
const COMPONENT_DIRS: [&str; 5] = [
    "openmpi/lib/openmpi3",
    "openmpi/lib/openmpi40",
    "openmpi3",
    "openmpi40",
    "openmpi",
];
const JUDGED_PARAMETERS: &[&str] = &["pml", "mtl", "btl", "opal_common_"];

/// Fills in what the library's own file shows.
pub fn identify(elf: &Elf, symbols: &Symbols, mpi: &mut Mpi) {
    mpi.family = Some(Family::OpenMpi);
    if let Some(address) = symbols.address("ompi_version_string")
        && let Ok(text) = elf.string_at(address)
        && is_version(&text)
    {
        mpi.version = Some(text);
    }
    if mpi.parts[0].starts_with("libmpi_ibm") {
        mpi.derivative = Some(Derivative::Spectrum);
    }
}

/// Fills in what the files around the library show.
pub fn read_installation(root: &Root, launch: &Launch, closure: &Closure, mpi: &mut Mpi) {
    let real = root.resolve(&mpi.path).unwrap_or(mpi.path.clone());
    let Some(library_dir) = real.parent() else {
        return;
    };
    read_components(root, library_dir, mpi);
    if mpi.version.is_none() && closure.library("libopen-pal.so.80").is_some() {
        mpi.version = Some("5".into());
    }
    let dirs = configuration_dirs(launch, library_dir);
    mpi.parameter_file = find_file(root, &dirs, "openmpi-mca-params.conf");
    let overriding = find_file(root, &dirs, "openmpi-mca-params-override.conf");
    mpi.parameters = read_parameters(
        root,
        launch,
        overriding.as_deref(),
        mpi.parameter_file.as_deref(),
    );
}

fn read_components(root: &Root, library_dir: &Path, mpi: &mut Mpi) {
    let mut bases = vec![library_dir.to_owned()];
    // Its compiled-in path starts with /usr, also in an image that has it below /lib.
    if library_dir.starts_with("/lib")
        && let Ok(relative) = library_dir.strip_prefix("/")
    {
        bases.push(Path::new("/usr").join(relative));
    }
    for base in bases {
        for subdir in COMPONENT_DIRS {
            let dir = base.join(subdir);
            let names = root.list(&dir).unwrap_or_default();
            if names.iter().any(|name| name.starts_with("mca_")) {
                mpi.parts.extend(names);
                mpi.components = Some(dir);
                return;
            }
        }
    }
}

fn configuration_dirs(launch: &Launch, library_dir: &Path) -> Vec<PathBuf> {
    let prefix = match launch.env.raw("OPAL_PREFIX") {
        Some(prefix) => PathBuf::from(prefix),
        None => library_dir.join(".."),
    };
    let mut dirs = vec![prefix.join("etc")];
    let is_packaged = ["/usr/lib", "/lib", "/usr/lib64"]
        .iter()
        .any(|dir| library_dir.starts_with(dir));
    if is_packaged {
        dirs.push("/etc/openmpi".into());
        dirs.push(format!("/etc/openmpi-{}", std::env::consts::ARCH).into());
    }
    dirs
}

fn find_file(root: &Root, dirs: &[PathBuf], name: &str) -> Option<PathBuf> {
    let file = dirs
        .iter()
        .map(|dir| dir.join(name))
        .find(|file| root.exists(file))?;
    root.resolve(&file).ok()
}

fn read_parameters(
    root: &Root,
    launch: &Launch,
    overriding: Option<&Path>,
    system: Option<&Path>,
) -> Settings {
    let mut settings = Settings::default();
    if let Some(file) = overriding {
        settings.add_file(root, file, parse_parameters);
    }
    settings.add_variables(launch, "OMPI_MCA_", false);
    if let Some(home) = launch.home() {
        let file = home.join(".openmpi/mca-params.conf");
        settings.add_file(root, &file, parse_parameters);
    }
    if let Some(file) = system {
        settings.add_file(root, file, parse_parameters);
    }
    settings.keep_only(|name| starts_with_any(name, JUDGED_PARAMETERS));
    settings
}

/// The last line for a name wins, so the lines are read from the end.
fn parse_parameters(text: &str) -> Vec<(&str, &str)> {
    let lines = text.lines().rev();
    assignments(lines.filter(|line| !line.trim_start().starts_with('#')))
}
