//! Will the tasks find each other, or each think that it is rank 0 of 1?

use super::advice::{Lack, give};
use super::case::{Case, Concern, Concerning, Fault};
use crate::probe::Facts;
use crate::probe::pmix::Obstacle;
use crate::probe::surroundings::Runtime;
use crate::workload::mpi::{Bootstrap, Derivative, Family, Mpi};
use crate::workload::{Change, Evidence, Launch, Stack};
use protocol::finding::text::excerpt;
use protocol::finding::{Audience, Finding, Id, Level, Owner};

pub fn check(case: &Case) -> Vec<Fault> {
    let workload = &case.facts.workload;
    let Some(mpi) = workload
        .known_mpi()
        .filter(|_| !case.facts.launch.has_own_launcher || case.facts.launch.is_running())
    else {
        return Vec::new();
    };
    let (launch, mut finding) = (&case.facts.launch, judge(case.facts, mpi));
    // Another Python will probably be found, with an MPI that we have not seen.
    if workload.is_python()
        && launch.change == Change::Likely
        && Bootstrap::offered(&launch.env) != Bootstrap::None
    {
        return Vec::new();
    }
    if finding.level.is_problem() && workload.evidence(Stack::Mpi) < Some(Evidence::Called) {
        finding.message += ", if it starts MPI at all";
    }
    // MPICH's derivatives may carry a PMIx client that no file name gives away. Intel's must be told of one.
    let may_speak_pmix = Bootstrap::offered(&launch.env) == Bootstrap::Pmix
        && mpi.family == Some(Family::Mpich)
        && mpi
            .derivative
            .is_some_and(|derivative| derivative != Derivative::Intel);
    vec![
        finding
            .concerning(Concern::Bootstrap)
            .doubtful_if(may_speak_pmix),
    ]
}

/// What serves this library, best first. `None` if that cannot be told from its files.
pub fn served_by(mpi: &Mpi, launch: &Launch) -> Option<Vec<Bootstrap>> {
    use Bootstrap::{None as Plain, Pmi2, Pmix};
    let env = &launch.env;
    let with = |parts: &[&str], bootstraps: &[Bootstrap]| {
        if parts.iter().any(|part| mpi.has(part)) {
            bootstraps.to_vec()
        } else {
            Vec::new()
        }
    };
    // Slurm's own PMI-1 library talks to srun, whatever --mpi says.
    let slurms = [
        with(&["libpmi2.", "mca_pmix_s2"], &[Pmi2]),
        with(&["libpmi.", "mca_pmix_s1"], &[Pmi2, Plain, Pmix]),
    ]
    .concat();
    match (mpi.family?, mpi.derivative) {
        (Family::OpenMpi, None) if mpi.major()? >= 5 => Some(vec![Pmix]),
        (Family::OpenMpi, None)
            if mpi.major()? >= 3 && mpi.has("mca_pmix_") && !mpi.has("mca_pmix_cray") =>
        {
            Some([with(&["mca_pmix_pmix", "mca_pmix_ext"], &[Pmix]), slurms].concat())
        }
        (Family::Mpich, Some(Derivative::Intel)) => match env.get("I_MPI_PMI_LIBRARY") {
            None => Some(vec![Pmi2]),
            Some(_) if env.get("I_MPI_PMI") == Some("pmix") && !mpi.lacks_pmi_library => {
                Some(vec![Pmix])
            }
            Some(library) if library.contains("libpmi2.") || mpi.lacks_pmi_library => {
                Some(vec![Pmi2])
            }
            Some(_) => None,
        },
        _ if env.has("MPIR_CVAR_PMI_VERSION")
            || mpi.has("libpals")
            || env
                .get("LD_PRELOAD")
                .is_some_and(|list| list.contains("libpmi") || list.contains("libmpi")) =>
        {
            None
        }
        // MPICH 5 can have both built in, and picks by the environment.
        (Family::Mpich, None) if mpi.has("libpmix.") && mpi.major() >= Some(5) => None,
        (Family::Mpich, None | Some(Derivative::Mvapich)) if mpi.has("libpmix.") => {
            Some([vec![Pmix], slurms].concat())
        }
        (Family::Mpich, None | Some(Derivative::Mvapich)) if !slurms.is_empty() => Some(slurms),
        (Family::Mpich, None) => Some(vec![Pmi2]),
        _ => None,
    }
}

