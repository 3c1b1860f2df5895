//! Runs one stage of a requeue in a thread of its own, since each of its calls can block for a minute.

use super::handle::WATCH;
use crate::os::spawn_masked;
use crate::prepared::Prepared;
use crate::slurm::own_job::OwnJob;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use step::controller::Ceiling;
use step::memory::ceiling;
use step::requeue::{self, Delay, Progress, Reason, Stage};
use step::signs::complaints;

pub struct RunningStage {
    /// The stage may change the job, so slurmstepd should not exit before its end.
    pub changes_the_job: bool,
    outcome: Receiver<Outcome>,
}

pub struct Outcome {
    pub progress: Progress,
    /// A job that is not requeued for more memory gets advice instead, which needs this.
    pub ceiling: Option<Ceiling>,
}

impl RunningStage {
    /// The thread wakes the watcher when it is done.
    pub fn start(stage: Stage, prepared: &'static Prepared) -> Self {
        let changes_the_job = !matches!(stage, Stage::Plan(_));
        let (sender, outcome) = mpsc::sync_channel(1);
        // If no thread can be made, the channel closes, and the stage is tried again later.
        let _ = spawn_masked("preflight-call", move || {
            let _ = sender.send(run(&stage, prepared));
            if let Some(watch) = WATCH.get() {
                watch.wake();
            }
        });
        Self {
            changes_the_job,
            outcome,
        }
    }

    pub fn outcome_if_done(&self) -> Option<Outcome> {
        match self.outcome.try_recv() {
            Ok(outcome) => Some(outcome),
            Err(TryRecvError::Disconnected) => Some(without_a_thread()),
            Err(TryRecvError::Empty) => None,
        }
    }

    pub fn await_outcome(self) -> Outcome {
        self.outcome.recv().unwrap_or_else(|_| without_a_thread())
    }
}

fn without_a_thread() -> Outcome {
    let delay = Delay::NoAnswer(complaints::NO_THREAD.into());
    Outcome {
        progress: Progress::Postponed(delay),
        ceiling: None,
    }
}

fn run(stage: &Stage, prepared: &Prepared) -> Outcome {
    let mut job = OwnJob::of(prepared);
    let progress = requeue::advance(stage, &prepared.step, &mut job);
    let is_for_memory = matches!(stage, Stage::Plan(Reason::TooLittleMemory { .. }));
    let mut ceiling = None;
    if is_for_memory && matches!(progress, Progress::NotRequeued(_)) {
        ceiling = ceiling::ask(&prepared.step, &mut job).ok();
    }
    Outcome { progress, ceiling }
}
