//! The calls to slurmctld. Each can block for a minute and can fail, so they come last and are tried again.

use super::requests::Shared;
use super::step::Slurm;
use crate::sys::within;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// For a call that can be done without. It must not keep the thread from an OOM kill for longer.
pub const SIDE_CALL_PATIENCE: Duration = Duration::from_secs(3);
/// Between one try and the next, in seconds.
const PAUSES: [u64; 5] = [2, 10, 20, 40, 60];

#[derive(Clone, Debug, PartialEq)]
pub enum Errand {
    EndStep,
    /// A line for the job's AdminComment.
    Comment(String),
}

struct Planned {
    errand: Errand,
    at: Instant,
    failures: usize,
}

#[derive(Default)]
pub struct Errands(Vec<Planned>);

/// An errand that has failed for the first time, or for good.
pub struct Setback {
    pub errand: Errand,
    pub words: String,
}

impl Errands {
    /// It replaces the same errand at another time.
    pub fn plan(&mut self, errand: Errand, at: Instant) {
        self.cancel(&errand);
        self.0.push(Planned { errand, at, failures: 0 });
        self.0.sort_by_key(|planned| planned.errand != Errand::EndStep);
    }

    pub fn cancel(&mut self, errand: &Errand) {
        self.0.retain(|planned| planned.errand != *errand);
    }

    /// When it will first be tried, unless it has been.
    pub fn first_try_of(&self, errand: &Errand) -> Option<Instant> {
        self.0
            .iter()
            .find(|planned| planned.errand == *errand && planned.failures == 0)
            .map(|planned| planned.at)
    }

    /// It fails once the job is over.
    pub fn hurry_comment(&mut self) {
        for planned in self.0.iter_mut().filter(|planned| planned.errand != Errand::EndStep) {
            planned.at = Instant::now();
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.0.iter().map(|planned| planned.at).min()
    }

    pub fn run_due(&mut self, slurm: &Arc<dyn Slurm>, shared: &Shared, now: Instant) -> Vec<Setback> {
        let mut setbacks = Vec::new();
        self.0.retain_mut(|planned| {
            if planned.at > now {
                return true;
            }
            shared.is_ending_step.store(planned.errand == Errand::EndStep, Ordering::Release);
            shared.is_calling.store(true, Ordering::Release);
            let (what, result) = match &planned.errand {
                Errand::EndStep => ("end the step on its other nodes", slurm.end_step()),
                Errand::Comment(line) => {
                    let (slurm, line) = (Arc::clone(slurm), line.clone());
                    (
                        "add to the job's AdminComment",
                        within(SIDE_CALL_PATIENCE, move || slurm.comment_once(&line))
                            .and_then(|result| result),
                    )
                }
            };
            shared.is_calling.store(false, Ordering::Release);
            let Err(error) = result else { return false };
            let pause = PAUSES.get(planned.failures);
            if planned.failures == 0 || pause.is_none() {
                let next = if pause.is_some() { "trying again for some minutes" } else { "giving up" };
                let words = format!("slurmctld did not {what} ({error}); {next}");
                setbacks.push(Setback { errand: planned.errand.clone(), words });
            }
            planned.failures += 1;
            planned.at = Instant::now() + Duration::from_secs(*pause.unwrap_or(&0));
            pause.is_some()
        });
        setbacks
    }
}
