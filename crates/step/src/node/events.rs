//! All that goes into a `NodeStep`, and all that comes out.

use crate::controller::Ceiling;
use crate::exit::Exit;
use crate::memory::kill::Details;
use crate::memory::other_steps::OtherSteps;
use crate::memory::sample::Sample;
use crate::prelude::*;
use crate::requeue::{Progress, Stage};
use protocol::finding::{Finding, Id, Level, Owner, When};
use protocol::inspection::Answer;
use protocol::memory::StepNeed;
use protocol::policy::RequeueRequest;
use protocol::wire::{JobFate, NodeEvent, Reply};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(u32)]
pub enum Verdict {
    #[default]
    Start = 1,
    RefusedEverywhere,
    /// Other nodes may have started, so this one has to end the step.
    RefusedAlone,
}

/// What the node's first task has decided and said.
#[derive(Clone, Debug, Default)]
pub struct Start {
    pub verdict: Verdict,
    /// What the user has been told, at its highest level.
    pub told: Vec<(Id, Level)>,
    /// If this node is to note a refusal in the job's record.
    pub refusal: Option<(Id, Owner)>,
}

#[derive(Debug)]
pub enum Event {
    Decided(Start),
    /// The step writes to a person's terminal.
    HasTerminal,
    /// By the checks before the start.
    NodeIsAtFault,
    /// A batch step learns that only from its task. An earlier run may have been killed at a limit.
    WasRestarted {
        killed_at: u64,
    },
    /// The node's first task has refused the step, and waits for an `Action::AnswerTask`.
    AskedToRequeue(RequeueRequest),
    /// What Slurm would accept. It comes before the kill or the sample whose advice needs it.
    Ceiling(Ceiling),
    SrunReached,
    Srun(Reply),
    SrunLost,
    Found(When, Finding),
    OomKill(Details),
    /// Of the step's processes, in bytes, at each inspection.
    ProcessMemory(u64),
    /// The step or its job may have reached its memory limit.
    LimitTouched,
    /// With the name of the step's largest process, if its mappings were asked for.
    Sampled(Sample, Option<String>),
    /// In a batch step whose need is measured, just before `AllExited`.
    OtherSteps(OtherSteps),
    /// In bytes, just before `AllExited`.
    LargestProcess(u64),
    /// The command lines that the checks expect.
    Commands(Vec<String>),
    /// One for each `Action::Requeue`, whenever slurmctld has answered. Other events may come first.
    Requeue(Progress),
    TaskExited(Exit),
    /// With the step's peak memory and its limit, if the mode is `report`.
    AllExited(Option<(u64, Option<u64>)>),
    /// One for each `Action::Inspect`, unless that hangs. `None` if it was left out, or has failed.
    Inspected(Inspect, Option<Answer>),
    /// These two answer their action before any other event.
    Called(Call, Result<(), String>),
    Fate(JobFate),
    /// After each batch of events, and at `NodeStep::due`.
    Timer,
    /// slurmstepd is about to exit.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Inspect {
    Usual,
    /// It replaces a usual one that is still running.
    AfterFailure,
}

/// Each needs slurmctld, so it can block for a minute and can fail.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    EndStep,
    /// A line for the job's AdminComment.
    Comment(String),
    HealthCheck,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Print(String),
    Log(String),
    Send(NodeEvent),
    HangUp,
    KillLocal,
    Inspect(Inspect),
    Call(Call),
    Requeue(Stage),
    AnswerTask {
        is_requeued: bool,
    },
    AskFate,
    Sample {
        with_mappings: bool,
    },
    /// To the job's batch step, or else as a line with this subject to the user.
    PassOn(StepNeed, String),
    /// The user has heard everything, so the last task's exit may be passed on.
    Finish,
}
