//! The pmi model: the image keeps its MPI, and gets only what it lacks of verbs.

use super::planner::{Plan, Planner};
use checks::files::Root;
use checks::probe::verbs::{self, Provider, Verbs};
use checks::workload::Launch;
use checks::workload::command::base_name;
use checks::workload::loader::Closure;
use std::path::Path;

/// A verbs stack, with the closure in which it counts its objects.
struct Loaded {
    verbs: Verbs,
    closure: Closure,
}

impl Loaded {
    fn new(root: &Root, launch: &Launch, mut closure: Closure, planner: &Planner) -> Self {
        Self {
            verbs: verbs::load_stack(root, launch, &mut closure, &planner.fabric),
            closure,
        }
    }
}

pub fn plan(planner: &Planner) -> Result<Plan, String> {
    let (Some(closure), Some(mpi)) = (&planner.program.closure, &planner.program.workload.mpi)
    else {
        return Err(format!(
            "the image has no {}",
            planner.wanted_libraries().join(" and no ")
        ));
    };
    mpi.as_ref().map_err(ToString::to_string)?;
    let own = Loaded::new(&planner.image, &planner.inside, closure.clone(), planner);
    let mut bare = Closure::empty(&planner.host, &planner.outside);
    bare.with_runtime = true;
    let hosts = Loaded::new(&planner.host, &planner.outside, bare, planner);
    let mut plan = Plan::default();
    let is_complete =
        own.verbs.library.is_ok() && providers(&own).count() == own.verbs.providers.len();
    if !is_complete && providers(&hosts).next().is_some() {
        lend_verbs(planner, &own, &hosts, &mut plan);
    }
    Ok(plan)
}

fn providers(stack: &Loaded) -> impl Iterator<Item = usize> {
    stack.verbs.providers.values().filter_map(|state| {
        if let Provider::Loads(index) = state {
            Some(*index)
        } else {
            None
        }
    })
}

fn lend_verbs(planner: &Planner, own: &Loaded, hosts: &Loaded, plan: &mut Plan) {
    // The loader always searches beside libc, so the image's LD_LIBRARY_PATH can stay as it is.
    let dir = planner
        .libc
        .as_ref()
        .and_then(|libc| libc.path.parent())
        .unwrap_or(Path::new("/usr/lib"));
    let (Ok(library), Some(Ok(host_layout))) = (&hosts.verbs.library, &hosts.verbs.layout) else {
        return;
    };
    // A provider fits only a libibverbs of the same private ABI. If that differs, both are replaced.
    let kept = own
        .verbs
        .layout
        .as_ref()
        .and_then(|layout| layout.as_ref().ok())
        .filter(|layout| layout.abi == host_layout.abi);
    if kept.is_none() {
        let target = own
            .closure
            .library("libibverbs.")
            .map_or(dir.join(verbs::LIBIBVERBS), |own| own.path.clone());
        plan.bind(&hosts.closure.objects[*library].path, &target);
    }
    for index in providers(hosts).chain([*library]) {
        for object in hosts.closure.with_dependencies(index) {
            let name = base_name(object.path.as_os_str());
            if planner.may_bind(object) && name != verbs::LIBIBVERBS && !has(planner, own, name) {
                plan.bind(&object.path, &dir.join(name));
            }
        }
    }
    plan.bind_driver_files(&hosts.verbs, &kept.unwrap_or(host_layout).config_dir);
}

fn has(planner: &Planner, own: &Loaded, name: &str) -> bool {
    own.closure.library(name).is_some() || !planner.image_lacks(name)
}
