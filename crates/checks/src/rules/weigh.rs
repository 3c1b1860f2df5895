//! The one place where a level is lowered, and where skips apply.

use super::bootstrap::served_by;
use super::case::{Case, Concern, Fault};
use crate::forecast::Transport;
use crate::workload::mpi::Bootstrap;
use crate::workload::{Blind, Change, Evidence, Launch, Stack};
use protocol::finding::{Audience, Finding, Id, Level, Owner, Subject};
use protocol::policy::Mode;

#[derive(Clone, Copy)]
struct Weight {
    highest: Level,
    /// Too doubtful for the default mode, which nobody asked for.
    is_quiet: bool,
}

const FULL: Weight = Weight {
    highest: Level::Fail,
    is_quiet: false,
};
const WARN: Weight = Weight {
    highest: Level::Warn,
    is_quiet: false,
};
const QUIET: Weight = Weight {
    highest: Level::Warn,
    is_quiet: true,
};
const IRRELEVANT: Weight = Weight {
    highest: Level::Skip,
    is_quiet: true,
};

impl Weight {
    fn and(self, other: Self) -> Self {
        Self {
            highest: self.highest.min(other.highest),
            is_quiet: self.is_quiet || other.is_quiet,
        }
    }

    fn warn_if(self, condition: bool) -> Self {
        if condition { self.and(WARN) } else { self }
    }
}

/// In the order of their ids.
pub fn weigh(faults: Vec<Fault>, case: &Case) -> Vec<Finding> {
    let wanted = faults
        .into_iter()
        .filter(|fault| !case.policy.skips.contains(fault.finding.id));
    let is_worth_sending = |finding: &Finding| {
        case.policy.mode == Mode::Report
            || finding.level.is_problem() && finding.audience != Audience::ReportOnly
    };
    let mut findings: Vec<_> = wanted
        .map(|fault| settle(fault, case))
        .filter(is_worth_sending)
        .collect();
    findings.sort_by_key(|finding| (finding.id, std::cmp::Reverse(finding.level)));
    let mut kept: Vec<Finding> = Vec::new();
    for finding in findings {
        // Two stacks may well meet the same fault.
        let repeats = |earlier: &Finding| {
            let is_alike = earlier.level == finding.level
                || earlier.level >= Level::Warn && finding.level != Level::Unknown;
            earlier.id == finding.id && earlier.subject.covers(&finding.subject) && is_alike
        };
        if !kept.iter().any(repeats) {
            kept.push(finding);
        }
    }
    kept
}

pub fn highest_level(concern: Concern, case: &Case) -> Level {
    weight(concern, Owner::Job, case).highest
}

fn settle(
    Fault {
        mut finding,
        concern,
        is_doubtful,
    }: Fault,
    case: &Case,
) -> Finding {
    let (launch, workload) = (&case.facts.launch, &case.facts.workload);
    // The container may get its own of these, so the host's say nothing about it. Apptainer shares them.
    let shares_them = workload
        .apptainer
        .as_ref()
        .is_some_and(|apptainer| apptainer.contains.is_none())
        && finding.id.area() == "shm";
    let is_the_hosts = matches!(workload.blind, Some(Blind::Container { .. }))
        && matches!(finding.id.area(), "shm" | "net")
        && concern != Concern::Ranks
        && !shares_them;
    if is_the_hosts && finding.level == Level::Ok {
        return Finding {
            level: Level::Skip,
            message: format!("on the host, {}", finding.message),
            ..finding
        };
    }
    if !finding.level.is_problem() {
        return finding;
    }
    let weight = weight(concern, finding.owner, case)
        .and(if launch.is_running() {
            while_running(&finding, concern, case)
        } else {
            by_what_comes_between(&finding, concern, launch)
        })
        .warn_if(is_doubtful || is_the_hosts);
    if weight.highest == Level::Skip {
        log::debug!(
            "{} does not count here, since it concerns {concern:?}: {}",
            finding.id,
            finding.message
        );
        let message = format!("{}; this step does not depend on that", finding.message);
        return Finding::skip(finding.id, message).about(finding.subject);
    }
    if weight.highest < finding.level {
        log::debug!(
            "{} is only a WARN, since it is not certain to harm this step ({concern:?})",
            finding.id
        );
        finding.level = weight.highest;
    }
    if (weight.is_quiet || is_doubtful && launch.is_running())
        && finding.audience == Audience::ByLevel
    {
        finding.audience = Audience::StrictAndReport;
    }
    // Whether that does harm shows in its traffic, and then this is the cause of `tcp-fallback`.
    let only_starts_nccl = workload.loads(Stack::Nccl) && concern == Concern::Steering(Stack::Mpi);
    if launch.is_running() && (finding.id == Id::MpiTransport || only_starts_nccl) {
        finding.audience = Audience::ReportOnly;
    }
    if is_about_a_library(concern) && launch.has_task_prolog {
        finding.details.push(
            "a TaskProlog may still supply it; to check after that, run `slurm-preflight exec -- PROGRAM`"
                .into(),
        );
    }
    if let (Concern::Need, Some(note)) = (concern, &case.policy.needs_note) {
        finding.fix = Some(
            finding
                .fix
                .map_or(note.clone(), |fix| format!("{fix}; {note}")),
        );
    }
    finding
}

