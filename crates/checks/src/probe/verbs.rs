//! The libraries between a program and the fabric, which are loaded late and fail in silence.

use super::rdma::{Fabric, Link};
use crate::files::{Reading, Root, Unreadable};
use crate::workload::loader::{Closure, is_in_system_dir};
use crate::workload::settings::Settings;
use crate::workload::{Launch, Workload, elf};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub const LIBIBVERBS: &str = "libibverbs.so.1";
/// The program is the first object of its closure.
const PROGRAM: usize = 0;
/// A job's `NCCL_NET_PLUGIN` may be of any length, and each name costs a search.
const MOST_NCCL_PLUGIN_NAMES: usize = 48;

/// The object that was loaded, or the name of what is missing.
pub type Loaded = Result<usize, String>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Libraries {
    /// `None` unless there is hardware, and a program that may load libibverbs.
    pub verbs: Option<Verbs>,
    /// `None` unless the fabric or a setting calls for one.
    pub nccl_plugin: Option<NcclPlugin>,
    /// The real loader may find what we did not.
    pub is_doubtful: bool,
}

/// Objects are counted in the closure that they were loaded into.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verbs {
    /// `None` if the program has no UCX.
    pub ucx_module: Option<Loaded>,
    pub library: Loaded,
    pub layout: Option<Reading<Layout>>,
    pub providers: BTreeMap<String, Provider>,
}

