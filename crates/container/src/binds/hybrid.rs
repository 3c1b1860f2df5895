//! The hybrid model: the host's MPI replaces the image's.
//!
//! Everything is bound at the path that it has on the host, so that compiled-in paths stay true.

use super::planner::{CORE_LIBRARIES, Plan, Planner, find_core_library};
use checks::files::Root;
use checks::probe::verbs;
use checks::workload::Launch;
use checks::workload::command::base_name;
use checks::workload::loader::{Closure, Object};
use checks::workload::mpi::{self, Banner, Caller, Derivative, Family, Mpi};
use std::path::{Path, PathBuf};

/// Distributions give the names in each pair to one and the same ABI.
const ALIASES: [[&str; 2]; 3] = [
    ["libmpi.so.12", "libmpich.so.12"],
    ["libmpifort.so.12", "libmpichfort.so.12"],
    ["libmpicxx.so.12", "libmpichcxx.so.12"],
];
/// Aliases do not go beside the library, since no mount point can be made inside a read-only bind.
const ALIAS_DIR: &str = "/opt/host-mpi-aliases";
/// Each of these libraries loads modules from a directory beside it.
const MODULE_DIRS: [(&str, &str); 4] = [
    ("libucs.", "ucx"),
    ("libfabric.", "libfabric"),
    ("libpmix.", "pmix"),
    ("libpmix.", "pmix2/lib/pmix"),
];
/// These libraries need their help texts, without which an error cannot be printed.
const DATA_DIRS: [(&str, &str); 3] = [
    ("libopen-pal.", "/usr/share/openmpi"),
    ("libpmix.", "/usr/share/pmix"),
    ("libucs.", "/etc/ucx"),
];
/// A directory with fewer components, such as /opt/lib, is not in a prefix of the MPI's own. The root counts as one.
const FEWEST_COMPONENTS_IN_OWN_PREFIX: usize = 4;

/// A library of the host's MPI that stands in for one that the program asks for.
struct Replacement {
    wanted_name: String,
    path: PathBuf,
}

pub fn plan(planner: &Planner) -> Result<Plan, String> {
    let host = &planner.host;
    let outside = launch_with_host_mpi(planner)?;
    let mut closure = Closure::empty(host, &outside);
    closure.with_runtime = true;
    let mut replacements = Vec::new();
    for name in planner.wanted_libraries() {
        replacements.push(load_replacement(planner, &mut closure, name)?);
    }
    let mpi = mpi::read(host, &outside, &closure, Caller::default(), Banner::Always)
        .ok_or("the host's MPI is of an unknown kind")?;
    let mpi = mpi.map_err(|error| error.to_string())?;
    vet_abi(planner.program.workload.known_mpi(), &mpi)?;

    let mut plan = Plan::default();
    if mpi.derivative == Some(Derivative::Intel) {
        // It loads these while it starts, so nothing links them.
        closure.dlopen(host, "libfabric.so.1", 0);
        if let Some(library) = outside.env.get("I_MPI_PMI_LIBRARY") {
            closure.dlopen(host, library, 0);
        }
    }
    bind_modules(planner, &mpi, &mut closure, &mut plan);
    let stack = verbs::load_stack(host, &outside, &mut closure, &planner.fabric);
    if let Some(Ok(layout)) = &stack.layout {
        plan.bind_driver_files(&stack, &layout.config_dir);
    }
    let mut search_dirs = bind_libraries(planner, &closure, &mut plan);
    for replacement in &replacements {
        bind_replacement(planner, replacement, &mut search_dirs, &mut plan);
    }
    let mut library_path: Vec<_> = search_dirs
        .iter()
        .map(|dir| dir.to_string_lossy())
        .collect();
    if let Some(own) = planner.inside.env.get("LD_LIBRARY_PATH") {
        library_path.push(own.into());
    }
    plan.env.insert("LD_LIBRARY_PATH", library_path.join(":"));
    Ok(plan)
}