fn is_about_a_library(concern: Concern) -> bool {
    matches!(
        concern,
        Concern::Start | Concern::Library(_) | Concern::GpuLibrary
    )
}

/// Its limits and libraries are facts. Its variables are only those that it started with.
fn while_running(finding: &Finding, concern: Concern, case: &Case) -> Weight {
    let is_a_setting = matches!(
        concern,
        Concern::Setting(_) | Concern::Steering(_) | Concern::Ranks
    ) || matches!(finding.subject, Subject::Setting(_));
    let is_refuted =
        matches!(concern, Concern::Library(_)) && case.facts.workload.holds_rdma_device;
    if is_about_used_room(finding) || is_refuted {
        IRRELEVANT
    } else {
        FULL.warn_if(is_a_setting)
    }
}

/// Such a finding means nothing once the step's own tasks may be what has taken that room.
fn is_about_used_room(finding: &Finding) -> bool {
    match finding.id {
        Id::ShmSmall => finding.subject == Subject::aspect("files"),
        id => matches!(
            id,
            Id::MemoryHeadroom | Id::PidsLow | Id::ShmOverMemory | Id::DiskFull
        ),
    }
}

/// A FAIL if nothing between our look and the program can change the outcome, a WARN if something might,
/// and nothing if we would only guess.
fn by_what_comes_between(finding: &Finding, concern: Concern, launch: &Launch) -> Weight {
    let is_a_limit = matches!(finding.id, Id::MemlockLow | Id::FilesLow);
    let is_a_setting = matches!(
        concern,
        Concern::Setting(_) | Concern::Steering(_) | Concern::Bootstrap | Concern::TemporaryFiles
    ) || matches!(finding.subject, Subject::Setting(_));
    let is_overridden =
        matches!(&finding.subject, Subject::Setting(name) if launch.overridden.contains(name));
    let script_may_change = launch.is_shell || launch.change > Change::None;
    // mpirun can hand its ranks variables that its daemons do not have, but no other limits.
    let may_change = script_may_change || launch.has_own_launcher && !is_a_limit;
    if is_overridden || concern == Concern::Ranks && launch.may_not_start {
        IRRELEVANT
    } else if is_about_a_library(concern) || finding.subject == Subject::aspect("cuda") {
        if launch.change == Change::Likely {
            IRRELEVANT
        } else {
            FULL.warn_if(may_change || launch.has_task_prolog)
        }
    } else if is_a_limit && launch.sets_limits && finding.owner == Owner::Job {
        IRRELEVANT
    } else if finding.id == Id::MpiTransport && launch.change == Change::Likely {
        QUIET
    } else {
        FULL.warn_if(may_change && (is_a_limit || is_a_setting))
    }
}

