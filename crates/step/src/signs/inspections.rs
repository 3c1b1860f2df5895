//! How much an inspection may do, and for how long.

use crate::node::{Inspect, Schedule};
use crate::prelude::*;
use protocol::finding::MIB;
use protocol::policy::Policy;

/// With less, judging a program could get something killed. Measuring progress takes far less.
const ROOM_TO_JUDGE: u64 = 32 * MIB;
const ROOM_FOR_PROGRESS: u64 = 4 * MIB;
/// Nobody waits for an inspection, so it can outlast a cold file system.
const LEAST_TIMEOUT: Duration = Duration::from_secs(10);
/// An inspection that takes this long is far slower than any healthy one.
pub const SLOW: Duration = Duration::from_secs(1);
/// The step's end waits this long for an inspection that was killed to be gone.
pub const WAIT_AT_THE_END: Duration = Duration::from_millis(50);
/// An inspection counts as stuck if it is still there this long after it was killed.
pub const STUCK_AFTER: Duration = Duration::from_secs(5);

/// How much of an inspection the job's free memory allows.
pub enum Depth {
    OnlyProgress,
    Full,
}

/// Returns `None` if the job is too near its limit for any inspection. Without a limit there is no `headroom`.
pub fn depth(kind: Inspect, headroom: Option<u64>, policy: &Policy) -> Option<Depth> {
    let room = headroom.unwrap_or(u64::MAX);
    if room >= ROOM_TO_JUDGE {
        return Some(Depth::Full);
    }
    let wants_progress = kind == Inspect::Usual && policy.stall.is_some();
    if wants_progress && room >= ROOM_FOR_PROGRESS {
        return Some(Depth::OnlyProgress);
    }
    None
}

/// A failure matters more than a routine inspection, unless that one is stuck and would not end.
pub fn replaces_a_running_one(kind: Inspect, has_run_for: Duration) -> bool {
    kind == Inspect::AfterFailure && has_run_for < SLOW
}

pub fn timeout(policy: &Policy, schedule: Schedule) -> Duration {
    if schedule.is_fast {
        return policy.deadline;
    }
    policy.deadline.max(LEAST_TIMEOUT)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signs::test_step;

    #[test]
    fn near_the_limit_only_a_watch_for_stalls_goes_on() {
        let mut policy = test_step().policy;
        policy.stall = None;
        assert!(matches!(
            depth(Inspect::Usual, Some(32 * MIB), &policy),
            Some(Depth::Full)
        ));
        assert!(depth(Inspect::Usual, Some(31 * MIB), &policy).is_none());

        policy.stall = Some(Duration::from_secs(60));
        assert!(matches!(
            depth(Inspect::Usual, Some(4 * MIB), &policy),
            Some(Depth::OnlyProgress)
        ));
        assert!(depth(Inspect::Usual, Some(3 * MIB), &policy).is_none());
        assert!(depth(Inspect::AfterFailure, Some(31 * MIB), &policy).is_none());
    }

    #[test]
    fn only_a_failure_replaces_an_inspection_and_only_a_healthy_one() {
        assert!(replaces_a_running_one(
            Inspect::AfterFailure,
            Duration::ZERO
        ));
        assert!(!replaces_a_running_one(Inspect::AfterFailure, SLOW));
        assert!(!replaces_a_running_one(Inspect::Usual, Duration::ZERO));
    }
}
