//! The first stage of a requeue: whether the job is to be requeued, and with which change. It changes nothing.

use super::plan::Reason;
use super::refusal::NoRequeue;
use super::stages::{Delay, Progress, Stop};
use super::{bad_nodes, more_memory};
use crate::controller::{Controller, Hold, Record, State};
use crate::facts::Step;
use crate::prelude::*;
use protocol::report::comment;

/// Slurm refuses a longer one. That must be known before the requeue is announced.
const LONGEST_COMMENT: usize = 1024;

pub(super) fn make(
    reason: &Reason,
    step: &Step,
    controller: &mut impl Controller,
) -> Result<Progress, Stop> {
    let record = controller.record()?;
    if record.state == State::Pending {
        return Ok(Progress::AlreadyRequeued);
    }
    check_kind_of_job(&record)?;
    check_state(&record)?;
    let plan = match reason {
        Reason::TooLittleMemory { argument } => {
            more_memory::plan(step, &record, *argument, controller)?
        }
        Reason::BadNodes(request) => bad_nodes::plan(step, &record, request, controller)?,
    };
    if comment::with_requeue(&record.comment, &plan.note).len() > LONGEST_COMMENT {
        return Err(NoRequeue::CommentTooLong.into());
    }
    controller.rehearse(&plan.change)?;
    Ok(Progress::Planned(Box::new(plan)))
}

fn check_kind_of_job(record: &Record) -> Result<(), NoRequeue> {
    if !record.is_batch {
        return Err(NoRequeue::NotBatch);
    }
    if !record.may_be_requeued {
        return Err(NoRequeue::Forbidden);
    }
    if record.is_heterogeneous {
        return Err(NoRequeue::Heterogeneous);
    }
    if record.runs_on_a_sibling {
        return Err(NoRequeue::OnASibling);
    }
    Ok(())
}

/// Succeeds only if a requeue at this moment would leave the job free to start again.
pub(super) fn check_state(record: &Record) -> Result<(), Stop> {
    match record.state {
        State::Running => {}
        State::Suspended => return Err(Stop::Postponed(Delay::Suspended)),
        State::Pending | State::Over => return Err(NoRequeue::NoLongerRuns.into()),
    }
    if record.hold == Hold::OnPurpose {
        return Err(NoRequeue::Held.into());
    }
    Ok(())
}
