//! How long a task waits for its node's verdict, and when a refused one exits.

use crate::facts::Step;
use crate::node::Verdict;
use crate::prelude::*;
use protocol::policy::{Mode, Policy};
use protocol::timeouts::{GRACE, LONG_CONNECT, PING_ROUND};

/// To answer a task, root may need several calls to slurmctld.
pub const QUESTION_TO_ROOT: Duration = Duration::from_secs(40);

/// Only `strict` can refuse a step, so no other mode has a reason to hold a task up.
pub fn tasks_wait(policy: &Policy) -> bool {
    policy.mode == Mode::Strict
}

/// `gate_wait` is how long the nodes wait for each other.
pub fn longest_ping(gate_wait: Duration) -> Duration {
    gate_wait + LONG_CONNECT + GRACE + 3 * PING_ROUND
}

/// Returns a time that is longer than the node's first task can take. A task that has waited so long starts.
pub fn longest_wait(policy: &Policy) -> Duration {
    let gate_wait = policy.gate_wait.unwrap_or_default();
    // One question is why the job was restarted, and the other is for a requeue.
    let questions = 2 * QUESTION_TO_ROOT;
    // Connecting and writing can each take `LONG_CONNECT`. The second `GRACE` is to spare.
    let agreement = gate_wait + 2 * (LONG_CONNECT + GRACE);
    policy.deadline + longest_ping(gate_wait) + agreement + questions
}

/// Returns how long a node's first task stays after a refusal.
///
/// Under `RefusedAlone`, its exit makes slurmstepd end the step on all nodes. The nodes take turns at that, so
/// that thousands of them do not call slurmctld at once.
pub fn delay_before_refusing(step: &Step, verdict: Verdict) -> Duration {
    match verdict {
        Verdict::RefusedAlone => step.turn(),
        Verdict::Start | Verdict::RefusedEverywhere => Duration::ZERO,
    }
}
