//! How much a fault counts, by what may still change between our look and the program.

use super::weight::{FULL, IRRELEVANT, QUIET, WARN, Weight};
use crate::rules::case::{Case, Concern};
use crate::workload::{Change, Launch};
use protocol::finding::{Finding, Id, Owner, Subject};

/// A fault is a FAIL if nothing can change the outcome, and a WARN if something might.
/// It is not mentioned if we would only guess.
pub fn weight(finding: &Finding, concern: Concern, case: &Case) -> Weight {
    if case.facts.launch.is_running() {
        while_running(finding, concern, case)
    } else {
        before_the_start(finding, concern, &case.facts.launch)
    }
}

/// A running process's limits and libraries are facts, but we see only the variables that it
/// started with.
fn while_running(finding: &Finding, concern: Concern, case: &Case) -> Weight {
    if is_about_used_room(finding) {
        return IRRELEVANT;
    }
    // A process that has an RDMA device open lacks no library for it.
    if matches!(concern, Concern::Library(_)) && case.facts.workload.holds_rdma_device {
        return IRRELEVANT;
    }
    let depends_on_variables = matches!(
        concern,
        Concern::Setting(_) | Concern::Steering(_) | Concern::Ranks
    );
    if depends_on_variables || matches!(finding.subject, Subject::Setting(_)) {
        return WARN;
    }
    FULL
}

/// Such a finding means nothing once the step's own tasks may be what has taken that room.
fn is_about_used_room(finding: &Finding) -> bool {
    match finding.id {
        Id::ShmSmall => finding.subject == Subject::aspect("files"),
        Id::MemoryHeadroom | Id::PidsLow | Id::ShmOverMemory | Id::DiskFull => true,
        _ => false,
    }
}

/// What a fault is in, as far as that decides what can still change it.
enum Cause {
    Library,
    Limit,
    Setting,
    /// Nothing that the job runs can change this fault.
    Fixed,
}

fn cause_of(finding: &Finding, concern: Concern) -> Cause {
    if concern.is_about_a_library() || finding.subject == Subject::aspect("cuda") {
        return Cause::Library;
    }
    if is_a_limit(finding) {
        return Cause::Limit;
    }
    let depends_on_variables = matches!(
        concern,
        Concern::Setting(_) | Concern::Steering(_) | Concern::Bootstrap | Concern::TemporaryFiles
    );
    if depends_on_variables || matches!(finding.subject, Subject::Setting(_)) {
        return Cause::Setting;
    }
    Cause::Fixed
}

fn is_a_limit(finding: &Finding) -> bool {
    matches!(finding.id, Id::MemlockLow | Id::FilesLow)
}

fn before_the_start(finding: &Finding, concern: Concern, launch: &Launch) -> Weight {
    if let Subject::Setting(name) = &finding.subject
        && launch.overridden.contains(name)
    {
        return IRRELEVANT;
    }
    if concern == Concern::Ranks && launch.may_not_start {
        return IRRELEVANT;
    }

    let change_is_likely = launch.change == Change::Likely;
    let script_may_change = launch.is_shell || launch.change > Change::None;
    // mpirun can hand its ranks variables that its daemons do not have, but no other limits.
    let mpirun_may_change = launch.has_own_launcher && !is_a_limit(finding);
    let may_change = script_may_change || mpirun_may_change;

    // The first row that fits decides.
    match cause_of(finding, concern) {
        Cause::Library if change_is_likely => IRRELEVANT,
        Cause::Library if may_change || launch.has_task_prolog => WARN,
        Cause::Limit if launch.sets_limits && finding.owner == Owner::Job => IRRELEVANT,
        Cause::Setting | Cause::Fixed if finding.id == Id::MpiTransport && change_is_likely => {
            QUIET
        }
        Cause::Limit | Cause::Setting if may_change => WARN,
        Cause::Library | Cause::Limit | Cause::Setting | Cause::Fixed => FULL,
    }
}
