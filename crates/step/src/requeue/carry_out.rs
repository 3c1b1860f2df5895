//! The second stage of a requeue: the note, the requeue itself, and the change. Each call is safe to repeat.
//!
//! Slurm cannot start the next run while this slurmstepd lives, so the change is always in time for it.

use super::next_run;
use super::plan::Plan;
use super::planning::check_state;
use super::refusal::NoRequeue;
use super::stages::{Delay, Progress, Stop};
use crate::controller::{CallError, Change, Controller, Hold, Record, State};
use crate::facts::Step;
use protocol::finding::Id;
use protocol::report::comment;

pub(super) fn requeue(
    plan: &Plan,
    step: &Step,
    controller: &mut impl Controller,
) -> Result<Progress, Stop> {
    let record = controller.record()?;
    if record.restarts != plan.run {
        return change_pending_job(plan, step, &record, controller);
    }
    check_state(&record)?;
    // The note comes first. If the change is lost, the note keeps the next run from repeating this one.
    controller.set_comment(&comment::with_requeue(&record.comment, &plan.note))?;

    let result = requeue_if_still_running(plan, controller);
    let record = controller.record()?;
    if record.restarts != plan.run {
        // An error may only have meant that another node was quicker, or that the answer was lost.
        return change_pending_job(plan, step, &record, controller);
    }
    // A call that got no answer may still take effect, and then the note is needed.
    if !matches!(result, Err(Stop::Postponed(Delay::NoAnswer(_)))) {
        take_note_back(plan, &record, controller)?;
    }
    result?;
    Err(NoRequeue::NoLongerRuns.into())
}

pub(super) fn withdraw(
    plan: &Plan,
    step: &Step,
    controller: &mut impl Controller,
) -> Result<Progress, Stop> {
    let record = controller.record()?;
    if record.restarts != plan.run {
        return change_pending_job(plan, step, &record, controller);
    }
    take_note_back(plan, &record, controller)?;
    Err(NoRequeue::NoAnswer.into())
}

/// Slurm has no requeue that spares a suspended job, so the last look comes as late as it can.
fn requeue_if_still_running(plan: &Plan, controller: &mut impl Controller) -> Result<(), Stop> {
    let record = controller.record()?;
    if record.restarts != plan.run {
        return Ok(());
    }
    check_state(&record)?;
    Ok(controller.requeue()?)
}

/// Otherwise a later requeue by someone else would pass for ours.
fn take_note_back(
    plan: &Plan,
    record: &Record,
    controller: &mut impl Controller,
) -> Result<(), Stop> {
    if record.state != State::Over {
        controller.set_comment(&comment::without_requeue(&record.comment, plan.run))?;
    }
    Ok(())
}

fn change_pending_job(
    plan: &Plan,
    step: &Step,
    record: &Record,
    controller: &mut impl Controller,
) -> Result<Progress, Stop> {
    if record.state != State::Pending {
        return Err(NoRequeue::NoLongerRuns.into());
    }
    if !next_run::follows_our_requeue(record) {
        controller.set_comment(&comment::with_requeue(&record.comment, &plan.note))?;
    }
    let progress = apply_change(plan, record, controller)?;
    if record.hold == Hold::LeftBySuspend {
        controller.release()?;
    }
    // After a kill, AdminComment already has the kill itself.
    if step.policy.comments && plan.finding.id != Id::OomKill {
        // The job has been requeued whether or not this works.
        let _ = controller.add_admin_comment(&plan.note);
    }
    Ok(progress)
}

fn apply_change(
    plan: &Plan,
    record: &Record,
    controller: &mut impl Controller,
) -> Result<Progress, Stop> {
    // Only now does Slurm show the job's list, which may have changed since its submission.
    if !record
        .partition
        .split(',')
        .any(|name| name == plan.partition)
    {
        return Ok(Progress::RequeuedUnchanged(format!(
            "it may no longer use the partition {}",
            plan.partition
        )));
    }
    let words = match controller.apply(&plan.change) {
        Ok(()) => return Ok(Progress::Requeued),
        Err(CallError::Refused(words)) => words,
        Err(no_answer) => return Err(no_answer.into()),
    };
    let record = controller.record()?;
    // The job was cancelled after its requeue, so it will not run again.
    if record.state == State::Over {
        return Err(NoRequeue::NoLongerRuns.into());
    }
    // Slurm also gives an error if it has made the change, and the job's last partition cannot take it.
    let is_changed = match &plan.change {
        Change::Memory(request) => record.request == Some(*request),
        Change::Exclude(nodes) => record.excluded_nodes == *nodes,
    };
    Ok(if is_changed {
        Progress::Requeued
    } else {
        Progress::RequeuedUnchanged(words)
    })
}