/// What a libibverbs has compiled in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    pub abi: u32,
    pub provider_dir: Option<PathBuf>,
    pub config_dir: PathBuf,
    /// The job brings this libibverbs itself.
    pub is_users: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Provider {
    Loads(usize),
    NotConfigured,
    Missing(String),
    OtherAbi(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NcclPlugin {
    /// The first name that NCCL tries.
    pub name: String,
    pub found: Option<PathBuf>,
}

/// Before version 5, Open MPI reaches UCX only through a component.
pub fn with_mpi_components(root: &Root, mut closure: Closure, workload: &Workload) -> Closure {
    if let Some(dir) = workload
        .known_mpi()
        .filter(|mpi| mpi.has("mca_pml_ucx"))
        .and_then(|mpi| mpi.components.as_ref())
    {
        closure.dlopen(root, dir.join("mca_pml_ucx.so"), PROGRAM);
    }
    closure
}

/// `nccl` are its settings, if the job may use it.
pub fn read(
    root: &Root,
    launch: &Launch,
    closure: Option<Closure>,
    fabric: &Fabric,
    nccl: Option<&Settings>,
    loads_nccl: bool,
) -> Libraries {
    let has_link = |links: &[Link]| fabric.ports.iter().any(|port| links.contains(&port.link));
    // On EFA and Slingshot, NCCL reaches the fabric only through a plugin.
    let nccl = nccl
        .filter(|nccl| has_link(&[Link::Efa, Link::Slingshot]) || nccl.get("NCCL_NET").is_some());
    let Some(mut closure) = closure.or_else(|| nccl.map(|_| Closure::empty(root, launch))) else {
        return Libraries::default();
    };
    let nccl_plugin = nccl.map(|nccl| find_nccl_plugin(root, &mut closure, nccl));
    let may_load_verbs = loads_nccl
        || ["libucp.", "libibverbs.", "libnccl.", "librccl."]
            .iter()
            .any(|user| closure.links(user));
    let has_verbs = fabric.ports.iter().any(|port| port.link != Link::Slingshot);
    let mut verbs = None;
    if may_load_verbs && has_verbs {
        verbs = Some(load_stack(root, launch, &mut closure, fabric));
    }
    Libraries {
        verbs,
        nccl_plugin,
        is_doubtful: !closure.doubts.is_empty(),
    }
}

pub fn load_stack(root: &Root, launch: &Launch, closure: &mut Closure, fabric: &Fabric) -> Verbs {
    let wanted: BTreeSet<_> = fabric
        .ports
        .iter()
        .filter_map(|port| port.provider)
        .collect();
    let ucx_module = closure.position("libucs.").map(|ucs| {
        let module = load_ucx_module(root, launch, closure, ucs, "libuct_ib.so.0");
        if wanted.contains("mlx5") {
            let _ = load_ucx_module(root, launch, closure, ucs, "libuct_ib_mlx5.so.0");
        }
        module
    });
    let caller = nccl_or_program(closure);
    let mut candidates = Vec::new();
    if caller != PROGRAM
        && let Some(chosen) = launch.env.get("NCCL_IBVERBS_LIB")
    {
        candidates.push(PathBuf::from(chosen));
    }
    candidates.push(PathBuf::from(LIBIBVERBS));
    let library = load_first(root, closure, candidates, caller);
    let layout = library
        .as_ref()
        .ok()
        .map(|index| read_layout(root, &closure.objects[*index].path));
    let mut providers = BTreeMap::new();
    if let (Ok(library), Some(Ok(layout))) = (&library, &layout) {
        for name in wanted {
            providers.insert(
                name.into(),
                load_provider(root, launch, closure, *library, layout, name),
            );
        }
    }
    Verbs {
        ucx_module,
        library,
        layout,
        providers,
    }
}

/// Returns the object that calls dlopen, whose search path applies.
fn nccl_or_program(closure: &Closure) -> usize {
    closure
        .position("libnccl.")
        .or(closure.position("librccl."))
        .unwrap_or(PROGRAM)
}

/// dlopen fails if the file is missing, and also if anything that it needs is.
fn load_first(
    root: &Root,
    closure: &mut Closure,
    candidates: impl IntoIterator<Item = PathBuf>,
    caller: usize,
) -> Loaded {
    let mut last = PathBuf::new();
    for candidate in candidates {
        if let Some(index) = closure.dlopen(root, &candidate, caller) {
            let needs = |name: &str| {
                closure
                    .with_dependencies(index)
                    .iter()
                    .any(|object| object.linkage.needed.iter().any(|needed| needed == name))
            };
            return closure
                .missing
                .iter()
                .find(|missing| needs(&missing.name))
                .map_or(Ok(index), |missing| Err(missing.name.clone()));
        }
        last = candidate;
    }
    Err(last
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned())
}

fn load_ucx_module(
    root: &Root,
    launch: &Launch,
    closure: &mut Closure,
    ucs: usize,
    name: &str,
) -> Loaded {
    let path = &closure.objects[ucs].path;
    let mut dirs = Vec::new();
    if let Some(dir) = path.parent() {
        dirs.push(dir.join("ucx"));
    }
    if let Ok(real) = root.resolve(path)
        && let Some(dir) = real.parent()
    {
        dirs.push(dir.join("ucx"));
    }
    if let Some(dir) = launch.env.raw("UCX_MODULE_DIR") {
        dirs.push(dir.into());
    }
    load_first(root, closure, dirs.iter().map(|dir| dir.join(name)), ucs)
}

pub fn read_layout(root: &Root, library: &Path) -> Reading<Layout> {
    let constants = elf::open_native(root, library)?.constants()?;
    let patterns: Vec<_> = constants.strings_with("-rdmav").collect();
    let abi = patterns.iter().find_map(|pattern| {
        pattern
            .split_once("-rdmav")?
            .1
            .strip_suffix(".so")?
            .parse()
            .ok()
    });
    let config_dir = constants
        .strings_with("libibverbs.d")
        .find(|dir| dir.starts_with('/') && dir.ends_with(".d"));
    match (abi, config_dir) {
        (Some(abi), Some(config_dir)) => Ok(Layout {
            abi,
            provider_dir: patterns
                .iter()
                .find(|pattern| pattern.starts_with('/'))
                .and_then(|pattern| Path::new(pattern).parent())
                .map(PathBuf::from),
            config_dir: config_dir.into(),
            is_users: !is_in_system_dir(library),
        }),
        _ => Err(Unreadable::new(
            library,
            "it does not say where its providers are",
        )),
    }
}

/// The names, or absolute stems, of the providers that libibverbs is told to load.
fn configured_drivers(root: &Root, launch: &Launch, layout: &Layout, wanted: &str) -> Vec<String> {
    let listed = launch
        .env
        .get("RDMAV_DRIVERS")
        .or(launch.env.get("IBV_DRIVERS"))
        .unwrap_or_default();
    let mut drivers: Vec<String> = listed.split([':', ';']).map(String::from).collect();
    let is_wanted =
        |driver: &String| driver == wanted || driver.starts_with('/') && driver.ends_with(wanted);
    // The usual file first, to spare a dozen others.
    let others =
        std::iter::once_with(|| root.list(&layout.config_dir).unwrap_or_default()).flatten();
    for file in [format!("{wanted}.driver")].into_iter().chain(others) {
        let text = root.read(layout.config_dir.join(file)).unwrap_or_default();
        drivers.extend(
            text.lines()
                .filter_map(|line| line.trim().strip_prefix("driver"))
                .map(|name| name.trim().to_owned()),
        );
        if drivers.iter().any(is_wanted) {
            break;
        }
    }
    drivers.retain(is_wanted);
    drivers
}

fn load_provider(
    root: &Root,
    launch: &Launch,
    closure: &mut Closure,
    library: usize,
    layout: &Layout,
    name: &str,
) -> Provider {
    // A provider that is linked in registers itself.
    if let Some(linked) = closure.position(&format!("lib{name}.so")) {
        return Provider::Loads(linked);
    }
    let Some(driver) = configured_drivers(root, launch, layout, name)
        .into_iter()
        .next()
    else {
        return Provider::NotConfigured;
    };
    let suffix = format!("-rdmav{}.so", layout.abi);
    let file = format!("lib{name}{suffix}");
    let candidates = if driver.starts_with('/') {
        vec![format!("{driver}{suffix}").into()]
    } else {
        layout
            .provider_dir
            .iter()
            .map(|dir| dir.join(&file))
            .chain([PathBuf::from(&file)])
            .collect()
    };
    let missing = match load_first(root, closure, candidates, library) {
        Ok(index) => return Provider::Loads(index),
        Err(missing) => missing,
    };
    let present = match &layout.provider_dir {
        Some(dir) => root.list(dir).unwrap_or_default(),
        None => Vec::new(),
    };
    let stem = format!("lib{name}-rdmav");
    let is_for_other_abi = |other: &String| *other != file && other.starts_with(&stem);
    if missing == file
        && let Some(other) = present.into_iter().find(is_for_other_abi)
    {
        return Provider::OtherAbi(other);
    }
    Provider::Missing(missing)
}

fn find_nccl_plugin(root: &Root, closure: &mut Closure, nccl: &Settings) -> NcclPlugin {
    let caller = nccl_or_program(closure);
    let names = match nccl
        .value("NCCL_NET_PLUGIN")
        .filter(|list| !list.is_empty())
    {
        Some(list) => list
            .split(',')
            .flat_map(|name| {
                [
                    name.into(),
                    format!("libnccl-net-{name}.so"),
                    format!("librccl-net-{name}.so"),
                ]
            })
            .collect(),
        None if closure.links("librccl.") => {
            vec!["librccl-net.so".to_owned(), "libnccl-net.so".to_owned()]
        }
        None => vec!["libnccl-net.so".to_owned(), "librccl-net.so".to_owned()],
    };
    let found = load_first(
        root,
        closure,
        names.iter().take(MOST_NCCL_PLUGIN_NAMES).map(PathBuf::from),
        caller,
    )
    .ok();
    NcclPlugin {
        name: names[0].clone(),
        found: found.map(|index| closure.objects[index].path.clone()),
    }
}
