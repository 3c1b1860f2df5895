//! What has gone wrong in a step, and which of it came first. The node, srun and `why` all ask here.

use crate::prelude::*;
use protocol::finding::{Finding, Id, Level};

/// The time since a state machine was made.
pub type Moment = Duration;

/// A kill that is heard of this soon after a crash has caused it.
pub const SAME_MOMENT: Duration = Duration::from_secs(1);

/// One thing that has gone wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub id: Id,
    pub level: Level,
    pub at: Moment,
    /// The task of a `task-failed` died by a signal of its own making, and not just with an exit code.
    pub has_crashed: bool,
}

impl Entry {
    pub fn of(finding: &Finding, at: Moment) -> Self {
        Self {
            id: finding.id,
            level: finding.level,
            at,
            has_crashed: false,
        }
    }

    pub fn kill(at: Moment) -> Self {
        Self {
            id: Id::OomKill,
            level: Level::Fail,
            at,
            has_crashed: false,
        }
    }

    pub fn failure(has_crashed: bool, at: Moment) -> Self {
        Self {
            id: Id::TaskFailed,
            level: Level::Fail,
            at,
            has_crashed,
        }
    }

    /// It was seen to harm the step, and was not just predicted to.
    pub fn is_harm(&self) -> bool {
        const HARMS: [Id; 5] = [
            Id::OomKill,
            Id::ShmExhausted,
            Id::GpuError,
            Id::DiskFull,
            Id::RdmaLinkLost,
        ];
        self.level == Level::Fail && HARMS.contains(&self.id)
    }

    /// It makes a step slow or stuck, and does not make it fail.
    pub fn is_a_delay(&self) -> bool {
        const DELAYS: [Id; 4] = [
            Id::StepStalled,
            Id::MemoryThrottled,
            Id::MemoryThrashing,
            Id::TcpFallback,
        ];
        self.level.is_problem() && DELAYS.contains(&self.id)
    }

    /// Says whether this is a kill that came too long after the crash `failure` to have caused it.
    fn is_a_kill_after_a_crash(&self, failure: Option<&Self>) -> bool {
        let Some(failure) = failure else {
            return false;
        };
        // The other harms are looked for because a task has failed, so they are always found after it.
        self.id == Id::OomKill && failure.has_crashed && self.at > failure.at + SAME_MOMENT
    }
}

/// Returns the place of the first cause in `history`, which is in the order of time.
pub fn first_cause(history: &[Entry]) -> Option<usize> {
    let failure = history.iter().find(|entry| entry.id == Id::TaskFailed);
    let is_a_harm = |entry: &Entry| entry.is_harm() && !entry.is_a_kill_after_a_crash(failure);
    if let Some(place) = history.iter().position(is_a_harm) {
        return Some(place);
    }
    let is_a_fault = |entry: &Entry| entry.level == Level::Fail && !entry.is_a_delay();
    if let Some(place) = history.iter().position(is_a_fault) {
        return Some(place);
    }
    history.iter().position(Entry::is_a_delay)
}

/// A history keeps the first entry of each kind, which is all that `first_cause` can choose.
#[derive(Debug, Default)]
pub struct History(Vec<Entry>);

impl History {
    pub fn add(&mut self, entry: Entry) {
        let is_alike = |known: &Entry| known.id == entry.id && known.level == entry.level;
        if !self.0.iter().any(is_alike) {
            self.0.push(entry);
        }
    }

    /// The first cause has a report that says all there is to say about the tasks that fail.
    pub fn explains_failures(&self) -> bool {
        let Some(place) = first_cause(&self.0) else {
            return false;
        };
        matches!(self.0[place].id, Id::OomKill | Id::ShmExhausted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_seen_to_harm_comes_before_what_was_predicted_and_that_before_a_failure_or_a_delay()
    {
        let at = Duration::from_secs;
        let found = |id, level| Entry {
            id,
            level,
            at: at(0),
            has_crashed: false,
        };
        let stall = found(Id::StepStalled, Level::Warn);
        let predicted = found(Id::ShmUnwritable, Level::Fail);
        let exit = Entry::failure(false, at(5));
        let crash = Entry::failure(true, at(5));
        for (history, first) in [
            (&[found(Id::MemlockLow, Level::Warn)][..], None),
            (&[stall], Some(0)),
            (&[stall, exit], Some(1)),
            (&[predicted, crash], Some(0)),
            (&[predicted, Entry::kill(at(9))], Some(1)),
            (&[exit, Entry::kill(at(60))], Some(1)),
            (&[crash, Entry::kill(at(6))], Some(1)),
            (&[crash, Entry::kill(at(60))], Some(0)),
            (
                &[
                    crash,
                    Entry {
                        at: at(9),
                        ..found(Id::DiskFull, Level::Fail)
                    },
                ],
                Some(1),
            ),
        ] {
            assert_eq!(first_cause(history), first, "{history:?}");
        }
    }
}
