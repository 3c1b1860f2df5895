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
    /// The task has sent its connection to srun. `Event::SrunReached` may still be on its way.
    pub has_reached_srun: bool,
}

impl Start {
    /// Each id is kept once, so that a task cannot make the list grow without end.
    pub fn note_told(&mut self, id: Id, level: Level) {
        if level < Level::Unknown {
            return;
        }
        for (known, highest) in &mut self.told {
            if *known == id {
                *highest = level.max(*highest);
                return;
            }
        }
        self.told.push((id, level));
    }
}

/// The most memory that a step has held, file cache included, and the limit that it ran under.
#[derive(Debug)]
pub struct PeakMemory {
    pub bytes: u64,
    pub limit: Option<u64>,
}

/// Something that the watcher has seen, or the answer to an `Action`.
#[derive(Debug)]
pub enum Event {
    Decided(Start),
    /// The step writes to a person's terminal.
    HasTerminal,
    /// The checks before the start have blamed this node.
    NodeIsAtFault,
    /// The job has run before, which a batch step learns only from its task. An earlier run may
    /// have been killed at a limit.
    WasRestarted {
        killed_at: u64,
    },
    /// The node's first task has refused the step, and waits for an `Action::AnswerTask`.
    AskedToRequeue(RequeueRequest),
    /// This is what Slurm would accept. It comes before the kill or the sample whose advice needs it.
    Ceiling(Ceiling),
    SrunReached,
    Srun(Reply),
    SrunLost,
    Found(When, Finding),
    OomKill(Details),
    /// The step's processes hold this many bytes. It comes with each inspection.
    ProcessMemory(u64),
    /// The step or its job may have reached its memory limit.
    LimitTouched,
    /// The name is that of the step's largest process, if its mappings were asked for.
    Sampled(Sample, Option<String>),
    /// This comes just before `AllExited`, in a batch step whose need is measured.
    OtherSteps(OtherSteps),
    /// Another step has begun to requeue the job. This comes just before `AllExited`, in a batch step.
    OtherStepRequeues,
    /// The largest process held this many bytes. It comes just before `AllExited`.
    LargestProcess(u64),
    /// The checks expect these command lines.
    Commands(Vec<String>),
    /// One comes for each `Action::Requeue`, whenever slurmctld has answered. Other events may come first.
    Requeue(Progress),
    TaskExited(Exit),
    /// The peak is given only if the mode is `report`.
    AllExited(Option<PeakMemory>),
    /// One comes for each `Action::Inspect`, unless that hangs. It has no answer if the inspection
    /// was left out, or has failed.
    Inspected(Inspect, Option<Answer>),
    /// These two answer their action before any other event.
    Called(Call, Result<(), String>),
    Fate(JobFate),
    /// This comes after each batch of events, and at `NodeStep::due`.
    Timer,
    /// slurmstepd is about to exit.
    Stop,
}

/// The occasion for an inspection of the running step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Inspect {
    Usual,
    /// It replaces a usual one that is still running.
    AfterFailure,
}

/// A request that needs slurmctld, so it can block for a minute and can fail.
///
/// Of those that are due, the one that is listed first is made first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    EndStep,
    /// This adds a line to the job's AdminComment.
    Comment(String),
    HealthCheck,
}

/// Something that the watcher is to carry out.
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
    /// The need goes to the job's batch step, or else to the user.
    PassOn(StepNeed),
    /// The user has heard everything, so the last task's exit may be passed on.
    Finish,
}
