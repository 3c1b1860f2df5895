//! What slurmstepd and its tasks share. One task probes for the node, and the others wait here.
//!
//! Tasks run as the user, so slurmstepd takes nothing from here but numbers to print, what
//! the user has been told, which GPUs are the step's, and a request to end the user's own step.

use crate::finding::{Finding, Id, Owner};
use crate::sys::SharedWords;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant};

const VERDICT: usize = 0;
const RANK_OFFSET: usize = 1;
const UNWATCHED: usize = 2;
/// The id for which this node is to note a refusal in the job's record, plus 1, and its owner.
const REFUSED_FOR: usize = 3;
const REFUSAL_OWNER: usize = 4;
/// A bit for each number of a GPU's device file.
const GPUS: Range<usize> = 5..13;
/// A word for each id: the highest level at which the user was told of it before the start.
const TOLD: usize = GPUS.end;
const UNDECIDED: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum NodeVerdict {
    Start = 1,
    RefusedEverywhere,
    /// Other nodes may have started, so slurmstepd has to end the step.
    RefusedAlone,
}

/// How long a node that refuses alone waits before it asks slurmctld to end the step.
///
/// A few nodes do not wait, and the number whose turn has come doubles every half second. The first
/// call kills the tasks that still wait, so they make none.
pub fn turn_to_end(node_index: u32, nodes: u32) -> Duration {
    const AT_ONCE: f64 = 4.0;
    const DOUBLING: Duration = Duration::from_millis(500);
    // Multiples of the golden ratio spread evenly, so that a rack of bad nodes gets different turns.
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    let place = (f64::from(node_index) * GOLDEN_RATIO).fract() * f64::from(nodes);
    // Nearly log2, which would make the plugin need libm.
    let groups = (place / AT_ONCE).max(1.0);
    let doublings = (groups as u32).ilog2();
    DOUBLING.mul_f64(f64::from(doublings) + groups / f64::from(1u32 << doublings) - 1.0)
}

#[derive(Clone, Copy)]
pub struct Board(SharedWords<{ TOLD + Id::ALL.len() }>);

impl Board {
    /// The local id of the task that probes. Under `--pty`, no other has the user's terminal.
    pub const LEADER: u32 = 0;

    pub fn new() -> io::Result<Self> {
        SharedWords::new().map(Self)
    }

    /// The first verdict stands, so that all tasks follow the same one.
    pub fn decide(self, verdict: NodeVerdict) {
        if self.0.0[VERDICT].compare_exchange(UNDECIDED, verdict as u32, AcqRel, Acquire).is_ok() {
            self.0.wake(VERDICT);
        }
    }

    pub fn verdict(self) -> Option<NodeVerdict> {
        let word = self.0.0[VERDICT].load(Acquire);
        [NodeVerdict::Start, NodeVerdict::RefusedEverywhere, NodeVerdict::RefusedAlone]
            .into_iter()
            .find(|verdict| *verdict as u32 == word)
    }

    /// Without a verdict by `until`, the tasks start.
    pub fn await_verdict(self, until: Instant) -> NodeVerdict {
        self.0.wait_while(VERDICT, UNDECIDED, until);
        self.decide(NodeVerdict::Start);
        self.verdict().unwrap_or(NodeVerdict::Start)
    }

    /// Nobody must go on waiting for a task that has died.
    pub fn task_exited(self, local_id: u32) {
        if local_id == Self::LEADER {
            self.decide(NodeVerdict::Start);
        }
    }

    /// SPANK counts ranks within a component of a heterogeneous step; only a task learns its own place.
    pub fn set_rank_offset(self, offset: u32) {
        self.0.0[RANK_OFFSET].store(offset, Release);
    }

    pub fn rank_offset(self) -> u32 {
        self.0.0[RANK_OFFSET].load(Acquire)
    }

    pub fn note_told(self, finding: &Finding) {
        self.0.0[TOLD + finding.id as usize].fetch_max(finding.level as u32, AcqRel);
    }

    pub fn was_told(self, finding: &Finding) -> bool {
        finding.level.is_problem()
            && self.0.0[TOLD + finding.id as usize].load(Acquire) >= finding.level as u32
    }

    pub fn note_refusal(self, finding: &Finding) {
        self.0.0[REFUSAL_OWNER].store(finding.owner as u32, Release);
        self.0.0[REFUSED_FOR].store(finding.id as u32 + 1, Release);
    }

    pub fn refusal(self) -> Option<(Id, Owner)> {
        let id = Id::ALL.get(self.0.0[REFUSED_FOR].load(Acquire).checked_sub(1)? as usize)?;
        let owners = [Owner::Job, Owner::Image, Owner::Site, Owner::Node];
        Some((*id, *owners.get(self.0.0[REFUSAL_OWNER].load(Acquire) as usize)?))
    }

    pub fn note_gpu(self, number: u32) {
        if let Some(word) = self.0.0[GPUS].get(number as usize / 32) {
            word.fetch_or(1 << (number % 32), AcqRel);
        }
    }

    pub fn has_gpu(self, number: u32) -> bool {
        self.0.0[GPUS]
            .get(number as usize / 32)
            .is_some_and(|word| word.load(Acquire) >> (number % 32) & 1 == 1)
    }

    pub fn has_gpus(self) -> bool {
        self.0.0[GPUS].iter().any(|word| word.load(Acquire) != 0)
    }

    pub fn note_unwatched(self) {
        self.0.0[UNWATCHED].store(1, Release);
    }

    pub fn is_unwatched(self) -> bool {
        self.0.0[UNWATCHED].load(Acquire) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_nodes_call_before_the_first_call_has_ended_the_step() {
        let round_trip = Duration::from_millis(500);
        for (first, end, stride) in [(0, 4096, 1), (512, 1024, 1), (1, 4096, 2), (3, 4096, 16)] {
            let turns: Vec<_> = (first..end).step_by(stride).map(|node| turn_to_end(node, 4096)).collect();
            let over = *turns.iter().min().unwrap() + round_trip;
            let calls = turns.iter().filter(|turn| **turn < over).count();
            assert!(calls <= 10, "{calls} calls from nodes {first} to {end}, every {stride}");
        }
    }

    #[test]
    fn every_node_has_its_turn_soon_and_in_a_small_step_at_once() {
        assert!((0..4096).all(|node| turn_to_end(node, 4096) <= Duration::from_secs(5)));
        assert!((0..4).all(|node| turn_to_end(node, 4).is_zero()));
    }
}
