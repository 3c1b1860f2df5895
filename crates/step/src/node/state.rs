//! What a node remembers.

use super::deadline::Deadline;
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
use alloc::collections::VecDeque;
use protocol::finding::{Finding, Id, Level, Owner, Subject};
use protocol::inspection::Suspicion;
use protocol::memory::Need;
use protocol::wire::NodeEvent;

/// The state machine for one node's part of a step. It takes `Event`s and returns `Action`s.
pub struct NodeStep {
    pub(super) step: Step,
    pub(super) start: Start,
    pub(super) phase: Phase,
    pub(super) ending: Ending,
    pub(super) is_interactive: bool,
    pub(super) history: History,
    /// Each finding is made once.
    pub(super) made: Vec<MadeFinding>,
    /// This holds what srun has not confirmed yet. It is `None` without srun.
    pub(super) srun: Option<VecDeque<Unconfirmed>>,
    /// It is `None` once it is known whether the node has reached srun.
    pub(super) held: Option<Held>,
    /// This takes srun's place, with this node as its only member.
    pub(super) alone: WholeStep,
    pub(super) calls: Calls,
    pub(super) exits: Exits,
    pub(super) kills: Kills,
    pub(super) requeuing: Requeuing,
    pub(super) inspections: Inspections,
    pub(super) samples: Samples,
    /// This is the time of the event that is being handled.
    pub(super) now: Moment,
    /// These have followed from that event so far.
    pub(super) actions: Vec<Action>,
}

/// The part of a finding by which a repetition of it is recognised.
pub struct MadeFinding {
    pub id: Id,
    pub level: Level,
    pub subject: Subject,
}

/// An event that was sent to srun, which must confirm it by the deadline.
pub struct Unconfirmed {
    pub event: NodeEvent,
    pub deadline: Deadline,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Running,
    /// All tasks have exited, and there may be something left to tell.
    Exited,
    Finished,
}

/// How far we have got with ending the step. Once we end it, the deaths of its processes are no news.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    No,
    Planned,
    KilledHere,
}

pub struct PlannedCall {
    pub call: Call,
    /// This is `None` while the call is under way.
    pub at: Option<Moment>,
    pub failures: usize,
}

#[derive(Default)]
pub struct Calls {
    pub planned: Vec<PlannedCall>,
    /// This line for the job's AdminComment waits until the node is chosen to write it.
    pub comment: Option<String>,
    pub has_offered_a_comment: bool,
}

/// A plain failure is logged only if the node's other tasks still run when it is due.
pub struct UnloggedFailure {
    pub finding: Finding,
    pub due: Moment,
}

#[derive(Default)]
pub struct Exits {
    pub count: u32,
    pub failed: u32,
    pub unlogged: Option<UnloggedFailure>,
    /// This is how a node learns, while it awaits its turn to end the step, that another has done so.
    pub leader_was_killed: bool,
}

/// A series of OOM kills, of which only the first few get a report.
pub struct Storm {
    pub began: Moment,
    /// A kill that the kernel's log does not tell apart from the next counts together with it.
    pub kills_seen: u32,
}

/// A program with its arguments.
pub struct KnownCommand {
    /// A command that was only expected has no pid.
    pub pid: Option<i32>,
    pub line: String,
}

#[derive(Default)]
pub struct Kills {
    pub total: u64,
    pub storm: Option<Storm>,
    /// This many kills have had no report, and are not in a logged total yet.
    pub unreported: u64,
    /// The last report has named this owner.
    pub owner: Option<Owner>,
    pub total_due: Option<Moment>,
    pub totals_logged: u32,
    pub growth: Growth,
    pub commands: Vec<KnownCommand>,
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
    /// This is the highest limit at which an earlier run of the job was killed, or 0.
    pub killed_at: u64,
    /// It waits for slurmctld to say whether the job was cancelled.
    pub untold_need: Option<Need>,
}

#[derive(Default)]
pub struct Inspections {
    pub schedule: Option<Schedule>,
    /// This is `None` while one runs, so that no second one starts beside one that is stuck.
    pub next: Option<Moment>,
    pub has_failed_task: bool,
    /// The inspection after a failure has begun, and has not answered yet.
    pub is_awaited: bool,
    /// The last exit waits until then for it.
    pub awaited_until: Option<Deadline>,
    pub has_answered: bool,
    pub has_logged_a_stall: bool,
    pub carried: Option<Finding>,
    /// Nothing has moved for this long. It is zero unless that is long.
    pub long_stillness: Duration,
    /// These two wait for what the other nodes say.
    pub stall: Option<Finding>,
    pub suspicions: Vec<Suspicion>,
}

#[derive(Default)]
pub struct Requeuing {
    /// This kill is to lead to a requeue. Its report has no fix, so the fix follows if there is no requeue.
    pub kill: Option<Details>,
    /// A kill leads to one attempt, and the user hears once why a kill leads to none.
    pub has_tried_for_memory: bool,
    pub has_explained_a_kill: bool,
    pub attempt: Option<Attempt>,
    /// The node's first task does not start or exit until it knows the outcome.
    pub task_waits: bool,
    /// Until then the job is kept from ending, since another of its steps is requeuing it.
    pub awaits_another_step_until: Option<Moment>,
}

/// A requeue that has begun and has no outcome yet.
pub struct Attempt {
    pub stage: Stage,
    /// This is `None` while the stage is under way.
    pub next_try: Option<Moment>,
    pub failures: usize,
    pub is_suspended: bool,
    /// This is set once something waits for the outcome.
    pub give_up_at: Option<Deadline>,
}

/// What the node has to say while its first task is still on its way to srun.
///
/// Outside `strict` the other tasks run by then. If each node told of their failure alone, a step on a
/// thousand nodes would get a thousand reports.
#[derive(Default)]
pub struct Held {
    pub events: Vec<NodeEvent>,
    pub until: Option<Deadline>,
}
