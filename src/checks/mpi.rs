//! The MPI library resolves, and is of the family that the program was built for.

use super::Scope;
use crate::finding::text::{excerpt, list};
use crate::finding::{Finding, Id, Level, Owner};
use crate::probe::loader::Closure;
use crate::probe::mpi::{Family, is_mpi_name};
use crate::probe::program::Sight;

pub fn check(scope: &Scope) -> Vec<Finding> {
    let program = &scope.facts.program;
    let name = &program.name;
    vec![match &program.sight {
        Sight::NoProgram => {
            Finding::skip(Id::MpiAbi, "no program given; name one after -- to have its MPI checked")
        }
        Sight::Opaque(what) => {
            Finding::skip(Id::MpiAbi, format!("{name} is {what}, so any MPI in it cannot be seen"))
        }
        Sight::Container { .. } => {
            Finding::skip(Id::MpiAbi, "any MPI in the container cannot be seen from here")
        }
        Sight::NotFound if scope.facts.launch.in_plugin() => {
            Finding::skip(Id::MpiAbi, format!("{name} was not found, or not yet"))
        }
        Sight::NotFound => {
            Finding::new(Id::MpiAbi, Level::Unknown, Owner::Job, format!("{name} was not found"))
        }
        Sight::Unreadable(error) => Finding::new(Id::MpiAbi, Level::Unknown, Owner::Job, error.to_string()),
        Sight::Libraries(closure) => unresolved(scope, closure).unwrap_or_else(|| family(scope, closure)),
    }]
}

fn unresolved(scope: &Scope, closure: &Closure) -> Option<Finding> {
    let is_mpi_program = scope.facts.program.mpi().is_some()
        || closure.missing.iter().any(|missing| is_mpi_name(&missing.name));
    // A missing libibverbs is reported with the fabric.
    let missing: Vec<_> =
        closure.missing.iter().filter(|missing| !missing.name.starts_with("libibverbs.")).collect();
    let first = missing.first().filter(|_| is_mpi_program)?;
    let names = list(missing.iter().map(|missing| excerpt(&missing.name)));
    if let Some(doubt) = closure.doubts.first() {
        return Some(
            Finding::new(Id::MpiAbi, Level::Unknown, Owner::Job, format!("did not find {names}"))
                .cause(doubt.to_string()),
        );
    }
    let cause = match &*first.name {
        "libmpi_cxx.so.40" => "Open MPI 5 dropped the C++ bindings that the program was linked with".into(),
        _ => format!(
            "{} needs {}, which is on none of the loader's search paths",
            excerpt(&first.needed_by),
            excerpt(&first.name)
        ),
    };
    let finding = Finding::fail(
        Id::MpiAbi,
        if scope.in_container() { Owner::Image } else { Owner::Job },
        format!("{} cannot start without {names}", scope.facts.program.name),
    );
    Some(
        scope.unresolved(
            finding
                .cause(cause)
                .fix("load the module that it was built with, or add its directory to LD_LIBRARY_PATH"),
            true,
        ),
    )
}

fn family(scope: &Scope, closure: &Closure) -> Finding {
    let (launch, name) = (&scope.facts.launch, &scope.facts.program.name);
    let mpi = match scope.facts.program.mpi() {
        Some(Ok(mpi)) => mpi,
        Some(Err(error)) => return Finding::unknown(Id::MpiAbi, error),
        None => {
            return match closure.doubts.first().filter(|_| !closure.missing.is_empty()) {
                Some(doubt) => Finding::new(Id::MpiAbi, Level::Unknown, Owner::Job, doubt.to_string()),
                None => Finding::skip(Id::MpiAbi, format!("{name} links no MPI")),
            };
        }
    };
    let path = excerpt(&mpi.path.to_string_lossy());
    match (mpi.built_for, mpi.family) {
        (Some(built_for), Some(found)) if built_for != found && found != Family::Standard => {
            // A preloaded library may translate between the two.
            let level = Level::fail_if(!launch.env.has("LD_PRELOAD") && !launch.has_task_prolog);
            Finding::new(
                Id::MpiAbi,
                level,
                Owner::Job,
                format!("{name} was built for {built_for} and would get {mpi}, so it will crash"),
            )
            .cause(format!("the loader finds {path}; the two families' handles and constants differ"))
            .fix(format!(
                "put an MPI of the {built_for} family first in LD_LIBRARY_PATH, or rebuild the program"
            ))
        }
        _ => Finding::ok(Id::MpiAbi, format!("{name} loads {mpi} from {path}")),
    }
}
