//! The hybrid model: the host's MPI replaces the image's.
//!
//! Everything is bound at the path that it has on the host, so that compiled-in paths stay true.

use super::planner::{CORE_LIBRARIES, Plan, Planner};
use checks::probe::verbs;
use checks::workload::command::base_name;
use checks::workload::loader::{Closure, Object};
use checks::workload::mpi::{self, Banner, Caller, Derivative, Family, Mpi};
use std::path::{Path, PathBuf};

/// Names that distributions give to one and the same ABI.
const ALIASES: [[&str; 2]; 3] = [
    ["libmpi.so.12", "libmpich.so.12"],
    ["libmpifort.so.12", "libmpichfort.so.12"],
    ["libmpicxx.so.12", "libmpichcxx.so.12"],
];
/// Not beside the library: no mount point can be made inside a read-only bind.
const ALIAS_DIR: &str = "/opt/host-mpi-aliases";
/// A library, and the directory beside it from which it loads modules.
const MODULE_DIRS: [(&str, &str); 4] = [
    ("libucs.", "ucx"),
    ("libfabric.", "libfabric"),
    ("libpmix.", "pmix"),
    ("libpmix.", "pmix2/lib/pmix"),
];
/// Help texts, without which an error cannot be printed.
const DATA_DIRS: [(&str, &str); 3] = [
    ("libopen-pal.", "/usr/share/openmpi"),
    ("libpmix.", "/usr/share/pmix"),
    ("libucs.", "/etc/ucx"),
];

pub fn plan(planner: &Planner) -> Result<Plan, String> {
    let (host, mut outside) = (&planner.host, planner.outside.clone());
    if let Some(dir) = &planner.host_mpi {
        let own = outside
            .env
            .raw("LD_LIBRARY_PATH")
            .map(std::env::split_paths)
            .into_iter()
            .flatten();
        let dirs = std::env::join_paths(
            [dir.join("lib"), dir.join("lib64"), dir.clone()]
                .into_iter()
                .chain(own),
        );
        outside.env.set(
            "LD_LIBRARY_PATH".as_ref(),
            &dirs.map_err(|error| error.to_string())?,
        );
    }
    let mut closure = Closure::empty(host, &outside);
    closure.with_runtime = true;
    let mut replacements = Vec::new();
    for name in planner.wanted_libraries() {
        let aliases = ALIASES
            .iter()
            .filter(|aliases| aliases.contains(&&*name))
            .flatten()
            .copied();
        let found = [&*name]
            .into_iter()
            .chain(aliases)
            .find_map(|name| closure.dlopen(host, name, 0));
        replacements.push((found.ok_or_else(|| lacks(planner, &name))?, name));
    }
    let mpi = mpi::read(host, &outside, &closure, Caller::default(), Banner::Always)
        .ok_or("the host's MPI is of an unknown kind")?;
    let mpi = mpi.map_err(|error| error.to_string())?;
    vet_abi(planner.program.workload.known_mpi(), &mpi)?;

    let mut plan = Plan::default();
    if mpi.derivative == Some(Derivative::Intel) {
        // It loads these while it starts, so nothing links them.
        closure.dlopen(host, "libfabric.so.1", 0);
        outside
            .env
            .get("I_MPI_PMI_LIBRARY")
            .and_then(|library| closure.dlopen(host, library, 0));
    }
    bind_modules(planner, &mpi, &mut closure, &mut plan);
    let stack = verbs::load_stack(host, &outside, &mut closure, &planner.fabric);
    if let Some(Ok(layout)) = &stack.layout {
        plan.bind_driver_files(&stack, &layout.config_dir);
    }
    let mut dirs = Vec::new();
    for object in closure
        .objects
        .iter()
        .skip(1)
        .filter(|object| planner.may_bind(object))
    {
        plan.bind(&object.path, &object.path);
        // What is loaded by its whole path needs no search.
        let dir = object.path.parent().filter(|_| !object.name.contains('/'));
        dirs.extend(dir.filter(|dir| !dirs.contains(dir)));
    }
    for (index, name) in replacements {
        let path = &closure.objects[index].path;
        if base_name(path.as_os_str()) != name {
            plan.bind(path, &Path::new(ALIAS_DIR).join(&name));
            dirs.retain(|dir| *dir != Path::new(ALIAS_DIR));
            dirs.insert(0, Path::new(ALIAS_DIR));
        }
        pinned(planner, &name)
            .iter()
            .for_each(|pinned| plan.bind(path, &pinned.path));
    }
    let dirs = dirs
        .iter()
        .map(|dir| dir.to_string_lossy())
        .chain(planner.inside.env.get("LD_LIBRARY_PATH").map(Into::into));
    plan.env
        .insert("LD_LIBRARY_PATH", dirs.collect::<Vec<_>>().join(":"));
    Ok(plan)
}

