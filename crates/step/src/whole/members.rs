//! What is known of each node, and whether that adds up to a stalled step.

use crate::history::Moment;
use crate::prelude::*;
use alloc::collections::BTreeMap;
use protocol::finding::Finding;
use protocol::wire::Stall;

/// Inspections start at whole seconds, and take a moment.
const LEEWAY: Duration = Duration::from_secs(2);

pub enum State {
    Running,
    /// The node said so at that moment. It may have moved since.
    Stalled(Stall, Moment),
    Ended(Moment),
    /// Its connection is gone, and its tasks may still run.
    Lost,
}

pub struct Member {
    pub node: String,
    pub state: State,
}

/// A time during which nothing was seen to move.
#[derive(Clone, Copy)]
pub struct Stillness {
    pub since: Moment,
    pub until: Moment,
}

/// Whether the stalls of the nodes add up to a stall of the step.
pub enum StallVerdict {
    NotStalled,
    /// Only the known nodes have been still for long enough, and the others must be waiting for them.
    Likely,
    /// Every node is known to have been still for long enough, at one and the same time.
    Certain,
}

pub struct StalledNode {
    pub key: u64,
    pub node: String,
    pub finding: Option<Finding>,
}

/// The nodes that have joined.
#[derive(Default)]
pub struct Members {
    pub by_key: BTreeMap<u64, Member>,
    pub tasks_joined: u64,
    pub step_tasks: u64,
    /// When the ranks that mpirun runs itself were seen to be still. It is `None` if there are none.
    pub local_ranks: Option<Stillness>,
}

impl Members {
    pub fn join(&mut self, key: u64, node: String, local_tasks: u32, step_tasks: u32) {
        let state = State::Running;
        self.by_key.insert(key, Member { node, state });
        self.tasks_joined += u64::from(local_tasks);
        self.step_tasks = self.step_tasks.max(step_tasks.into());
    }

    /// A node whose tasks have ended keeps that state.
    pub fn set_state(&mut self, key: u64, state: State) {
        let Some(member) = self.by_key.get_mut(&key) else {
            return;
        };
        if !matches!(member.state, State::Ended(_)) {
            member.state = state;
        }
    }

    pub fn note_local_ranks(&mut self, have_moved: bool, now: Moment) {
        let since = match self.local_ranks {
            Some(earlier) if !have_moved => earlier.since,
            _ => now,
        };
        self.local_ranks = Some(Stillness { since, until: now });
    }

    pub fn has_every_task(&self) -> bool {
        self.tasks_joined >= self.step_tasks
    }

    /// Returns the keys of the nodes that can still be reached.
    pub fn connected(&self) -> impl Iterator<Item = u64> {
        self.by_key
            .iter()
            .filter(|(_, member)| !matches!(member.state, State::Lost))
            .map(|(key, _)| *key)
    }

    /// Judges the whole step, after one of its nodes has reported the stall `latest`.
    pub fn judge_stall(&self, latest: &Stall, now: Moment) -> StallVerdict {
        // Each node narrows this down to the time during which all were still.
        let mut common = self.local_ranks.unwrap_or(Stillness {
            since: Moment::ZERO,
            until: now,
        });
        let mut knows_all = self.has_every_task();
        for member in self.by_key.values() {
            match &member.state {
                State::Running => return StallVerdict::NotStalled,
                State::Stalled(stall, at) => {
                    common.since = common.since.max(at.saturating_sub(stall.still));
                    common.until = common.until.min(*at);
                }
                State::Ended(at) => common.since = common.since.max(*at),
                State::Lost => knows_all = false,
            }
        }

        let is_current = now.saturating_sub(common.until) <= latest.limit / 4 + LEEWAY;
        let is_long = common.until.saturating_sub(common.since) >= latest.limit;
        // Of mpirun's own ranks only the file I/O is known.
        let knows_enough = latest.is_coupled || (knows_all && self.local_ranks.is_none());
        if !is_current || !is_long || !knows_enough {
            return StallVerdict::NotStalled;
        }
        if knows_all {
            StallVerdict::Certain
        } else {
            StallVerdict::Likely
        }
    }

    /// Returns the nodes that have stalled, and counts them as running again.
    pub fn take_stalls(&mut self) -> Vec<StalledNode> {
        let mut stalled = Vec::new();
        for (key, member) in &mut self.by_key {
            if let State::Stalled(stall, _) = &member.state {
                stalled.push(StalledNode {
                    key: *key,
                    node: member.node.clone(),
                    finding: stall.finding.clone(),
                });
                member.state = State::Running;
            }
        }
        stalled
    }
}