fn weight(concern: Concern, owner: Owner, case: &Case) -> Weight {
    let (workload, policy) = (&case.facts.workload, case.policy);
    let only_if = |condition: bool| if condition { FULL } else { IRRELEVANT };
    let is_open = policy.is_asked || workload.blind.is_some();
    match concern {
        Concern::Any | Concern::Need | Concern::Start => FULL,
        Concern::Work => only_if(policy.is_asked || !workload.is_plain()),
        Concern::Threads if workload.is_plain_python => only_if(policy.is_asked),
        Concern::Threads => only_if(is_open || workload.loads(Stack::Threads)),
        Concern::Shm if case.facts.launch.is_shell => FULL,
        Concern::Shm | Concern::ShmRoom => shared_memory(owner, case),
        Concern::GpuLibrary if workload.evidence(Stack::Gpu) >= Some(Evidence::Called) => FULL,
        Concern::GpuLibrary
            if workload.loads(Stack::Gpu)
                || workload.loads(Stack::Nccl)
                || workload.is_python() =>
        {
            WARN
        }
        Concern::GpuLibrary => only_if(is_open).and(QUIET),
        Concern::Bootstrap if workload.evidence(Stack::Mpi) >= Some(Evidence::Called) => FULL,
        Concern::Bootstrap => QUIET,
        Concern::TemporaryFiles
            if policy.is_asked || workload.evidence(Stack::Mpi) >= Some(Evidence::Called) =>
        {
            FULL
        }
        Concern::TemporaryFiles => only_if(!workload.is_plain()).and(WARN),
        Concern::Ranks if !is_open => IRRELEVANT,
        Concern::Ranks => match workload.evidence(Stack::Torch) {
            Some(Evidence::Called | Evidence::Observed) => FULL,
            Some(Evidence::Loadable) => WARN,
            // Its imports were read, and torch is not among them.
            _ if workload.blind == Some(Blind::Python) && workload.unseen.is_none() => QUIET,
            _ => WARN,
        },
        _ if !case.facts.network_matters(policy) => IRRELEVANT,
        Concern::Network => FULL,
        Concern::Fabric(stack) => between_nodes(stack, case)
            .and(on_the_fabric(stack, case))
            .and(over_rdma(stack, case))
            .and(by_evidence(stack, owner, case)),
        // A rank without peers registers little.
        Concern::Memlock(Stack::Mpi) if has_lone_ranks(case) => QUIET,
        Concern::Memlock(stack) => over_rdma(stack, case).and(by_evidence(stack, owner, case)),
        Concern::Library(stack) => between_nodes(stack, case)
            .and(on_the_fabric(stack, case))
            .and(library(stack, owner, case)),
        Concern::Steering(stack) => between_nodes(stack, case).and(setting(stack, owner, case)),
        Concern::Setting(stack) => setting(stack, owner, case),
    }
}

/// A FAIL needs evidence about this job, unless the user has asked for a verdict or stated a need.
fn by_evidence(stack: Stack, owner: Owner, case: &Case) -> Weight {
    let workload = &case.facts.workload;
    let insists = case.policy.is_asked || case.policy.needs.fabric();
    match workload.evidence(stack) {
        None => IRRELEVANT,
        Some(Evidence::Called | Evidence::Observed) => FULL,
        Some(Evidence::Guessed) if stack != Stack::Unnamed => QUIET,
        Some(_) if insists => FULL,
        // A task farm may link MPI through HDF5 and never start it.
        Some(Evidence::Loadable) if stack == Stack::Mpi => QUIET,
        Some(Evidence::Loadable | Evidence::Configured) => WARN,
        Some(Evidence::Guessed) => guessed(owner, case),
    }
}

/// A bad node is bad for whatever a batch script will start, and `decide` spares the script itself.
fn guessed(owner: Owner, case: &Case) -> Weight {
    if case.facts.launch.is_shell && owner == Owner::Node {
        Weight {
            is_quiet: true,
            ..FULL
        }
    } else {
        QUIET
    }
}