fn lacks(planner: &Planner, name: &str) -> String {
    match super::planner::find_core_library(&planner.host, &planner.outside)
        .filter(|_| CORE_LIBRARIES.contains(&name))
    {
        Some(other) => {
            format!(
                "the program needs {name}, and the host's MPI is {}, which has a different ABI",
                other.display()
            )
        }
        None => {
            format!("the host has no {name}; load the module of the host's MPI, or give --host-mpi")
        }
    }
}

fn vet_abi(image: Option<&Mpi>, host: &Mpi) -> Result<(), String> {
    let Some(image) = image.filter(|image| image.family != Some(Family::Standard)) else {
        return Ok(());
    };
    let series = |mpi: &Mpi| Some(mpi.version_numbers().get(..2)?.to_vec());
    match series(image).zip(series(host)) {
        _ if image.family != host.family => Err(format!(
            "the image has {image} and the host has {host}, and their handles and constants differ"
        )),
        Some((built, offered)) if built > offered => Err(format!(
            "the host's {host} is older than the image's {image}, and may lack functions"
        )),
        _ => Ok(()),
    }
}

/// An RPATH comes before LD_LIBRARY_PATH, so the image's library has to be covered where it lies.
fn pinned<'a>(planner: &'a Planner, name: &str) -> Option<&'a Object> {
    let closure = planner.program.closure.as_ref()?;
    let linkage = &closure.objects[0].linkage;
    closure
        .library(name)
        .filter(|_| linkage.rpath.is_some() && linkage.runpath.is_none())
}

fn bind_modules(planner: &Planner, mpi: &Mpi, closure: &mut Closure, plan: &mut Plan) {
    let host = &planner.host;
    let real_dir = |path: &Path| Some(host.resolve(path).ok()?.parent()?.to_owned());
    // A prefix of its own goes in whole, with its help texts and settings.
    let is_shared = |dir: &PathBuf| dir.starts_with("/usr") || dir.components().count() < 4;
    let prefix = real_dir(&mpi.path)
        .filter(|dir| !is_shared(dir) && (dir.ends_with("lib") || dir.ends_with("lib64")));
    let prefix = prefix.and_then(|dir| Some(dir.parent()?.to_owned()));
    prefix
        .iter()
        .chain(&mpi.parameter_file)
        .for_each(|path| plan.bind(path, path));

    let mut add = |dir: &Path, closure: &mut Closure| {
        let names = host.list(dir).unwrap_or_default();
        for name in names
            .iter()
            .filter(|name| name.ends_with(".so") || name.ends_with(".so.0"))
        {
            plan.bind(dir, dir);
            closure.dlopen(host, dir.join(name), 0);
        }
    };
    mpi.components.iter().for_each(|dir| add(dir, closure));
    for (library, modules) in MODULE_DIRS {
        let Some(path) = closure.library(library).map(|library| library.path.clone()) else {
            continue;
        };
        let mut dirs: Vec<_> = path
            .parent()
            .map(Path::to_owned)
            .into_iter()
            .chain(real_dir(&path))
            .collect();
        dirs.dedup();
        dirs.iter().for_each(|dir| add(&dir.join(modules), closure));
    }
    let providers = planner.outside.env.get("FI_PROVIDER_PATH");
    if let Some(dirs) = providers.filter(|_| closure.library("libfabric.").is_some()) {
        // A leading `@` asks libfabric to keep the order.
        let listed = dirs.trim_start_matches('@').split(':').map(Path::new);
        listed
            .filter(|dir| dir.is_absolute())
            .for_each(|dir| add(dir, closure));
        plan.env.insert("FI_PROVIDER_PATH", dirs.into());
    }
    for (library, dir) in DATA_DIRS.map(|(library, dir)| (library, Path::new(dir))) {
        if closure.library(library).is_some() && dir.exists() {
            plan.bind(dir, dir);
        }
    }
}
