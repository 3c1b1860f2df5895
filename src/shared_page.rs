//! What slurmstepd and its tasks share. One task probes for the node, and the others can wait here.
//!
//! The tasks run as the user, so slurmstepd takes only the verdict from here. At worst, that ends the user's own step.

use crate::os::SharedWords;
use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Instant;
use step::node::Verdict;

const VERDICT: usize = 0;
/// The watcher learns this only after the tasks are forked. To ask for it would cost a launch a round trip.
const IS_UNWATCHED: usize = 1;
const UNDECIDED: u32 = 0;

#[derive(Clone, Copy)]
pub struct SharedPage(SharedWords<2>);

impl SharedPage {
    /// The local id of the task that probes. Under `--pty`, no other has the user's terminal.
    pub const LEADER: u32 = 0;

    pub fn new() -> io::Result<Self> {
        SharedWords::new().map(Self)
    }

    /// The first verdict stands, so that all tasks follow the same one.
    pub fn decide(self, verdict: Verdict) {
        if self.0.0[VERDICT]
            .compare_exchange(UNDECIDED, verdict as u32, AcqRel, Acquire)
            .is_ok()
        {
            self.0.wake(VERDICT);
        }
    }

    pub fn verdict(self) -> Option<Verdict> {
        let word = self.0.0[VERDICT].load(Acquire);
        [
            Verdict::Start,
            Verdict::RefusedEverywhere,
            Verdict::RefusedAlone,
        ]
        .into_iter()
        .find(|verdict| *verdict as u32 == word)
    }

    /// Without a verdict by `until`, the tasks start.
    pub fn await_verdict(self, until: Instant) -> Verdict {
        self.0.wait_while(VERDICT, UNDECIDED, until);
        self.decide(Verdict::Start);
        self.verdict().unwrap_or(Verdict::Start)
    }

    /// Nobody must go on waiting for a task that has died.
    pub fn task_exited(self, local_id: u32) {
        if local_id == Self::LEADER {
            self.decide(Verdict::Start);
        }
    }

    /// Tells the tasks that the watcher cannot see OOM kills.
    pub fn set_unwatched(self) {
        self.0.0[IS_UNWATCHED].store(1, Release);
    }

    pub fn is_unwatched(self) -> bool {
        self.0.0[IS_UNWATCHED].load(Acquire) != 0
    }
}
