//! slurmctld's record of the job, for `--oom-requeue`. Any call may be refused or lost, and the job may be cancelled between two.

use crate::node::MEMORY;
use crate::scenario::Random;
use protocol::finding::Finding;
use protocol::memory::{MemoryRequest, Per};
use step::memory::requeue::{CallError, Controller, Record, State};

/// What the site allows, and what goes wrong.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub node_memory: u64,
    pub qos_memory: u64,
    /// Only once the job is pending, so that nothing can foresee it.
    pub refuses_resize: bool,
    pub loses_answers: bool,
    pub is_cancelled_at_call: Option<u32>,
}

pub struct Job {
    pub state: State,
    pub memory: u64,
    pub restarts: u32,
    pub has_note: bool,
    pub was_cancelled: bool,
    pub is_away: bool,
    pub rules: Rules,
    calls: u32,
    random: Random,
}

impl Job {
    pub fn new(rules: Rules, seed: u64) -> Self {
        let (state, random) = (State::Running, Random(seed));
        Self {
            state,
            memory: MEMORY,
            restarts: 0,
            has_note: false,
            was_cancelled: false,
            is_away: false,
            rules,
            calls: 0,
            random,
        }
    }

    fn call<T>(&mut self, effect: impl FnOnce(&mut Self) -> Result<T, CallError>) -> Result<T, CallError> {
        if self.is_away {
            return Err(CallError::NoAnswer("away".into()));
        }
        self.calls += 1;
        if self.rules.is_cancelled_at_call == Some(self.calls) {
            (self.state, self.was_cancelled) = (State::Over, true);
        }
        let answer = effect(self);
        if self.rules.loses_answers && self.random.below(8) == 0 {
            Err(CallError::NoAnswer("lost".into()))
        } else {
            answer
        }
    }
}

impl Controller for Job {
    fn record(&mut self) -> Result<Record, CallError> {
        self.call(|job| {
            let request = Some(MemoryRequest { per: Per::Node, bytes: job.memory });
            Ok(Record {
                state: job.state,
                restarts: job.restarts,
                obstacle: None,
                request,
                on_a_node: job.memory,
            })
        })
    }

    fn allowed(&mut self) -> Result<u64, CallError> {
        self.call(|job| Ok(job.rules.qos_memory))
    }

    fn could_run(&mut self, request: MemoryRequest, _: u64) -> Result<bool, CallError> {
        self.call(|job| Ok(request.bytes <= job.rules.node_memory))
    }

    fn note(&mut self, note: Option<&Finding>) -> Result<(), CallError> {
        self.call(|job| {
            job.has_note = note.is_some();
            Ok(())
        })
    }

    fn requeue(&mut self) -> Result<(), CallError> {
        self.call(|job| {
            if job.state == State::Running {
                (job.state, job.restarts) = (State::Pending, job.restarts + 1);
            }
            Ok(())
        })
    }

    fn resize(&mut self, request: MemoryRequest) -> Result<(), CallError> {
        self.call(|job| {
            match job.state {
                State::Pending if job.rules.refuses_resize => return Err(CallError::Refused("no".into())),
                State::Pending => job.memory = request.bytes,
                _ => {}
            }
            Ok(())
        })
    }

    fn cancel(&mut self) -> Result<(), CallError> {
        self.call(|job| {
            job.state = State::Over;
            Ok(())
        })
    }
}
