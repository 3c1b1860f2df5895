//! The MPI library resolves, and is of the family that the program was built for.

use super::case::{Case, Concern, Concerning, Fault};
use super::gpu_driver::is_driver_library;
use super::libraries::INSTALL_VERBS;
use crate::workload::loader::Missing;
use crate::workload::mpi::{Family, Mpi};
use crate::workload::{Blind, Stack};
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Finding, Id, Level, Owner, Subject};

pub fn check(case: &Case) -> Vec<Fault> {
    let workload = &case.facts.workload;
    let (verbs, others): (Vec<_>, Vec<_>) = workload
        .missing
        .iter()
        .partition(|missing| missing.name.starts_with("libibverbs."));
    let others: Vec<_> = others
        .into_iter()
        .filter(|missing| !is_driver_library(&missing.name))
        .collect();
    let abi = match workload.known_mpi() {
        _ if !others.is_empty() && workload.loads(Stack::Mpi) => unresolved(case, &others),
        Some(mpi) => family(case, mpi),
        None => without_mpi(case).concerning(Concern::Any),
    };
    let verbs = verbs.first().map(|missing| {
        let message = format!(
            "{} cannot start without {}",
            workload.name,
            excerpt(&missing.name)
        );
        Finding::fail(
            Id::RdmaLibrary,
            case.facts.basics.surroundings.installer(),
            message,
        )
        .fix(INSTALL_VERBS)
        .about(Subject::Library(excerpt(&missing.name)))
        .concerning(Concern::Start)
        .doubtful_if(!workload.doubts.is_empty())
    });
    verbs.into_iter().chain([abi]).collect()
}

fn without_mpi(case: &Case) -> Finding {
    let (workload, name) = (&case.facts.workload, &case.facts.workload.name);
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
        None => match workload
            .doubts
            .first()
            .filter(|_| !workload.missing.is_empty())
        {
            Some(doubt) => unknown(doubt.to_string()),
            None => skip(format!("{name} links no MPI")),
        },
    }
}

fn unresolved(case: &Case, missing: &[&Missing]) -> Fault {
    let (workload, first) = (&case.facts.workload, missing[0]);
    let names = list(missing.iter().map(|missing| excerpt(&missing.name)));
    if let Some(doubt) = workload.doubts.first() {
        let finding = Finding::new(
            Id::MpiAbi,
            Level::Unknown,
            Owner::Job,
            format!("did not find {names}"),
        );
        return finding.cause(doubt.to_string()).concerning(Concern::Any);
    }
    let cause = match &*first.name {
        "libmpi_cxx.so.40" => {
            "Open MPI 5 dropped the C++ bindings that the program was linked with".into()
        }
        _ => format!(
            "{} needs {}, which is not in any directory that the loader searches",
            excerpt(&first.needed_by),
            excerpt(&first.name)
        ),
    };
    let owner = if case.facts.basics.surroundings.in_container() {
        Owner::Image
    } else {
        Owner::Job
    };
    Finding::fail(
        Id::MpiAbi,
        owner,
        format!("{} cannot start without {names}", workload.name),
    )
    .cause(cause)
    .fix("load the module that it was built with, or add its directory to LD_LIBRARY_PATH")
    .about(Subject::Library(excerpt(&first.name)))
    .concerning(Concern::Start)
}

fn family(case: &Case, mpi: &Mpi) -> Fault {
    let (name, path) = (
        &case.facts.workload.name,
        excerpt(&mpi.path.to_string_lossy()),
    );
    match (mpi.built_for, mpi.family) {
        (Some(built_for), Some(found)) if built_for != found && found != Family::Standard => {
            Finding::fail(
                Id::MpiAbi,
                Owner::Job,
                format!("{name} was built for {built_for} but would load {mpi}, so it will crash"),
            )
            .cause(format!(
                "the loader finds {path}; the two MPI families have different handles and constants"
            ))
            .fix(format!(
                "put an MPI of the {built_for} family first in LD_LIBRARY_PATH, or rebuild the program"
            ))
            .concerning(Concern::Start)
            // A preloaded library may translate between the two.
            .doubtful_if(case.facts.launch.env.has("LD_PRELOAD"))
        }
        _ => {
            let full_name = mpi.name_in_full();
            Finding::ok(Id::MpiAbi, format!("{name} loads {full_name} from {path}"))
                .concerning(Concern::Any)
        }
    }
}
