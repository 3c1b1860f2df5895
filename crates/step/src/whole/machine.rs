//! The state machine that hears the nodes, tells each finding once, and decides what only all nodes together can.
//!
//! This file has its state, its inputs and its outputs. `hearing` takes in the nodes' events, and
//! `telling` prints what has become due.

use super::comparison::Comparison;
use super::ending::{Ends, FirstFailure};
use super::members::{Members, State, Stillness};
use super::merged::{Key, Merged};
use super::storm::Storm;
use crate::history::{History, Moment};
use crate::prelude::*;
use alloc::collections::{BTreeMap, BTreeSet};
use protocol::finding::{Finding, Id};
use protocol::inspection::Topic;
use protocol::memory::{Need, StepNeed};
use protocol::report::StepName;
use protocol::wire::{JobFate, NodeEvent, Reply};

/// What is known of the step before any node has joined.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub step: StepName,
    /// Open MPI's mpirun kills srun as soon as it loses a rank or a daemon, so what ends a step cannot wait.
    pub is_under_open_mpi: bool,
    /// mpirun runs its own node's ranks in another step, which tells of the job's own faults.
    pub has_local_ranks: bool,
}

/// Something that has happened, for `WholeStep::on`.
#[derive(Debug)]
pub enum Input {
    /// A node will send its events. It is known by `key` from now on.
    Joined {
        key: u64,
        node: String,
        local_tasks: u32,
        step_tasks: u32,
    },
    /// The node with this key has sent an event.
    From(u64, NodeEvent),
    /// The connection to the node with this key is gone.
    Left(u64),
    /// The ranks that mpirun runs itself have been looked at.
    LocalRanks { have_moved: bool },
    /// This answers `AskFate`, and must be the next input after it.
    Fate(JobFate),
    /// The moment that `WholeStep::due` named has come.
    Timer,
    /// The user hears nothing after this.
    Close,
}

/// Something that the caller of `WholeStep::on` is to do.
#[derive(Debug, PartialEq)]
pub enum Output {
    Print(String),
    /// The reply goes to the node with this key.
    Send(u64, Reply),
    /// slurmctld is to be asked whether the job has timed out or was cancelled.
    AskFate,
    /// The need of the fullest node goes to the job's batch step, or else to the user.
    PassOn(StepNeed),
    /// The job's batch step is to hear that a node has begun to requeue the job, or has given that up.
    Requeue {
        is_under_way: bool,
    },
}

/// How far a requeue for more memory has come.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Requeue {
    #[default]
    NotWanted,
    /// One node has been chosen to ask slurmctld.
    UnderWay,
    Refused,
}

/// A finding that is left to the step of mpirun's local ranks, unless it ends this step.
pub(super) struct HeldFinding {
    pub node: String,
    pub finding: Finding,
}

/// All that the nodes of one step have said, and what the user has been told of it.
#[derive(Default)]
pub struct WholeStep {
    pub(super) settings: Settings,
    pub(super) members: Members,
    pub(super) history: History,
    pub(super) storm: Storm,
    pub(super) first_failure: Option<FirstFailure>,
    pub(super) ends: Ends,
    pub(super) comparisons: BTreeMap<Topic, Comparison>,
    /// Findings wait for the same one from other nodes, until `print_at`.
    pub(super) waiting: Merged,
    /// Our own lines wait until then too.
    pub(super) lines: String,
    pub(super) print_at: Option<Moment>,
    pub(super) told: BTreeSet<Key>,
    pub(super) held: Vec<HeldFinding>,
    /// The finding for which the step is being ended.
    pub(super) ends_for: Option<Id>,
    /// When to tell all nodes that the step ends.
    pub(super) end_at: Option<Moment>,
    pub(super) has_a_commenter: bool,
    pub(super) requeue: Requeue,
    pub(super) remarks: BTreeSet<String>,
    pub(super) need: Option<Need>,
    pub(super) measured_nodes: BTreeSet<String>,
    pub(super) is_closed: bool,
    pub(super) outputs: Vec<Output>,
}

impl WholeStep {
    pub fn new(settings: Settings) -> Self {
        let mut members = Members::default();
        if settings.has_local_ranks {
            members.local_ranks = Some(Stillness {
                since: Moment::ZERO,
                until: Moment::ZERO,
            });
        }
        Self {
            settings,
            members,
            ..Self::default()
        }
    }

    /// Returns the moment at which the machine wants an `Input::Timer`.
    pub fn due(&self) -> Option<Moment> {
        if self.is_closed {
            return None;
        }
        let timers = [self.print_at, self.end_at, self.outlook_due()];
        timers.into_iter().flatten().min()
    }

    /// Takes in one input, and returns what is to be done, in that order.
    pub fn on(&mut self, input: Input, now: Moment) -> Vec<Output> {
        let mut fate = None;
        match input {
            Input::Joined {
                key,
                node,
                local_tasks,
                step_tasks,
            } => self.members.join(key, node, local_tasks, step_tasks),
            Input::From(key, event) => {
                self.hear(key, event, now);
                // This reply comes last, since the node may end once it has it.
                self.reply_to(key, Reply::Heard);
            }
            Input::Left(key) => self.members.set_state(key, State::Lost),
            Input::LocalRanks { have_moved } => self.members.note_local_ranks(have_moved, now),
            Input::Fate(answer) => fate = Some(answer),
            Input::Timer => {}
            Input::Close => {
                self.is_closed = true;
                self.print_at = Some(now);
            }
        }
        self.act_on_time(fate, now);
        core::mem::take(&mut self.outputs)
    }

    pub(super) fn reply_to(&mut self, key: u64, reply: Reply) {
        self.outputs.push(Output::Send(key, reply));
    }
}
