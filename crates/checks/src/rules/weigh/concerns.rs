//! How much a fault counts, by whether this job uses what is at fault.

use super::stacks;
use super::weight::{FULL, IRRELEVANT, QUIET, WARN, Weight};
use crate::rules::case::{Case, Concern};
use crate::workload::{Blind, Evidence, Stack};
use protocol::finding::Owner;

/// Each concern has one row here.
pub fn weight(concern: Concern, owner: Owner, case: &Case) -> Weight {
    if concern.is_about_the_network() && !case.facts.network_matters(case.policy) {
        return IRRELEVANT;
    }
    match concern {
        Concern::Any | Concern::Need | Concern::Start | Concern::Network => FULL,
        Concern::Work => work(case),
        Concern::Threads => threads(case),
        Concern::Shm => shm(owner, case),
        Concern::ShmRoom => shm_room(owner, case),
        Concern::GpuLibrary => gpu_library(case),
        Concern::Bootstrap => bootstrap(case),
        Concern::TemporaryFiles => temporary_files(case),
        Concern::Ranks => ranks(case),
        Concern::Fabric(stack) => stacks::fabric(stack, owner, case),
        Concern::Memlock(stack) => stacks::memlock(stack, owner, case),
        Concern::Library(stack) => stacks::library(stack, owner, case),
        Concern::Steering(stack) => stacks::steering(stack, owner, case),
        Concern::Setting(stack) => stacks::setting(stack, owner, case),
    }
}

/// Nothing can be ruled out if the user asks for a verdict, or if we see only part of the program.
fn may_use_anything(case: &Case) -> bool {
    case.policy.is_asked || case.facts.workload.blind.is_some()
}

/// Such a fault harms any real program, but not one like `hostname`.
fn work(case: &Case) -> Weight {
    if case.policy.is_asked || !case.facts.workload.is_plain() {
        FULL
    } else {
        IRRELEVANT
    }
}

fn threads(case: &Case) -> Weight {
    let workload = &case.facts.workload;
    if workload.is_plain_python && !case.policy.is_asked {
        return IRRELEVANT;
    }
    if may_use_anything(case) || workload.loads(Stack::Threads) {
        return FULL;
    }
    IRRELEVANT
}

/// A job's own shell may go on to start anything, so a broken /dev/shm always counts for it.
fn shm(owner: Owner, case: &Case) -> Weight {
    if case.facts.launch.is_shell {
        return FULL;
    }
    shm_room(owner, case)
}

/// MPI, NCCL and Python's worker processes all pass their data through /dev/shm.
fn shm_room(owner: Owner, case: &Case) -> Weight {
    let workload = &case.facts.workload;
    // No evidence at all compares as less than any.
    let communicates = workload.communicates();
    let has_gpus = workload.evidence(Stack::Gpu).is_some();
    let uses_shm = workload.is_python()
        || communicates >= Some(Evidence::Called)
        || workload.loads(Stack::Nccl)
        || (workload.blind.is_some() && has_gpus);
    if case.policy.is_asked || (uses_shm && !workload.is_one_python_process) {
        return FULL;
    }
    if workload.blind.is_some() || communicates >= Some(Evidence::Loadable) {
        return stacks::without_evidence(owner, case);
    }
    IRRELEVANT
}

/// A program that only may use a GPU can often do without one.
fn gpu_library(case: &Case) -> Weight {
    let workload = &case.facts.workload;
    if workload.evidence(Stack::Gpu) >= Some(Evidence::Called) {
        return FULL;
    }
    if workload.loads(Stack::Gpu) || workload.loads(Stack::Nccl) || workload.is_python() {
        return WARN;
    }
    if may_use_anything(case) {
        return QUIET;
    }
    IRRELEVANT
}

fn calls_mpi(case: &Case) -> bool {
    case.facts.workload.evidence(Stack::Mpi) >= Some(Evidence::Called)
}

fn bootstrap(case: &Case) -> Weight {
    if calls_mpi(case) { FULL } else { QUIET }
}

fn temporary_files(case: &Case) -> Weight {
    if case.policy.is_asked || calls_mpi(case) {
        return FULL;
    }
    if case.facts.workload.is_plain() {
        return IRRELEVANT;
    }
    WARN
}

/// Such a fault keeps PyTorch's ranks from finding each other.
fn ranks(case: &Case) -> Weight {
    // A Python program is never seen whole, so one that is seen whole is not PyTorch.
    if !may_use_anything(case) {
        return IRRELEVANT;
    }
    let workload = &case.facts.workload;
    if workload.evidence(Stack::Torch) >= Some(Evidence::Called) {
        return FULL;
    }
    let imports_were_read = workload.blind == Some(Blind::Python) && workload.unseen.is_none();
    if imports_were_read && !workload.loads(Stack::Torch) {
        return QUIET;
    }
    WARN
}