fn judge(facts: &Facts, mpi: &Mpi) -> Finding {
    let (launch, program) = (&facts.launch, &facts.workload.name);
    let offered = Bootstrap::offered(&launch.env);
    let fail = |message: String| Finding::fail(Id::MpiBootstrap, Owner::Job, message);
    let runs = if launch.is_running() {
        "runs"
    } else {
        "would run"
    };
    let singletons = format!("every task of {program} {runs} alone, as rank 0 of 1");
    let farm = || {
        Finding::skip(
            Id::MpiBootstrap,
            format!("each task runs {program} alone, on work of its own"),
        )
    };
    if launch.lost_its_environment && launch.differs_by_task {
        return farm();
    }
    if launch.lost_its_environment {
        return fail(singletons)
            .cause("this is a task of a Slurm step, but its SLURM_ and PMI variables were cleared")
            .fix(give(&facts.basics.surroundings, Lack::Environment));
    }
    let served = served_by(mpi, launch);
    let is_served = served
        .as_ref()
        .is_some_and(|served| served.contains(&offered));
    if is_served && let Some(finding) = out_of_reach(facts, mpi, offered) {
        return finding;
    }
    let in_step = launch.env.has("SLURM_STEP_NUM_TASKS")
        && !launch.env.has("OMPI_COMM_WORLD_SIZE")
        && !launch.env.has("MPI_LOCALNRANKS")
        || launch.is_running();
    // Before version 5, an Open MPI that knows of Slurm aborts under srun even with one task.
    let aborts = mpi.major() < Some(5) && mpi.has("mca_schizo_slurm") && !launch.is_running();
    match served {
        _ if is_served => Finding::ok(
            Id::MpiBootstrap,
            format!("--mpi={} works with {}", offered.name(), mpi.name_in_full()),
        ),
        Some(_) if launch.differs_by_task && !aborts => farm(),
        Some(_) if launch.has_own_launcher && launch.tasks > 1 => fail(singletons)
            .cause(format!(
                "it uses {mpi}, which cannot talk to the mpirun or mpiexec that started it"
            ))
            .fix(format!(
                "start it with the mpirun or mpiexec of {mpi}, or with srun"
            )),
        Some(served) if in_step && (launch.tasks > 1 || aborts) => {
            let message = if aborts {
                format!("{program} would abort in MPI_Init")
            } else {
                singletons
            };
            let fix = served
                .first()
                .map_or("start it with mpirun".into(), |right| {
                    format!("use srun --mpi={}", right.name())
                });
            let mut cause = format!("{mpi} cannot use --mpi={}", offered.name());
            if let Some(library) = launch
                .env
                .get("I_MPI_PMI_LIBRARY")
                .filter(|_| mpi.lacks_pmi_library)
            {
                cause += &format!(
                    " because {}, which I_MPI_PMI_LIBRARY names, is missing",
                    excerpt(library)
                );
            }
            if mpi.derivative == Some(Derivative::Intel)
                && offered == Bootstrap::Pmix
                && !launch.env.has("I_MPI_PMI_LIBRARY")
            {
                cause += " unless I_MPI_PMI=pmix is set and I_MPI_PMI_LIBRARY names libpmix.so";
            }
            fail(message).cause(cause).fix(fix)
        }
        Some(served) => {
            let advice = served.first().map_or("mpirun".into(), |right| {
                format!("srun --mpi={}", right.name())
            });
            Finding::skip(
                Id::MpiBootstrap,
                format!(
                    "this is not a step with several tasks; in such a step, {} needs {advice}",
                    mpi.name_in_full()
                ),
            )
        }
        None if in_step && launch.tasks > 1 => Finding::new(
            Id::MpiBootstrap,
            Level::Unknown,
            Owner::Job,
            format!(
                "cannot tell whether --mpi={} works with {mpi}",
                offered.name()
            ),
        )
        .audience(Audience::ReportOnly),
        None => Finding::skip(
            Id::MpiBootstrap,
            format!("cannot tell which --mpi= value works with {mpi}"),
        ),
    }
}

fn out_of_reach(facts: &Facts, mpi: &Mpi, offered: Bootstrap) -> Option<Finding> {
    let launch = &facts.launch;
    let (level, cause, fix) = match (offered, &facts.pmix_obstacle) {
        (Bootstrap::Pmi2, _) if facts.basics.surroundings.runtime == Some(Runtime::Bundle) => (
            Level::Warn,
            "OCI runtimes close the descriptor that PMI_FD names, unless they are told to keep it"
                .into(),
            "use --mpi=pmix if the MPI supports it (admins: --preserve-fds in oci.conf)",
        ),
        (Bootstrap::Pmi2, _) if launch.env.has("PMI_FD") && !launch.pmi_fd_is_open => (
            Level::Fail,
            "PMI_FD is set, but that descriptor is closed".into(),
            "make the wrapper or the container keep the descriptor open (podman: --preserve-fds)",
        ),
        (Bootstrap::Pmix, Some(obstacle @ Obstacle::NoStore(_))) => (
            Level::Warn,
            obstacle.to_string(),
            "bind that directory, or set PMIX_MCA_gds=hash",
        ),
        (Bootstrap::Pmix, Some(obstacle)) => (
            Level::Fail,
            obstacle.to_string(),
            "give the container the host's network, and the PMIX_ variables",
        ),
        _ => return None,
    };
    let verb = if level == Level::Fail {
        "cannot"
    } else {
        "may fail to"
    };
    Some(
        Finding::new(
            Id::MpiBootstrap,
            level,
            Owner::Job,
            format!("{mpi} {verb} reach Slurm's --mpi={} server", offered.name()),
        )
        .cause(cause)
        .fix(fix),
    )
}
