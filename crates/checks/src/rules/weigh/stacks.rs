//! How much a fault of a network stack counts.
//!
//! `by_evidence` is the table "When a fault counts" in docs/launches.md.

use super::weight::{FULL, IRRELEVANT, QUIET, WARN, Weight};
use crate::forecast::Transport;
use crate::rules::bootstrap::served_by;
use crate::rules::case::Case;
use crate::workload::mpi::Bootstrap;
use crate::workload::{Blind, Evidence, Stack};
use protocol::finding::Owner;

/// What is known of a job's use of one stack.
enum Known {
    /// The job calls the library, or a running process has started it.
    CallsIt,
    /// The user has stated a requirement, or has asked for a verdict.
    UserInsists,
    /// The job only loads the library, or sets its variables.
    LoadsOrConfiguresIt,
    /// The job only links MPI. A task farm may link it through HDF5 and never start it.
    OnlyLinksMpi,
    /// Nothing points to this stack. It is followed only so that its settings are judged.
    NoSignOfIt,
    /// Nothing is known of how the job communicates.
    Nothing,
    /// The job does not use the stack.
    DoesNotUseIt,
}

/// A FAIL needs evidence about this job, unless the user has asked for a verdict or stated a need.
fn by_evidence(stack: Stack, owner: Owner, case: &Case) -> Weight {
    match what_is_known(stack, case) {
        Known::CallsIt => FULL,
        Known::UserInsists => FULL,
        Known::LoadsOrConfiguresIt => WARN,
        Known::OnlyLinksMpi => QUIET,
        Known::NoSignOfIt => QUIET,
        Known::Nothing => without_evidence(owner, case),
        Known::DoesNotUseIt => IRRELEVANT,
    }
}

fn what_is_known(stack: Stack, case: &Case) -> Known {
    let Some(evidence) = case.facts.workload.evidence(stack) else {
        return Known::DoesNotUseIt;
    };
    if evidence >= Evidence::Called {
        return Known::CallsIt;
    }
    if evidence == Evidence::Guessed && stack != Stack::Unnamed {
        return Known::NoSignOfIt;
    }
    if case.policy.is_asked || case.policy.needs.fabric() {
        return Known::UserInsists;
    }
    if evidence == Evidence::Guessed {
        return Known::Nothing;
    }
    if evidence == Evidence::Loadable && stack == Stack::Mpi {
        return Known::OnlyLinksMpi;
    }
    Known::LoadsOrConfiguresIt
}

/// The weight of a fault for a job of which nothing is known.
///
/// A bad node is bad for whatever a batch script will start, and `decide` spares the script itself.
pub fn without_evidence(owner: Owner, case: &Case) -> Weight {
    if case.facts.launch.is_shell && owner == Owner::Node {
        return Weight {
            is_quiet: true,
            ..FULL
        };
    }
    QUIET
}

/// The weight of a fault of the ports that the stack sends through.
pub fn fabric(stack: Stack, owner: Owner, case: &Case) -> Weight {
    by_evidence(stack, owner, case)
        .and(between_nodes(stack, case))
        .and(on_the_fabric(stack, case))
        .and(over_rdma(stack, case))
}

/// The weight of a low limit on the memory that the stack can register.
pub fn memlock(stack: Stack, owner: Owner, case: &Case) -> Weight {
    // A rank without peers registers little.
    if stack == Stack::Mpi && has_lone_ranks(case) {
        return QUIET;
    }
    by_evidence(stack, owner, case).and(over_rdma(stack, case))
}

/// The weight of a library that the stack loads late, and that is missing.
pub fn library(stack: Stack, owner: Owner, case: &Case) -> Weight {
    let weight = by_evidence(stack, owner, case)
        .and(between_nodes(stack, case))
        .and(on_the_fabric(stack, case));
    let workload = &case.facts.workload;
    let is_called = workload.evidence(stack) >= Some(Evidence::Called);
    let is_required = workload.loads(stack) && case.policy.needs.fabric();
    if is_called || is_required {
        weight
    } else {
        weight.and(WARN)
    }
}

/// The weight of a setting that matters only between nodes.
pub fn steering(stack: Stack, owner: Owner, case: &Case) -> Weight {
    setting(stack, owner, case).and(between_nodes(stack, case))
}

/// The weight of a setting that matters even on one node.
pub fn setting(stack: Stack, owner: Owner, case: &Case) -> Weight {
    let facts = case.facts;
    let workload = &facts.workload;
    let evidence = workload.evidence(stack);

    let may_hide_any_stack =
        workload.blind.is_some() && workload.communicates() < Some(Evidence::Loadable);
    if evidence == Some(Evidence::Guessed) && case.policy.is_asked && may_hide_any_stack {
        // A stack's files count like its variables, but UCX is too rare under Python to refuse for.
        if stack == Stack::Ucx && workload.is_python() {
            return WARN;
        }
        return FULL;
    }

    let is_one_node_without_gpus = facts.launch.nodes == 1 && !facts.gpus.are_the_jobs;
    if evidence == Some(Evidence::Configured) && !case.policy.is_asked && is_one_node_without_gpus {
        return QUIET;
    }
    by_evidence(stack, owner, case)
}

/// A fault counts only if the stack sends data to other nodes.
fn between_nodes(stack: Stack, case: &Case) -> Weight {
    if stack == Stack::Mpi && has_lone_ranks(case) {
        return IRRELEVANT;
    }
    let Some(route) = case.route(stack) else {
        return IRRELEVANT;
    };
    if route.transport != Transport::SharedMemory {
        return FULL;
    }
    if case.facts.workload.blind == Some(Blind::NoProgram) {
        return WARN;
    }
    IRRELEVANT
}

/// A fault counts little if the stack has only ports that are probably not meant as a fabric.
fn on_the_fabric(stack: Stack, case: &Case) -> Weight {
    let is_incidental = case.route(stack).is_some_and(|route| route.is_incidental);
    if is_incidental { QUIET } else { FULL }
}

/// A fault counts little if the stack stays on TCP anyway, and the job does not require RDMA.
fn over_rdma(stack: Stack, case: &Case) -> Weight {
    let stays_on_tcp = case.route(stack).is_some_and(|route| route.forgoes_rdma());
    if stays_on_tcp && !case.policy.needs.fabric() {
        QUIET
    } else {
        FULL
    }
}

/// MPI ranks are meant to run alone in a step of one task, and in a task farm.
fn has_lone_ranks(case: &Case) -> bool {
    let launch = &case.facts.launch;
    let is_a_step = launch.is_a_steps() || launch.env.has("SLURM_STEP_NUM_TASKS");
    if !is_a_step {
        return false;
    }
    let is_the_only_task = launch.tasks == 1
        && !launch.spans_nodes()
        && (launch.is_running() || !launch.has_own_launcher);
    is_the_only_task || is_a_task_farm(case)
}

fn is_a_task_farm(case: &Case) -> bool {
    let launch = &case.facts.launch;
    if launch.has_own_launcher {
        return false;
    }
    let offered = Bootstrap::offered(&launch.env);
    let mpi = case.facts.workload.known_mpi();
    let Some(served) = mpi.and_then(|mpi| served_by(mpi, launch)) else {
        return launch.differs_by_task && offered == Bootstrap::None;
    };
    let cannot_meet = !served.contains(&offered);
    cannot_meet && (launch.differs_by_task || launch.is_running())
}