fn shared_memory(owner: Owner, case: &Case) -> Weight {
    let workload = &case.facts.workload;
    let communicates = workload.communicates();
    let has_gpus = workload.evidence(Stack::Gpu).is_some();
    let uses_it = workload.is_python()
        || communicates >= Some(Evidence::Called)
        || workload.loads(Stack::Nccl)
        || workload.blind.is_some() && has_gpus;
    if case.policy.is_asked || uses_it && !workload.is_one_python_process {
        FULL
    } else if workload.blind.is_some() || communicates >= Some(Evidence::Loadable) {
        guessed(owner, case)
    } else {
        IRRELEVANT
    }
}

/// Whether its MPI ranks are meant to run alone: it is a step of one task, or a task farm.
fn has_lone_ranks(case: &Case) -> bool {
    let launch = &case.facts.launch;
    let is_a_step = launch.is_a_steps() || launch.env.has("SLURM_STEP_NUM_TASKS");
    let is_the_only_one = launch.tasks == 1
        && !launch.spans_nodes()
        && (launch.is_running() || !launch.has_own_launcher);
    let served = case
        .facts
        .workload
        .mpi
        .as_ref()
        .and_then(|mpi| served_by(mpi.as_ref().ok()?, launch));
    let cannot_meet = served.map(|served| !served.contains(&Bootstrap::offered(&launch.env)));
    let is_a_farm = !launch.has_own_launcher
        && match cannot_meet {
            Some(cannot_meet) => cannot_meet && (launch.differs_by_task || launch.is_running()),
            None => launch.differs_by_task && Bootstrap::offered(&launch.env) == Bootstrap::None,
        };
    is_a_step && (is_the_only_one || is_a_farm)
}

fn between_nodes(stack: Stack, case: &Case) -> Weight {
    if stack == Stack::Mpi && has_lone_ranks(case) {
        return IRRELEVANT;
    }
    let route = case.forecast.and_then(|forecast| forecast.route(stack));
    match (
        route.map(|route| &route.transport),
        &case.facts.workload.blind,
    ) {
        (Some(Transport::SharedMemory), Some(Blind::NoProgram)) => WARN,
        (Some(Transport::SharedMemory) | None, _) => IRRELEVANT,
        (Some(_), _) => FULL,
    }
}

fn on_the_fabric(stack: Stack, case: &Case) -> Weight {
    let route = case.forecast.and_then(|forecast| forecast.route(stack));
    if route.is_some_and(|route| route.is_incidental) {
        QUIET
    } else {
        FULL
    }
}

fn over_rdma(stack: Stack, case: &Case) -> Weight {
    let route = case.forecast.and_then(|forecast| forecast.route(stack));
    if route.is_some_and(|route| route.forgoes_rdma()) && !case.policy.needs.fabric() {
        QUIET
    } else {
        FULL
    }
}

fn library(stack: Stack, owner: Owner, case: &Case) -> Weight {
    let workload = &case.facts.workload;
    let is_used = workload.evidence(stack) >= Some(Evidence::Called)
        || workload.loads(stack) && case.policy.needs.fabric();
    by_evidence(stack, owner, case).warn_if(!is_used)
}

fn setting(stack: Stack, owner: Owner, case: &Case) -> Weight {
    let (facts, workload) = (case.facts, &case.facts.workload);
    let is_known = workload.communicates() >= Some(Evidence::Loadable);
    match workload.evidence(stack) {
        // Its files count like its variables, but UCX is too rare under Python to refuse for.
        Some(Evidence::Guessed)
            if case.policy.is_asked && !is_known && workload.blind.is_some() =>
        {
            FULL.warn_if(stack == Stack::Ucx && workload.is_python())
        }
        Some(Evidence::Configured)
            if !case.policy.is_asked && facts.launch.nodes == 1 && !facts.gpus.are_the_jobs =>
        {
            QUIET
        }
        _ => by_evidence(stack, owner, case),
    }
}
