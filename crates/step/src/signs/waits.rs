//! How long Slurm's hooks wait for the watcher.

use crate::prelude::*;
use protocol::policy::Policy;

/// A hook waits this long. Later ones do not wait until the watcher has answered again.
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// A call to Slurm is lost if slurmstepd exits first. This is well below `UnkillableStepTimeout`.
pub const TIMEOUT_WITH_SLURM: Duration = Duration::from_secs(30);

/// How things stand when a task exits.
pub struct AtExit {
    /// No other task is left on the node.
    pub is_last: bool,
    /// The watcher is inside a call to slurmctld.
    pub is_calling: bool,
    /// The watcher has not answered an earlier hook.
    pub is_away: bool,
}

impl AtExit {
    pub fn timeout(&self, policy: &Policy) -> Duration {
        // The job may end with this exit, and a job that has ended is not requeued.
        let may_requeue = policy.oom_requeue.is_some() || policy.requeue.is_some();
        if self.is_last && may_requeue {
            return TIMEOUT_WITH_SLURM;
        }
        // Only the last exit waits for a call.
        let waits = if self.is_calling {
            self.is_last
        } else {
            !self.is_away
        };
        if waits { TIMEOUT } else { Duration::ZERO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signs::test_step;

    const USUAL: AtExit = AtExit {
        is_last: false,
        is_calling: false,
        is_away: false,
    };

    #[test]
    fn nobody_waits_for_a_watcher_that_is_away() {
        let policy = test_step().policy;
        assert_eq!(USUAL.timeout(&policy), TIMEOUT);
        let away = AtExit {
            is_away: true,
            is_last: true,
            ..USUAL
        };
        assert_eq!(away.timeout(&policy), Duration::ZERO);
    }

    #[test]
    fn only_the_last_exit_waits_for_a_call() {
        let policy = test_step().policy;
        let mut exit = AtExit {
            is_calling: true,
            ..USUAL
        };
        assert_eq!(exit.timeout(&policy), Duration::ZERO);
        exit.is_last = true;
        exit.is_away = true;
        assert_eq!(exit.timeout(&policy), TIMEOUT);
    }
}
