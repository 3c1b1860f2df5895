//! MPI's tasks find each other, so that none of them thinks that it is rank 0 of 1.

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
    let launch = &case.facts.launch;
    let workload = &case.facts.workload;
    let Some(mpi) = workload.known_mpi() else {
        return Vec::new();
    };
    if launch.has_own_launcher && !launch.is_running() {
        return Vec::new();
    }
    let offered = Bootstrap::offered(&launch.env);
    // Another Python will probably be found, with an MPI that we have not seen.
    if workload.is_python() && launch.change == Change::Likely && offered != Bootstrap::None {
        return Vec::new();
    }
    let mut finding = judge(case.facts, mpi, offered);
    if finding.level.is_problem() && workload.evidence(Stack::Mpi) < Some(Evidence::Called) {
        finding.message += ", if it starts MPI at all";
    }
    // MPICH's derivatives may carry a PMIx client that no file name gives away. Intel's must be
    // told of one.
    let may_speak_pmix = offered == Bootstrap::Pmix
        && mpi.family == Some(Family::Mpich)
        && mpi
            .derivative
            .is_some_and(|derivative| derivative != Derivative::Intel);
    let fault = finding.concerning(Concern::Bootstrap);
    vec![fault.doubtful_if(may_speak_pmix)]
}

/// Returns the values of `--mpi` that serve this library, best first, or `None` if its files do not
/// tell.
pub fn served_by(mpi: &Mpi, launch: &Launch) -> Option<Vec<Bootstrap>> {
    match (mpi.family?, mpi.derivative) {
        (Family::OpenMpi, None) => serving_open_mpi(mpi),
        (Family::Mpich, Some(Derivative::Intel)) => serving_intel_mpi(mpi, launch),
        (Family::Mpich, None | Some(Derivative::Mvapich)) => serving_mpich(mpi, launch),
        _ => None,
    }
}

fn serving_open_mpi(mpi: &Mpi) -> Option<Vec<Bootstrap>> {
    let major = mpi.major()?;
    if major >= 5 {
        return Some(vec![Bootstrap::Pmix]);
    }
    if major < 3 || !mpi.has("mca_pmix_") || mpi.has("mca_pmix_cray") {
        return None;
    }
    let mut served = Vec::new();
    if mpi.has("mca_pmix_pmix") || mpi.has("mca_pmix_ext") {
        served.push(Bootstrap::Pmix);
    }
    served.extend(through_slurms_libraries(mpi));
    Some(served)
}

fn serving_intel_mpi(mpi: &Mpi, launch: &Launch) -> Option<Vec<Bootstrap>> {
    let Some(library) = launch.env.get("I_MPI_PMI_LIBRARY") else {
        return Some(vec![Bootstrap::Pmi2]);
    };
    if mpi.lacks_pmi_library {
        return Some(vec![Bootstrap::Pmi2]);
    }
    if launch.env.get("I_MPI_PMI") == Some("pmix") {
        return Some(vec![Bootstrap::Pmix]);
    }
    if library.contains("libpmi2.") {
        return Some(vec![Bootstrap::Pmi2]);
    }
    None
}

/// This covers MPICH itself and MVAPICH.
fn serving_mpich(mpi: &Mpi, launch: &Launch) -> Option<Vec<Bootstrap>> {
    let preloaded = launch.env.get("LD_PRELOAD").unwrap_or_default();
    let may_use_another_client = launch.env.has("MPIR_CVAR_PMI_VERSION")
        || mpi.has("libpals")
        || preloaded.contains("libpmi")
        || preloaded.contains("libmpi");
    if may_use_another_client {
        return None;
    }
    let is_mpich_itself = mpi.derivative.is_none();
    let mut served = Vec::new();
    if mpi.has("libpmix.") {
        // MPICH 5 can have both clients built in, and picks by the environment.
        if is_mpich_itself && mpi.major().is_some_and(|major| major >= 5) {
            return None;
        }
        served.push(Bootstrap::Pmix);
    }
    served.extend(through_slurms_libraries(mpi));
    if !served.is_empty() {
        return Some(served);
    }
    if is_mpich_itself {
        return Some(vec![Bootstrap::Pmi2]);
    }
    None
}

fn through_slurms_libraries(mpi: &Mpi) -> Vec<Bootstrap> {
    let mut served = Vec::new();
    // Open MPI calls its components for Slurm's PMI-2 and PMI-1 `s2` and `s1`.
    if mpi.has("libpmi2.") || mpi.has("mca_pmix_s2") {
        served.push(Bootstrap::Pmi2);
    }
    // Slurm's own PMI-1 library talks to srun, whatever --mpi says.
    if mpi.has("libpmi.") || mpi.has("mca_pmix_s1") {
        served.extend([Bootstrap::Pmi2, Bootstrap::None, Bootstrap::Pmix]);
    }
    served
}

fn judge(facts: &Facts, mpi: &Mpi, offered: Bootstrap) -> Finding {
    let launch = &facts.launch;
    if launch.lost_its_environment {
        if launch.differs_by_task {
            return task_farm(facts);
        }
        return singletons(facts)
            .cause("this is a task of a Slurm step, but its SLURM_ and PMI variables were cleared")
            .fix(give(&facts.basics.surroundings, Lack::Environment));
    }
    let Some(served) = served_by(mpi, launch) else {
        return cannot_tell(launch, mpi, offered);
    };
    if !served.contains(&offered) {
        return not_served(facts, mpi, offered, served.first().copied());
    }
    if let Some(finding) = out_of_reach(facts, mpi, offered) {
        return finding;
    }
    let message = format!("--mpi={} works with {}", offered.name(), mpi.name_in_full());
    Finding::ok(Id::MpiBootstrap, message)
}

