//! Runs one stage of a requeue in a thread of its own, since each of its calls can block for a minute.

use super::handle::WATCH;
use crate::os::Background;
use crate::prepared::Prepared;
use crate::slurm::own_job::OwnJob;
use std::time::Duration;
use step::controller::Ceiling;
use step::memory::ceiling;
use step::requeue::{self, Delay, Progress, Reason, Stage};
use step::signs::complaints;

pub struct RunningStage {
    /// The stage may change the job, so slurmstepd should not exit before its end.
    pub changes_the_job: bool,
    /// It is `None` if no thread could be made. The stage is then tried again later.
    thread: Option<Background<Outcome>>,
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
        let work = move || run(&stage, prepared);
        Self {
            changes_the_job,
            thread: Background::start("preflight-call", work, wake_the_watcher).ok(),
        }
    }

    pub fn outcome_if_done(&self) -> Option<Outcome> {
        self.outcome_within(Duration::ZERO)
    }

    pub fn await_outcome(self) -> Outcome {
        self.outcome_within(Duration::MAX)
            .unwrap_or_else(without_a_thread)
    }

    fn outcome_within(&self, timeout: Duration) -> Option<Outcome> {
        let Some(thread) = &self.thread else {
            return Some(without_a_thread());
        };
        let outcome = thread.take_within(timeout)?;
        Some(outcome.unwrap_or_else(|_| without_a_thread()))
    }
}

fn wake_the_watcher() {
    if let Some(watch) = WATCH.get() {
        watch.wake();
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
