//! The stages of a requeue, and what can come of each.

use super::plan::{Plan, Reason};
use super::refusal::NoRequeue;
use crate::controller::CallError;
use crate::prelude::*;

/// What is left to do for a requeue.
#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    Plan(Reason),
    CarryOut(Plan),
    /// Nobody waits for the plan any more. It is finished if the job has been requeued, and taken back if not.
    Withdraw(Plan),
}

/// What has come of a stage.
#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Planned(Box<Plan>),
    /// The job is pending, with the change.
    Requeued,
    /// The job is pending, and Slurm has then refused the change, in these words.
    RequeuedUnchanged(String),
    /// Another node or step of the job was quicker.
    AlreadyRequeued,
    /// The same stage is to be tried again.
    Postponed(Delay),
    NotRequeued(NoRequeue),
}

/// Why a stage cannot be done yet.
#[derive(Clone, Debug, PartialEq)]
pub enum Delay {
    NoAnswer(String),
    /// Slurm would leave a suspended job on hold after a requeue.
    Suspended,
}

/// Why a stage has stopped before its end.
pub(super) enum Stop {
    Postponed(Delay),
    Refused(NoRequeue),
}

impl From<NoRequeue> for Stop {
    fn from(why: NoRequeue) -> Self {
        Self::Refused(why)
    }
}

impl From<CallError> for Stop {
    fn from(error: CallError) -> Self {
        match error {
            CallError::NoAnswer(words) => Self::Postponed(Delay::NoAnswer(words)),
            CallError::Refused(words) => Self::Refused(NoRequeue::Slurm(words)),
        }
    }
}
