//! What a node remembers.

use super::events::{Action, Call, Start};
use super::schedule::Schedule;
use crate::facts::Step;
use crate::history::{History, Moment};
use crate::memory::growth::Growth;
use crate::memory::kill::Details;
use crate::memory::meter::Meter;
use crate::memory::other_steps::OtherSteps;
use crate::memory::thrashing::Thrashing;
use crate::prelude::*;
use crate::requeue::Stage;
use crate::whole::WholeStep;
use alloc::collections::{BTreeMap, VecDeque};
use protocol::finding::{Finding, Id, Level, Owner, Subject};
use protocol::inspection::Topic;
use protocol::memory::Need;
use protocol::wire::NodeEvent;

pub struct NodeStep {
    pub(super) step: Step,
    pub(super) start: Start,
    pub(super) phase: Phase,
    pub(super) ending: Ending,
    pub(super) is_interactive: bool,
    pub(super) history: History,
    /// Each finding is made once.
    pub(super) made: Vec<(Id, Level, Subject)>,
    /// What srun has not confirmed yet, with the time by which it must. `None` without srun.
    pub(super) srun: Option<VecDeque<(NodeEvent, Moment)>>,
    /// It is `None` once it is known whether the node has reached srun.
    pub(super) held: Option<Held>,
    /// Takes srun's place, with this node as its only member.
    pub(super) alone: WholeStep,
    pub(super) calls: Calls,
    pub(super) exits: Exits,
    pub(super) kills: Kills,
    pub(super) requeuing: Requeuing,
    pub(super) inspections: Inspections,
    pub(super) samples: Samples,
    /// Of the event that is being handled, and what has followed from it so far.
    pub(super) now: Moment,
    pub(super) actions: Vec<Action>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Running,
    /// All tasks have, and there may be something left to tell.
    Exited,
    Finished,
}

/// Once we end the step, the deaths of its processes are no news.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    No,
    Planned,
    KilledHere,
}

pub struct PlannedCall {
    pub call: Call,
    /// `None` while it is under way.
    pub at: Option<Moment>,
    pub failures: usize,
}

#[derive(Default)]
pub struct Calls {
    pub planned: Vec<PlannedCall>,
    /// This node's line for the job's AdminComment, until it is chosen to write it.
    pub comment: Option<String>,
    pub has_offered_a_comment: bool,
}

#[derive(Default)]
pub struct Exits {
    pub count: u32,
    pub failed: u32,
    /// A plain failure is logged only if the node's other tasks still run at this time.
    pub unlogged: Option<(Finding, Moment)>,
    /// That is how a node learns, while it awaits its turn to end the step, that another has done so.
    pub leader_was_killed: bool,
}

#[derive(Default)]
pub struct Kills {
    pub total: u64,
    /// When the storm began, and how many of its kills have had a report.
    pub storm: Option<(Moment, u32)>,
    /// Those that have had none, and the owner in the last report.
    pub unreported: u64,
    pub owner: Option<Owner>,
    pub total_due: Option<Moment>,
    pub totals_logged: u32,
    pub growth: Growth,
    /// Programs with their arguments. Those that were only expected have no pid.
    pub commands: Vec<(Option<i32>, String)>,
}

#[derive(Default)]
pub struct Samples {
    pub next: Option<Moment>,
    pub limit_hits: u64,
    pub thrashing: Thrashing,
    pub has_thrashed: bool,
    pub meter: Meter,
    pub largest_process: u64,
    pub other_steps: OtherSteps,
    /// The highest limit at which an earlier run of the job was killed, or 0.
    pub killed_at: u64,
    /// It waits for slurmctld to say whether the job was cancelled.
    pub untold_need: Option<Need>,
}

#[derive(Default)]
pub struct Inspections {
    pub schedule: Option<Schedule>,
    /// `None` while one runs, so that no second one starts beside one that is stuck.
    pub next: Option<Moment>,
    pub has_failed_task: bool,
    /// Until when the last exit waits for the inspection after a failure.
    pub awaited_until: Option<Moment>,
    pub has_answered: bool,
    pub has_logged_a_stall: bool,
    pub carried: Option<Finding>,
    /// For how long nothing has moved. Zero unless that is long.
    pub long_stillness: Duration,
    /// These two wait for what the other nodes say.
    pub stall: Option<Finding>,
    pub suspicions: BTreeMap<Topic, Finding>,
}

#[derive(Default)]
pub struct Requeuing {
    /// The kill that is to lead to a requeue. Its report has no fix, so that follows if there is no requeue.
    pub kill: Option<Details>,
    /// A kill leads to one attempt, and the user hears once why a kill leads to none.
    pub has_tried_for_memory: bool,
    pub has_explained_a_kill: bool,
    pub attempt: Option<Attempt>,
    /// The node's first task does not start or exit until it knows the outcome.
    pub task_waits: bool,
}

pub struct Attempt {
    pub stage: Stage,
    /// `None` while the stage is under way.
    pub next_try: Option<Moment>,
    pub failures: usize,
    pub is_suspended: bool,
    /// This is set once something waits for the outcome.
    pub give_up_at: Option<Moment>,
}

/// What the node has to say while its first task is still on its way to srun.
///
/// Outside `strict` the other tasks run by then. If each node told of their failure alone, a step on a
/// thousand nodes would get a thousand reports.
#[derive(Default)]
pub struct Held {
    pub events: Vec<NodeEvent>,
    pub until: Option<Moment>,
}