/// Puts the directories of `--host-mpi` first in the host's library path.
fn launch_with_host_mpi(planner: &Planner) -> Result<Launch, String> {
    let mut launch = planner.outside.clone();
    let Some(prefix) = &planner.host_mpi else {
        return Ok(launch);
    };
    let mut dirs = vec![prefix.join("lib"), prefix.join("lib64"), prefix.clone()];
    if let Some(own) = launch.env.raw("LD_LIBRARY_PATH") {
        dirs.extend(std::env::split_paths(own));
    }
    let library_path = std::env::join_paths(dirs).map_err(|error| error.to_string())?;
    launch.env.set("LD_LIBRARY_PATH".as_ref(), &library_path);
    Ok(launch)
}

fn load_replacement(
    planner: &Planner,
    closure: &mut Closure,
    wanted_name: String,
) -> Result<Replacement, String> {
    let mut names = vec![wanted_name.as_str()];
    for aliases in ALIASES {
        if aliases.contains(&wanted_name.as_str()) {
            names.extend(aliases);
        }
    }
    let found = names
        .iter()
        .find_map(|name| closure.dlopen(&planner.host, name, 0));
    let Some(index) = found else {
        return Err(why_host_lacks(planner, &wanted_name));
    };
    let path = closure.objects[index].path.clone();
    Ok(Replacement { wanted_name, path })
}

fn why_host_lacks(planner: &Planner, name: &str) -> String {
    if let Some(other) = find_core_library(&planner.host, &planner.outside)
        && CORE_LIBRARIES.contains(&name)
    {
        return format!(
            "the program needs {name}, and the host's MPI is {}, which has a different ABI",
            other.display()
        );
    }
    format!("the host has no {name}; load the module of the host's MPI, or give --host-mpi")
}

fn vet_abi(image: Option<&Mpi>, host: &Mpi) -> Result<(), String> {
    let Some(image) = image else {
        return Ok(());
    };
    if image.family == Some(Family::Standard) {
        return Ok(());
    }
    if image.family != host.family {
        return Err(format!(
            "the image has {image} and the host has {host}, and their handles and constants differ"
        ));
    }
    if let Some(built) = major_and_minor(image)
        && let Some(offered) = major_and_minor(host)
        && built > offered
    {
        return Err(format!(
            "the host's {host} is older than the image's {image}, and may lack functions"
        ));
    }
    Ok(())
}

fn major_and_minor(mpi: &Mpi) -> Option<(u32, u32)> {
    match mpi.version_numbers()[..] {
        [major, minor, ..] => Some((major, minor)),
        _ => None,
    }
}

/// Binds all that was loaded, and returns the directories that the loader must search for it.
fn bind_libraries<'a>(planner: &Planner, closure: &'a Closure, plan: &mut Plan) -> Vec<&'a Path> {
    let mut search_dirs = Vec::new();
    for object in closure.objects.iter().skip(1) {
        if !planner.may_bind(object) {
            continue;
        }
        plan.bind(&object.path, &object.path);
        // What is loaded by its whole path needs no search.
        if object.name.contains('/') {
            continue;
        }
        if let Some(dir) = object.path.parent()
            && !search_dirs.contains(&dir)
        {
            search_dirs.push(dir);
        }
    }
    search_dirs
}

/// Makes sure that the loader finds the host's library under the name that the program asks for.
fn bind_replacement(
    planner: &Planner,
    replacement: &Replacement,
    search_dirs: &mut Vec<&Path>,
    plan: &mut Plan,
) {
    let Replacement { wanted_name, path } = replacement;
    if base_name(path.as_os_str()) != wanted_name {
        let alias_dir = Path::new(ALIAS_DIR);
        plan.bind(path, &alias_dir.join(wanted_name));
        search_dirs.retain(|dir| *dir != alias_dir);
        search_dirs.insert(0, alias_dir);
    }
    if let Some(pinned) = pinned(planner, wanted_name) {
        plan.bind(path, &pinned.path);
    }
}

