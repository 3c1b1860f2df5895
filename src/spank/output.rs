//! In a batch step's slurmstepd, as root: keeps Slurm from emptying the output of a run that we have requeued.

use crate::os::with_timeout;
use crate::prepared::Prepared;
use crate::slurm::api;
use crate::slurm::own_job::OwnJob;
use std::time::Duration;
use step::controller::Controller;
use step::requeue::next_run;

const TIMEOUT: Duration = Duration::from_secs(3);

/// Slurm opens the output before it tells a plugin whether the job has run before, so slurmctld is asked.
/// Call it only for a job that may be requeued, since every other job would pay for that call too.
pub fn keep_the_earlier_runs(prepared: &'static Prepared) {
    let record = with_timeout(TIMEOUT, || OwnJob::of(prepared).record());
    let must_be_kept = match record {
        Ok(Ok(record)) => next_run::follows_our_requeue(&record),
        // Old lines do less harm than a loss. But the site's setting must not change the files of every job.
        _ => prepared
            .step
            .policy
            .requeue
            .is_none_or(|requeue| requeue.is_the_users),
    };
    if must_be_kept && !api::append_to_the_output() {
        let what = "this Slurm hides its configuration, so it may empty the output of the job's earlier run";
        api::complain(prepared.step.origin.step, what);
    }
}
