//! `--oom-requeue`: the calls that give a job more memory, in an order that can be taken up again after any of them.

use super::kill::{Details, Scope};
use crate::facts::Step;
use crate::prelude::*;
use protocol::finding::{Bytes, Finding, Id, Owner};
use protocol::memory::MemoryRequest;
use protocol::policy::NoRequeue;

/// In quarters. If twice as much fits no node, less may.
const FACTORS: [u64; 3] = [8, 6, 5];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Running,
    Pending,
    Over,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub state: State,
    pub restarts: u32,
    /// Why Slurm would refuse any requeue.
    pub obstacle: Option<NoRequeue>,
    /// `None` for all of each node.
    pub request: Option<MemoryRequest>,
    /// What the request gives on an average node.
    pub on_a_node: u64,
}

#[derive(Clone, Debug)]
pub enum CallError {
    /// The call may still have had its effect.
    NoAnswer(String),
    Refused(String),
}

/// slurmctld, for one job. Each change is made with the owner's rights.
pub trait Controller {
    fn record(&mut self) -> Result<Record, CallError>;
    /// The most for each node that the job's partition, QOS and association allow. Slurm may accept more, and never run it.
    fn allowed(&mut self) -> Result<u64, CallError>;
    fn could_run(&mut self, request: MemoryRequest, on_a_node: u64) -> Result<bool, CallError>;
    /// In the job's Comment, for its next run. `None` takes the note back.
    fn note(&mut self, note: Option<&Finding>) -> Result<(), CallError>;
    /// Only if the job still runs.
    fn requeue(&mut self) -> Result<(), CallError>;
    /// Only a pending job takes it. For a running one, this only asks whether the site would refuse it.
    fn resize(&mut self, request: MemoryRequest) -> Result<(), CallError>;
    fn cancel(&mut self) -> Result<(), CallError>;
}

#[derive(Debug)]
pub enum Outcome {
    Requeued(Finding),
    NotRequeued(NoRequeue),
    /// It was cancelled, or another node was quicker.
    NoLongerRuns,
}

/// What the node can tell by itself.
pub fn would_help(step: &Step, details: &Details) -> Result<(), NoRequeue> {
    match (details.true_scope(step), step.step_request) {
        // With the same size as the job's, either limit may be reached first.
        (Some(scope @ (Scope::Step | Scope::Job)), Some(own))
            if own.bytes > 0 && (scope == Scope::Step || Some(own) == step.job_request) =>
        {
            Err(NoRequeue::StepsOwnLimit(own.per.option()))
        }
        (Some(Scope::Step | Scope::Job), _) if !details.was_lowered => Ok(()),
        (None, _) => Err(NoRequeue::UnknownLimit),
        _ => Err(NoRequeue::NotItsLimit),
    }
}

#[derive(Default)]
pub struct Attempt {
    /// Once it has been noted: the run that is to end, the new request, and the note.
    plan: Option<(u32, MemoryRequest, Finding)>,
}

impl Attempt {
    /// An error means that slurmctld did not answer, and that this is to be called again.
    pub fn advance(&mut self, step: &Step, controller: &mut impl Controller) -> Result<Outcome, String> {
        match self.try_to_advance(step, controller) {
            Ok(outcome) => Ok(outcome),
            Err(CallError::NoAnswer(why)) => Err(why),
            Err(CallError::Refused(why)) => Ok(Outcome::NotRequeued(NoRequeue::Slurm(why))),
        }
    }

    fn try_to_advance(
        &mut self,
        step: &Step,
        controller: &mut impl Controller,
    ) -> Result<Outcome, CallError> {
        let mut record = controller.record()?;
        if self.plan.is_none() && record.state == State::Running {
            let (now, next, on_a_node) = match choose(step, &record, controller)? {
                Ok(chosen) => chosen,
                Err(why) => return Ok(Outcome::NotRequeued(why)),
            };
            controller.resize(next)?;
            let note = Finding::fail(
                Id::OomKill,
                Owner::Job,
                format!("job {} is requeued with {next}", step.origin.job_name()),
            )
            .figure("option", next.per.option())
            .figure("had", now.bytes)
            .figure("next", next.bytes)
            .figure("limit", on_a_node)
            .figure("run", record.restarts);
            // First, since a job that is being ended takes none.
            controller.note(Some(&note))?;
            self.plan = Some((record.restarts, next, note));
        }
        let Some((run, next, note)) = self.plan.clone() else { return Ok(Outcome::NoLongerRuns) };
        if record.state == State::Running && record.restarts == run {
            // An error may only mean that another node was quicker.
            let result = controller.requeue();
            record = controller.record()?;
            if record.state == State::Running && record.restarts == run {
                if !matches!(result, Err(CallError::NoAnswer(_))) {
                    controller.note(None)?;
                }
                return Err(result.err().unwrap_or(CallError::Refused("it still runs".into())));
            }
        }
        if record.state != State::Pending {
            return Ok(Outcome::NoLongerRuns);
        }
        match controller.resize(next) {
            // It would run again with the same memory.
            Err(CallError::Refused(why)) => controller
                .cancel()
                .map(|()| Outcome::NotRequeued(NoRequeue::Cancelled(format!("{next} ({why})")))),
            result => result.map(|()| Outcome::Requeued(note)),
        }
    }
}

/// What the job has, what it is to get, and what it has on a node.
fn choose(
    step: &Step,
    record: &Record,
    controller: &mut impl Controller,
) -> Result<Result<(MemoryRequest, MemoryRequest, u64), NoRequeue>, CallError> {
    let Some(now) = record.request.filter(|_| record.obstacle.is_none()) else {
        return Ok(Err(record.obstacle.clone().unwrap_or(NoRequeue::HasWholeNodes)));
    };
    let (on_a_node, most) = (step.job_memory.max(record.on_a_node), step.policy.oom_requeue.unwrap_or(0));
    if now.scaled(on_a_node, most).bytes <= now.bytes {
        return Ok(Err(NoRequeue::AtMost(format!("{}", Bytes(on_a_node)))));
    }
    let (most, mut why, mut tried) = (most.min(controller.allowed()?), NoRequeue::AtTheSitesLimit, None);
    for quarters in FACTORS {
        let wanted = (on_a_node / 4).saturating_mul(quarters).min(most);
        let next = now.scaled(on_a_node, wanted);
        if next.bytes > now.bytes && tried.replace(next) != Some(next) {
            if controller.could_run(next, wanted)? {
                return Ok(Ok((now, next, on_a_node)));
            }
            why = NoRequeue::TooLarge(format!("{next}"));
        }
    }
    Ok(Err(why))
}