/// An RPATH comes before LD_LIBRARY_PATH, so the image's library has to be covered where it lies.
fn pinned<'a>(planner: &'a Planner, name: &str) -> Option<&'a Object> {
    let closure = planner.program.closure.as_ref()?;
    let linkage = &closure.objects[0].linkage;
    // The loader ignores an RPATH if there is a RUNPATH.
    if linkage.rpath.is_none() || linkage.runpath.is_some() {
        return None;
    }
    closure.library(name)
}

/// Binds what the host's MPI reads or loads while it runs.
fn bind_modules(planner: &Planner, mpi: &Mpi, closure: &mut Closure, plan: &mut Plan) {
    let host = &planner.host;
    // A prefix of its own goes in whole, with its help texts and settings.
    if let Some(prefix) = own_prefix(host, mpi) {
        plan.bind(&prefix, &prefix);
    }
    if let Some(file) = &mpi.parameter_file {
        plan.bind(file, file);
    }
    if let Some(dir) = &mpi.components {
        bind_module_dir(host, dir, closure, plan);
    }
    for (library, modules) in MODULE_DIRS {
        for dir in dirs_of_library(host, closure, library) {
            bind_module_dir(host, &dir.join(modules), closure, plan);
        }
    }
    bind_libfabric_providers(planner, closure, plan);
    for (library, dir) in DATA_DIRS {
        let dir = Path::new(dir);
        if closure.library(library).is_some() && dir.exists() {
            plan.bind(dir, dir);
        }
    }
}

fn bind_libfabric_providers(planner: &Planner, closure: &mut Closure, plan: &mut Plan) {
    let Some(dirs) = planner.outside.env.get("FI_PROVIDER_PATH") else {
        return;
    };
    if closure.library("libfabric.").is_none() {
        return;
    }
    // A leading `@` asks libfabric to keep the order.
    for dir in dirs.trim_start_matches('@').split(':').map(Path::new) {
        if dir.is_absolute() {
            bind_module_dir(&planner.host, dir, closure, plan);
        }
    }
    plan.env.insert("FI_PROVIDER_PATH", dirs.into());
}

/// Binds `dir` if it has modules, and loads them, so that what they need is bound too.
fn bind_module_dir(host: &Root, dir: &Path, closure: &mut Closure, plan: &mut Plan) {
    for name in host.list(dir).unwrap_or_default() {
        if name.ends_with(".so") || name.ends_with(".so.0") {
            plan.bind(dir, dir);
            closure.dlopen(host, dir.join(name), 0);
        }
    }
}

/// Returns the MPI's prefix, unless it shares that with other software.
fn own_prefix(host: &Root, mpi: &Mpi) -> Option<PathBuf> {
    let dir = real_dir(host, &mpi.path)?;
    let is_shared =
        dir.starts_with("/usr") || dir.components().count() < FEWEST_COMPONENTS_IN_OWN_PREFIX;
    let is_lib_dir = dir.ends_with("lib") || dir.ends_with("lib64");
    if is_shared || !is_lib_dir {
        return None;
    }
    dir.parent().map(Path::to_owned)
}

/// Lists the directory in which a loaded library was found, and the one in which it really lies.
fn dirs_of_library(host: &Root, closure: &Closure, name: &str) -> Vec<PathBuf> {
    let mut dirs = Vec::new();
    if let Some(library) = closure.library(name) {
        dirs.extend(library.path.parent().map(Path::to_owned));
        dirs.extend(real_dir(host, &library.path));
    }
    dirs.dedup();
    dirs
}

fn real_dir(host: &Root, path: &Path) -> Option<PathBuf> {
    let real = host.resolve(path).ok()?;
    real.parent().map(Path::to_owned)
}
