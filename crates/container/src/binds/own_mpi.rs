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
        let verbs = verbs::load_stack(root, launch, &mut closure, &planner.fabric);
        Self { verbs, closure }
    }

    /// Lists the providers that load, by their index in the closure.
    fn working_providers(&self) -> Vec<usize> {
        let mut indices = Vec::new();
        for provider in self.verbs.providers.values() {
            if let Provider::Loads(index) = provider {
                indices.push(*index);
            }
        }
        indices
    }

    fn is_complete(&self) -> bool {
        self.verbs.library.is_ok() && self.working_providers().len() == self.verbs.providers.len()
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
    if let Err(error) = mpi {
        return Err(error.to_string());
    }
    let own = Loaded::new(&planner.image, &planner.inside, closure.clone(), planner);
    let mut bare = Closure::empty(&planner.host, &planner.outside);
    bare.with_runtime = true;
    let hosts = Loaded::new(&planner.host, &planner.outside, bare, planner);
    let mut plan = Plan::default();
    if !own.is_complete() && !hosts.working_providers().is_empty() {
        lend_verbs(planner, &own, &hosts, &mut plan);
    }
    Ok(plan)
}

/// Binds the host's providers into the image, with the libraries that they need and the image lacks.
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
    let config_dir = match &own.verbs.layout {
        Some(Ok(own_layout)) if own_layout.abi == host_layout.abi => &own_layout.config_dir,
        _ => {
            let target = match own.closure.library("libibverbs.") {
                Some(own_library) => own_library.path.clone(),
                None => dir.join(verbs::LIBIBVERBS),
            };
            plan.bind(&hosts.closure.objects[*library].path, &target);
            &host_layout.config_dir
        }
    };
    let mut lent = hosts.working_providers();
    lent.push(*library);
    for index in lent {
        for object in hosts.closure.with_dependencies(index) {
            let name = base_name(object.path.as_os_str());
            if planner.may_bind(object)
                && name != verbs::LIBIBVERBS
                && !image_has(planner, own, name)
            {
                plan.bind(&object.path, &dir.join(name));
            }
        }
    }
    plan.bind_driver_files(&hosts.verbs, config_dir);
}

fn image_has(planner: &Planner, own: &Loaded, name: &str) -> bool {
    own.closure.library(name).is_some() || !planner.image_lacks(name)
}
