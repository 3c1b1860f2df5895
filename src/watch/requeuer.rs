//! The watcher's calls to slurmctld about its job's memory and requeue. None of them holds the watcher for long.

use super::stage::{Outcome, RunningStage};
use super::watcher::Watcher;
use crate::os::with_timeout;
use crate::questions::Answer;
use crate::slurm::own_job::OwnJob;
use protocol::finding::MIB;
use protocol::memory::Per;
use std::time::Duration;
use step::controller::Controller;
use step::memory::ceiling;
use step::node::Event;
use step::requeue::{Stage, next_run};
use step::signs::room::may_ask_for_the_ceiling;

/// The report of a kill waits for this, and the exit of the last task waits for that report.
const CEILING_TIMEOUT: Duration = Duration::from_secs(2);
/// The script waits for this. Without an answer it runs, even if it has not got its memory.
const RECORD_TIMEOUT: Duration = Duration::from_secs(30);

impl Watcher {
    pub fn start_stage(&mut self, stage: Stage) {
        self.requeue = Some(RunningStage::start(stage, self.prepared));
        self.read_stage();
    }

    /// Passes the outcome of the running stage on, if it has one.
    pub fn read_stage(&mut self) {
        if let Some(running) = &self.requeue
            && let Some(outcome) = running.outcome_if_done()
        {
            self.requeue = None;
            self.stage_ended(outcome);
        }
    }

    /// Waits for a stage that may be halfway through its changes, since slurmstepd is about to exit.
    pub fn await_stage(&mut self) {
        if let Some(running) = self.requeue.take_if(|running| running.changes_the_job) {
            self.stage_ended(running.await_outcome());
        }
    }

    fn stage_ended(&mut self, outcome: Outcome) {
        if let Some(ceiling) = outcome.ceiling {
            self.feed(Event::Ceiling(ceiling));
        }
        self.feed(Event::Requeue(outcome.progress));
    }

    /// Asks once what Slurm would accept for this job. Without an answer, the advice goes by the node's size.
    pub fn learn_ceiling(&mut self) {
        let prepared = self.prepared;
        let headroom = self.memory.as_ref().and_then(|memory| memory.headroom());
        if self.has_asked_for_the_ceiling || !may_ask_for_the_ceiling(&prepared.step, headroom) {
            return;
        }
        self.has_asked_for_the_ceiling = true;
        let ask = move || ceiling::ask(&prepared.step, &mut OwnJob::of(prepared));
        match with_timeout(CEILING_TIMEOUT, ask) {
            Ok(Ok(ceiling)) => self.feed(Event::Ceiling(ceiling)),
            _ => log::debug!("slurmctld has not told the job's limits"),
        }
    }

    /// Answers the first task of a batch job that has run before. It is empty if someone else has requeued the job.
    pub fn why_requeued(&mut self) -> Answer {
        let prepared = self.prepared;
        let Ok(Ok(record)) = with_timeout(RECORD_TIMEOUT, || OwnJob::of(prepared).record()) else {
            self.feed(Event::WasRestarted { killed_at: 0 });
            return Answer::default();
        };
        self.feed(Event::WasRestarted {
            killed_at: next_run::killed_at(&record),
        });
        let Some(run) = next_run::describe(&prepared.step, &record) else {
            return Answer::default();
        };
        let per_gpu = run.request.filter(|request| request.per == Per::Gpu);
        Answer {
            text: step::start::start_of_a_new_run(&prepared.step, &run.line),
            must_not_start: run.must_not_start,
            memory_per_gpu: per_gpu.map(|request| request.bytes / MIB),
        }
    }
}
