//! The MPI library resolves, and is of the family that the program was built for.

use super::case::{Case, Concern, Concerning, Fault, owner_of_users_software};
use super::gpu_driver::is_driver_library;
use super::libraries::{INSTALL_VERBS, is_libibverbs};
use crate::workload::loader::Missing;
use crate::workload::mpi::{Family, Mpi};
use crate::workload::{Blind, Stack};
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Finding, Id, Level, Owner, Subject};

pub fn check(case: &Case) -> Vec<Fault> {
    let mut faults = Vec::new();
    faults.extend(missing_libibverbs(case));
    faults.push(abi(case));
    faults
}

fn missing_libibverbs(case: &Case) -> Option<Fault> {
    let workload = &case.facts.workload;
    let missing = workload
        .missing
        .iter()
        .find(|missing| is_libibverbs(&missing.name))?;
    let library = excerpt(&missing.name);
    let message = format!("{} cannot start without {library}", workload.name);
    let owner = case.facts.basics.surroundings.installer();
    let fault = Finding::fail(Id::RdmaLibrary, owner, message)
        .fix(INSTALL_VERBS)
        .about(Subject::Library(library))
        .concerning(Concern::Start);
    Some(fault.doubtful_if(!workload.doubts.is_empty()))
}

fn abi(case: &Case) -> Fault {
    let workload = &case.facts.workload;
    // libibverbs and the GPU's driver have findings of their own.
    let missing: Vec<_> = workload
        .missing
        .iter()
        .filter(|missing| !is_libibverbs(&missing.name) && !is_driver_library(&missing.name))
        .collect();
    if !missing.is_empty() && workload.loads(Stack::Mpi) {
        return unresolved(case, &missing);
    }
    match workload.known_mpi() {
        Some(mpi) => family(case, mpi),
        None => without_mpi(case).concerning(Concern::Any),
    }
}

/// Says why no MPI was found.
fn without_mpi(case: &Case) -> Finding {
    let workload = &case.facts.workload;
    let name = &workload.name;
    let unknown = |why: String| Finding::new(Id::MpiAbi, Level::Unknown, Owner::Job, why);
    let skip = |why: String| Finding::skip(Id::MpiAbi, why);
    let opaque = |what: &str| skip(format!("{name} is {what}, so any MPI in it cannot be seen"));
    if let Some(Err(error)) = &workload.mpi {
        return unknown(error.to_string());
    }
    if let Some(why) = &workload.unseen {
        return skip(format!("{name} was not inspected: {why}"));
    }
    match &workload.blind {
        Some(Blind::MpiDaemon) => skip("the MPI of mpirun's daemon was not found".into()),
        Some(Blind::Python) if workload.loads(Stack::Mpi) => {
            skip(format!("{name} starts an MPI that cannot be found yet"))
        }
        Some(Blind::NoProgram) => {
            skip("no program given; name one after -- to have its MPI checked".into())
        }
        Some(Blind::Shell) => opaque("a shell"),
        Some(Blind::Script) => opaque("a script"),
        Some(Blind::Python) => skip(format!("{name} does not appear to import mpi4py's MPI")),
        Some(Blind::Static) => opaque("a static program"),
        Some(Blind::MultiProg) => opaque("not a program (perhaps a file for --multi-prog)"),
        Some(Blind::Container { .. }) => {
            skip("an MPI inside the container cannot be seen from here".into())
        }
        Some(Blind::NotFound) if case.facts.launch.in_plugin() => skip(format!(
            "{name} was not found, but it may exist when the task starts"
        )),
        Some(Blind::NotFound) => unknown(format!("{name} was not found")),
        Some(Blind::Unreadable(error)) => unknown(error.to_string()),
        None => {
            if !workload.missing.is_empty()
                && let Some(doubt) = workload.doubts.first()
            {
                return unknown(doubt.to_string());
            }
            skip(format!("{name} links no MPI"))
        }
    }
}

fn unresolved(case: &Case, missing: &[&Missing]) -> Fault {
    let workload = &case.facts.workload;
    let names = list(missing.iter().map(|missing| excerpt(&missing.name)));
    if let Some(doubt) = workload.doubts.first() {
        let message = format!("did not find {names}");
        return Finding::new(Id::MpiAbi, Level::Unknown, Owner::Job, message)
            .cause(doubt.to_string())
            .concerning(Concern::Any);
    }
    let first = missing[0];
    let cause = if first.name == "libmpi_cxx.so.40" {
        "Open MPI 5 dropped the C++ bindings that the program was linked with".into()
    } else {
        format!(
            "{} needs {}, which is not in any directory that the loader searches",
            excerpt(&first.needed_by),
            excerpt(&first.name)
        )
    };
    let owner = owner_of_users_software(&case.facts.basics.surroundings);
    let message = format!("{} cannot start without {names}", workload.name);
    Finding::fail(Id::MpiAbi, owner, message)
        .cause(cause)
        .fix("load the module that it was built with, or add its directory to LD_LIBRARY_PATH")
        .about(Subject::Library(excerpt(&first.name)))
        .concerning(Concern::Start)
}

fn family(case: &Case, mpi: &Mpi) -> Fault {
    let name = &case.facts.workload.name;
    let path = excerpt(&mpi.path.to_string_lossy());
    if let Some(built_for) = mpi.built_for
        && let Some(found) = mpi.family
        && found != built_for
        && found != Family::Standard
    {
        let message =
            format!("{name} was built for {built_for} but would load {mpi}, so it will crash");
        let cause = format!(
            "the loader finds {path}; the two MPI families have different handles and constants"
        );
        let fix = format!(
            "put an MPI of the {built_for} family first in LD_LIBRARY_PATH, or rebuild the program"
        );
        // A preloaded library may translate between the two.
        let may_be_translated = case.facts.launch.env.has("LD_PRELOAD");
        return Finding::fail(Id::MpiAbi, Owner::Job, message)
            .cause(cause)
            .fix(fix)
            .concerning(Concern::Start)
            .doubtful_if(may_be_translated);
    }
    let message = format!("{name} loads {} from {path}", mpi.name_in_full());
    Finding::ok(Id::MpiAbi, message).concerning(Concern::Any)
}
