//! The pmi model: the image keeps its MPI, and gets only what it lacks of verbs.

use super::{Plan, Planner};
use crate::probe::command::base_name;
use crate::probe::loader::Closure;
use crate::probe::verbs::{self, Provider, Verbs};
use std::path::Path;

pub fn plan(planner: &Planner) -> Result<Plan, String> {
    let (Some(closure), Some(mpi)) = (planner.program.closure(), planner.program.mpi()) else {
        return Err(format!("the image has no {}", planner.wanted_libraries().join(" and no ")));
    };
    mpi.as_ref().map_err(ToString::to_string)?;
    let own = verbs::load_stack(&planner.image, &planner.inside, closure.clone(), &planner.fabric);
    let mut bare = Closure::empty(&planner.host, &planner.outside);
    bare.with_runtime = true;
    let hosts = verbs::load_stack(&planner.host, &planner.outside, bare, &planner.fabric);
    let mut plan = Plan::default();
    let is_complete = own.library.is_ok() && providers(&own).count() == own.providers.len();
    if !is_complete && providers(&hosts).next().is_some() {
        lend_verbs(planner, &own, &hosts, &mut plan);
    }
    Ok(plan)
}

fn providers(stack: &Verbs) -> impl Iterator<Item = usize> {
    stack
        .providers
        .values()
        .filter_map(|state| if let Provider::Loads(index) = state { Some(*index) } else { None })
}

fn lend_verbs(planner: &Planner, own: &Verbs, hosts: &Verbs, plan: &mut Plan) {
    // The loader always searches beside libc, so the image's LD_LIBRARY_PATH can stay as it is.
    let dir = planner.libc.as_ref().and_then(|libc| libc.path.parent()).unwrap_or(Path::new("/usr/lib"));
    let (Ok(library), Some(Ok(host_layout))) = (&hosts.library, &hosts.layout) else { return };
    // A provider fits only a libibverbs of the same private ABI. If that differs, both are replaced.
    let kept = own
        .layout
        .as_ref()
        .and_then(|layout| layout.as_ref().ok())
        .filter(|layout| layout.abi == host_layout.abi);
    if kept.is_none() {
        let target =
            own.closure.library("libibverbs.").map_or(dir.join(verbs::LIBIBVERBS), |own| own.path.clone());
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
    plan.bind_driver_files(hosts, &kept.unwrap_or(host_layout).config_dir);
}

fn has(planner: &Planner, own: &Verbs, name: &str) -> bool {
    own.closure.library(name).is_some() || !planner.image_lacks(name)
}
