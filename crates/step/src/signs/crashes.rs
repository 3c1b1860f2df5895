//! Which of the node's crashes are the step's, and which of those explain a task's exit.

use crate::exit::Exit;
use crate::history::Moment;
use crate::kernel_log::crashes::{Crash, Kind};
use crate::prelude::*;
use alloc::collections::VecDeque;
use protocol::policy::Policy;

const MOST_KEPT: usize = 32;
/// A task may take this long to fail after its child has crashed.
const AFTERMATH: Duration = Duration::from_secs(30);
/// This shorter time holds for a crash that nothing else ties to the step.
const SHORT_AFTERMATH: Duration = Duration::from_secs(2);

/// Whose process it is that the kernel's log names.
pub enum Whose {
    TheSteps,
    Foreign,
    /// The process was gone before it was seen.
    Unknown,
}

/// Adds an item unless it is there already, and forgets the oldest once there are too many.
pub fn keep_latest<T: PartialEq>(latest: &mut VecDeque<T>, new: T) {
    if !latest.contains(&new) {
        latest.push_back(new);
    }
    if latest.len() > MOST_KEPT {
        latest.pop_front();
    }
}

/// The latest crashes that may explain an exit, each with the time at which it was read.
#[derive(Default)]
pub struct RecentCrashes {
    own: VecDeque<(Crash, Moment)>,
    /// This one may be another job's, so its names are not kept.
    unclaimed: Option<(Kind, Moment)>,
}

impl RecentCrashes {
    pub fn note(&mut self, crash: Crash, whose: Whose, policy: &Policy, now: Moment) {
        match whose {
            Whose::TheSteps => keep_latest(&mut self.own, (crash, now)),
            // Without inspections the log is read only at the end, and the crash may be old.
            Whose::Unknown if policy.inspects => self.unclaimed = Some((crash.kind, now)),
            Whose::Unknown | Whose::Foreign => {}
        }
    }

    /// Adds to the exit of the task with this pid what the crashes say about it.
    pub fn explain(&self, exit: &mut Exit, pid: i32, now: Moment) {
        if exit.status.is_a_failure() {
            exit.crash = self.crash_for(pid, now);
        }
        exit.may_lack_stack =
            exit.status.is_one_of(&["SEGV"]) && self.has_a_fresh_unclaimed_overflow(now);
    }

    /// Returns the task's own crash, or else the step's latest.
    fn crash_for(&self, pid: i32, now: Moment) -> Option<Crash> {
        let of_the_task = self.own.iter().rfind(|(crash, _)| crash.pid == pid);
        let (crash, at) = of_the_task.or(self.own.back())?;
        if now.saturating_sub(*at) >= AFTERMATH {
            return None;
        }
        Some(crash.clone())
    }

    fn has_a_fresh_unclaimed_overflow(&self, now: Moment) -> bool {
        let Some((kind, at)) = self.unclaimed else {
            return false;
        };
        let is_overflow = matches!(kind, Kind::OutOfStack | Kind::AboveTheStackPointer);
        is_overflow && now.saturating_sub(at) < SHORT_AFTERMATH
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exit::Status;
    use crate::signs::test_step;

    fn note(crashes: &mut RecentCrashes, pid: i32, whose: Whose) {
        let crash = Crash {
            pid,
            name: "solver".into(),
            library: None,
            kind: Kind::OutOfStack,
        };
        let mut policy = test_step().policy;
        policy.inspects = true;
        crashes.note(crash, whose, &policy, Moment::ZERO);
    }

    fn segfault(crashes: &RecentCrashes, pid: i32, seconds: u64) -> Exit {
        let mut exit = Exit {
            rank: 0,
            is_leader: true,
            status: Status::Signal(11),
            crash: None,
            may_lack_stack: false,
        };
        crashes.explain(&mut exit, pid, Duration::from_secs(seconds));
        exit
    }

    #[test]
    fn a_task_gets_its_own_crash_or_else_the_steps_latest() {
        let mut crashes = RecentCrashes::default();
        note(&mut crashes, 10, Whose::TheSteps);
        note(&mut crashes, 11, Whose::TheSteps);
        note(&mut crashes, 12, Whose::Foreign);
        assert_eq!(segfault(&crashes, 10, 29).crash.unwrap().pid, 10);
        assert_eq!(segfault(&crashes, 12, 29).crash.unwrap().pid, 11);
        assert_eq!(segfault(&crashes, 10, 30).crash, None);
    }

    #[test]
    fn an_unclaimed_overflow_is_only_a_brief_hint() {
        let mut crashes = RecentCrashes::default();
        note(&mut crashes, 10, Whose::Unknown);
        assert_eq!(segfault(&crashes, 10, 1).crash, None);
        assert!(segfault(&crashes, 10, 1).may_lack_stack);
        assert!(!segfault(&crashes, 10, 2).may_lack_stack);
    }

    #[test]
    fn only_the_latest_distinct_items_are_kept() {
        let mut latest = VecDeque::new();
        for item in 0..100 {
            keep_latest(&mut latest, item / 2);
        }
        assert!(latest.into_iter().eq(18..50));
    }
}
