//! What slurmstepd and its tasks share. One task probes for the node, and the others can wait here.
//!
//! Tasks run as the user, so slurmstepd takes nothing from here but numbers to print, what
//! the user has been told, which GPUs are the step's, and a request to end the user's own step.

use crate::os::SharedWords;
use protocol::finding::{Id, Level, Owner};
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Instant;
use step::node::{Start, Verdict};

const VERDICT: usize = 0;
const RANK_OFFSET: usize = 1;
const FLAGS: usize = 2;
/// The id for which this node is to note a refusal in the job's record, plus 1, and its owner.
const REFUSED_FOR: usize = 3;
const REFUSAL_OWNER: usize = 4;
/// A bit for each number of a GPU's device file.
const GPUS: Range<usize> = 5..13;
/// A word for each id: the highest level at which the user was told of it before the start.
const TOLD: usize = GPUS.end;
const UNDECIDED: u32 = 0;

#[derive(Clone, Copy)]
pub enum Flag {
    /// The watcher cannot see OOM kills.
    Unwatched = 1,
    CommandIsUnusable = 2,
    /// The first task has sent the watcher its connection to srun.
    HasReachedSrun = 4,
}

#[derive(Clone, Copy)]
pub struct SharedPage(SharedWords<{ TOLD + Id::ALL.len() }>);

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

    /// SPANK counts ranks within a component of a heterogeneous step; only a task learns its own place.
    pub fn set_rank_offset(self, offset: u32) {
        self.0.0[RANK_OFFSET].store(offset, Release);
    }

    pub fn rank_offset(self) -> u32 {
        self.0.0[RANK_OFFSET].load(Acquire)
    }

    pub fn note_told(self, id: Id, level: Level) {
        self.0.0[TOLD + id as usize].fetch_max(level as u32, AcqRel);
    }

    /// `None` until there is a verdict.
    pub fn start(self) -> Option<Start> {
        let verdict = self.verdict()?;
        let level = |id: &Id| {
            let word = self.0.0[TOLD + *id as usize].load(Acquire);
            [Level::Unknown, Level::Warn, Level::Fail]
                .into_iter()
                .find(|level| *level as u32 == word)
        };
        let told = Id::ALL
            .iter()
            .filter_map(|id| Some((*id, level(id)?)))
            .collect();
        Some(Start {
            verdict,
            told,
            refusal: self.refusal(),
            has_reached_srun: self.has(Flag::HasReachedSrun),
        })
    }

    pub fn note_refusal(self, id: Id, owner: Owner) {
        self.0.0[REFUSAL_OWNER].store(owner as u32, Release);
        self.0.0[REFUSED_FOR].store(id as u32 + 1, Release);
    }

    fn refusal(self) -> Option<(Id, Owner)> {
        let id = Id::ALL.get(self.0.0[REFUSED_FOR].load(Acquire).checked_sub(1)? as usize)?;
        let owners = [Owner::Job, Owner::Image, Owner::Site, Owner::Node];
        Some((
            *id,
            *owners.get(self.0.0[REFUSAL_OWNER].load(Acquire) as usize)?,
        ))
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
        self.gpu_count() > 0
    }

    pub fn gpu_count(self) -> usize {
        self.0.0[GPUS]
            .iter()
            .map(|word| word.load(Acquire).count_ones() as usize)
            .sum()
    }

    pub fn set(self, flag: Flag) {
        self.0.0[FLAGS].fetch_or(flag as u32, AcqRel);
    }

    pub fn has(self, flag: Flag) -> bool {
        self.0.0[FLAGS].load(Acquire) & flag as u32 != 0
    }
}
