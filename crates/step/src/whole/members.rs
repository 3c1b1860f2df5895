//! What is known of each node, and whether that adds up to a stalled step.

use crate::history::Moment;
use crate::prelude::*;
use alloc::collections::BTreeMap;
use protocol::wire::Stall;

/// Inspections start at whole seconds, and take a moment.
const LEEWAY: Duration = Duration::from_secs(2);

pub enum State {
    Running,
    /// As it said at that moment. It may have moved since.
    Stalled(Stall, Moment),
    Ended(Moment),
    /// Its connection is gone, and its tasks may still run.
    Lost,
}

pub struct Member {
    pub node: String,
    pub state: State,
}

#[derive(Default)]
pub struct Members {
    pub by_key: BTreeMap<u64, Member>,
    pub tasks_joined: u64,
    pub step_tasks: u64,
    /// From when until when the ranks that mpirun runs itself were seen to be still.
    pub local_ranks: Option<(Moment, Moment)>,
}

impl Members {
    pub fn connected(&self) -> impl Iterator<Item = u64> {
        self.by_key
            .iter()
            .filter(|(_, member)| !matches!(member.state, State::Lost))
            .map(|(key, _)| *key)
    }

    /// `Some(true)` if every node is known to have been still for long enough, at one and the same time.
    /// `Some(false)` if only the known nodes have been, and the others must be waiting for them.
    pub fn have_stalled(&self, latest: &Stall, now: Moment) -> Option<bool> {
        let (mut since, mut until) = self.local_ranks.unwrap_or((Moment::ZERO, now));
        let mut knows_all = self.tasks_joined >= self.step_tasks;
        for member in self.by_key.values() {
            match &member.state {
                State::Running => return None,
                State::Stalled(stall, at) => {
                    (since, until) = (since.max(at.saturating_sub(stall.still)), until.min(*at))
                }
                State::Ended(at) => since = since.max(*at),
                State::Lost => knows_all = false,
            }
        }
        let is_current = now.saturating_sub(until) <= latest.limit / 4 + LEEWAY;
        // Of mpirun's own ranks only the file I/O is known.
        let is_enough = latest.is_coupled || knows_all && self.local_ranks.is_none();
        (is_current && is_enough && until.saturating_sub(since) >= latest.limit)
            .then_some(knows_all)
    }
}