/// The ranks of an mpirun may have a step's variables too, but are not that step's tasks.
fn is_a_steps_task(launch: &Launch) -> bool {
    let env = &launch.env;
    let is_under_mpirun = env.has("OMPI_COMM_WORLD_SIZE") || env.has("MPI_LOCALNRANKS");
    launch.is_running() || (env.has("SLURM_STEP_NUM_TASKS") && !is_under_mpirun)
}

/// Reports that each task believes itself to be the only one.
fn singletons(facts: &Facts) -> Finding {
    let program = &facts.workload.name;
    let runs = if facts.launch.is_running() {
        "runs"
    } else {
        "would run"
    };
    let message = format!("every task of {program} {runs} alone, as rank 0 of 1");
    Finding::fail(Id::MpiBootstrap, Owner::Job, message)
}

/// Tasks that each have their own work are meant to run alone.
fn task_farm(facts: &Facts) -> Finding {
    let program = &facts.workload.name;
    let message = format!("each task runs {program} alone, on work of its own");
    Finding::skip(Id::MpiBootstrap, message)
}

fn cannot_tell(launch: &Launch, mpi: &Mpi, offered: Bootstrap) -> Finding {
    if is_a_steps_task(launch) && launch.tasks > 1 {
        let message = format!(
            "cannot tell whether --mpi={} works with {mpi}",
            offered.name()
        );
        return Finding::new(Id::MpiBootstrap, Level::Unknown, Owner::Job, message)
            .audience(Audience::ReportOnly);
    }
    let message = format!("cannot tell which --mpi= value works with {mpi}");
    Finding::skip(Id::MpiBootstrap, message)
}

/// Judges an MPI that cannot use what is `offered`. `best` is what it could use, if there is
/// anything.
fn not_served(facts: &Facts, mpi: &Mpi, offered: Bootstrap, best: Option<Bootstrap>) -> Finding {
    let launch = &facts.launch;
    // Before version 5, an Open MPI that knows of Slurm aborts under srun even with one task.
    let may_be_before_5 = mpi.major().is_none_or(|major| major < 5);
    let aborts = may_be_before_5 && mpi.has("mca_schizo_slurm") && !launch.is_running();
    if launch.differs_by_task && !aborts {
        return task_farm(facts);
    }
    if launch.has_own_launcher && launch.tasks > 1 {
        let cause =
            format!("it uses {mpi}, which cannot talk to the mpirun or mpiexec that started it");
        let fix = format!("start it with the mpirun or mpiexec of {mpi}, or with srun");
        return singletons(facts).cause(cause).fix(fix);
    }

    let is_harmed = is_a_steps_task(launch) && (launch.tasks > 1 || aborts);
    if !is_harmed {
        let advice = match best {
            Some(best) => format!("srun --mpi={}", best.name()),
            None => "mpirun".into(),
        };
        let message = format!(
            "this is not a step with several tasks; in such a step, {} needs {advice}",
            mpi.name_in_full()
        );
        return Finding::skip(Id::MpiBootstrap, message);
    }

    let finding = if aborts {
        let message = format!("{} would abort in MPI_Init", facts.workload.name);
        Finding::fail(Id::MpiBootstrap, Owner::Job, message)
    } else {
        singletons(facts)
    };
    let fix = match best {
        Some(best) => format!("use srun --mpi={}", best.name()),
        None => "start it with mpirun".into(),
    };
    finding.cause(why_not_served(launch, mpi, offered)).fix(fix)
}

fn why_not_served(launch: &Launch, mpi: &Mpi, offered: Bootstrap) -> String {
    let mut cause = format!("{mpi} cannot use --mpi={}", offered.name());
    if mpi.lacks_pmi_library
        && let Some(library) = launch.env.get("I_MPI_PMI_LIBRARY")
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
    cause
}

/// Reports what keeps the MPI from a server that it could otherwise use.
fn out_of_reach(facts: &Facts, mpi: &Mpi, offered: Bootstrap) -> Option<Finding> {
    let launch = &facts.launch;
    let server = format!("Slurm's --mpi={} server", offered.name());
    let may_fail = Finding::warn(
        Id::MpiBootstrap,
        Owner::Job,
        format!("{mpi} may fail to reach {server}"),
    );
    let fails = Finding::fail(
        Id::MpiBootstrap,
        Owner::Job,
        format!("{mpi} cannot reach {server}"),
    );

    if offered == Bootstrap::Pmi2 {
        if facts.basics.surroundings.runtime == Some(Runtime::Bundle) {
            let cause = "OCI runtimes close the descriptor that PMI_FD names, unless they are told to keep it";
            let fix = "use --mpi=pmix if the MPI supports it (admins: --preserve-fds in oci.conf)";
            return Some(may_fail.cause(cause).fix(fix));
        }
        if launch.env.has("PMI_FD") && !launch.pmi_fd_is_open {
            let cause = "PMI_FD is set, but that descriptor is closed";
            let fix = "make the wrapper or the container keep the descriptor open (podman: --preserve-fds)";
            return Some(fails.cause(cause).fix(fix));
        }
    }
    if offered == Bootstrap::Pmix
        && let Some(obstacle) = &facts.pmix_obstacle
    {
        let finding = match obstacle {
            Obstacle::NoStore(_) => may_fail.fix("bind that directory, or set PMIX_MCA_gds=hash"),
            _ => fails.fix("give the container the host's network, and the PMIX_ variables"),
        };
        return Some(finding.cause(obstacle.to_string()));
    }
    None
}
