//! The one place where a level is lowered, and where skips apply.
//!
//! A fault gets the lowest weight that these questions give it:
//!
//! - Does this job use what is at fault? See `concerns`, and for a network stack `stacks`.
//! - Can anything still change the fault before the program meets it? See `timing`.
//! - Is the fault itself in doubt?

mod concerns;
mod stacks;
mod timing;
mod weight;

use super::case::{Case, Concern, Fault};
use crate::workload::{Blind, Stack, Workload};
use protocol::finding::{Area, Audience, Finding, Id, Level, Owner};
use protocol::policy::Mode;
use std::cmp::Reverse;
use weight::WARN;

/// Turns faults into findings at the level that they have for this job, in the order of their ids.
pub fn weigh(faults: Vec<Fault>, case: &Case) -> Vec<Finding> {
    let mut findings = Vec::new();
    for fault in faults {
        if case.policy.skips.contains(fault.finding.id) {
            continue;
        }
        let finding = settle(fault, case);
        if is_worth_sending(&finding, case) {
            findings.push(finding);
        }
    }
    findings.sort_by_key(|finding| (finding.id, Reverse(finding.level)));
    without_repeats(findings)
}

/// The highest level that a fault with this concern can have for this job.
pub fn highest_level(concern: Concern, case: &Case) -> Level {
    concerns::weight(concern, Owner::Job, case).highest
}

fn is_worth_sending(finding: &Finding, case: &Case) -> bool {
    if case.policy.mode == Mode::Report {
        return true;
    }
    finding.level.is_problem() && finding.audience != Audience::ReportOnly
}

/// Two stacks may well meet the same fault, and the user should read about it once.
fn without_repeats(findings: Vec<Finding>) -> Vec<Finding> {
    let mut kept: Vec<Finding> = Vec::new();
    for finding in findings {
        if !kept.iter().any(|earlier| repeats(&finding, earlier)) {
            kept.push(finding);
        }
    }
    kept
}

/// A finding repeats an earlier one about the same things if it has the same level, or if that one is a WARN or a
/// FAIL. An UNKNOWN is kept beside those.
fn repeats(finding: &Finding, earlier: &Finding) -> bool {
    if earlier.id != finding.id || !earlier.subject.covers(&finding.subject) {
        return false;
    }
    let is_outweighed = earlier.level >= Level::Warn && finding.level != Level::Unknown;
    earlier.level == finding.level || is_outweighed
}

/// Gives one fault its final level, audience and notes.
fn settle(fault: Fault, case: &Case) -> Finding {
    let Fault {
        mut finding,
        concern,
        is_doubtful,
    } = fault;
    let launch = &case.facts.launch;

    let is_only_about_the_host = describes_only_the_host(&finding, concern, &case.facts.workload);
    if is_only_about_the_host && finding.level == Level::Ok {
        finding.level = Level::Skip;
        finding.message = format!("on the host, {}", finding.message);
        return finding;
    }
    if !finding.level.is_problem() {
        return finding;
    }

    let by_concern = concerns::weight(concern, finding.owner, case);
    let by_timing = timing::weight(&finding, concern, case);
    let mut weight = by_concern.and(by_timing);
    if is_doubtful || is_only_about_the_host {
        weight = weight.and(WARN);
    }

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

    let is_quiet = weight.is_quiet || (is_doubtful && launch.is_running());
    if is_quiet && finding.audience == Audience::ByLevel {
        finding.audience = Audience::StrictAndReport;
    }
    if is_left_to_the_traffic(&finding, concern, case) {
        finding.audience = Audience::ReportOnly;
    }
    add_notes(&mut finding, concern, case);
    finding
}

/// A container may get its own /dev/shm and network, so the host's say nothing about it.
fn describes_only_the_host(finding: &Finding, concern: Concern, workload: &Workload) -> bool {
    let starts_a_container = matches!(workload.blind, Some(Blind::Container { .. }));
    if !starts_a_container || concern == Concern::Ranks {
        return false;
    }
    // Apptainer shares the host's /dev/shm unless it is told to contain the program.
    let shares_shm = workload
        .apptainer
        .as_ref()
        .is_some_and(|apptainer| apptainer.contains.is_none());
    match finding.id.area() {
        Area::Shm => !shares_shm,
        Area::Net => true,
        _ => false,
    }
}

/// The traffic of a running step shows whether MPI's transport does harm.
/// If it does, this finding becomes the cause of `tcp-fallback`.
fn is_left_to_the_traffic(finding: &Finding, concern: Concern, case: &Case) -> bool {
    if !case.facts.launch.is_running() {
        return false;
    }
    let mpi_only_starts_nccl =
        case.facts.workload.loads(Stack::Nccl) && concern == Concern::Steering(Stack::Mpi);
    finding.id == Id::MpiTransport || mpi_only_starts_nccl
}

fn add_notes(finding: &mut Finding, concern: Concern, case: &Case) {
    if concern.is_about_a_library() && case.facts.launch.has_task_prolog {
        let note = "a TaskProlog may still supply it; to check after that, run `slurm-preflight exec -- PROGRAM`";
        finding.details.push(note.into());
    }
    if concern == Concern::Need
        && let Some(note) = &case.policy.needs_note
    {
        finding.fix = match &finding.fix {
            Some(fix) => Some(format!("{fix}; {note}")),
            None => Some(note.clone()),
        };
    }
}
