//! The time limit for next time.

use super::run::{End, Run};
use crate::record::Record;
use checks::workload::sbatch::value_of;
use protocol::policy::parse_time;
use protocol::sizing;

/// A limit is too tight if a run has used more than this many tenths of it.
const TIGHT_TENTHS: u64 = 9;
/// This is Slurm's default for `--signal`, in seconds.
const USUAL_WARNING_TIME: u64 = 60;

/// Returns seconds. At least one of `runs` must have completed.
pub fn for_runs(runs: &[Run], latest: &Record) -> Option<u64> {
    // The tasks that complete first are the short ones, so those that still run or have failed count too.
    let counting = runs.iter().filter(|run| run.end != End::TimedOut);
    let longest = counting.filter_map(|run| run.job.elapsed).max()? + warning_time(latest);
    let timed_out = runs.iter().filter(|run| run.end == End::TimedOut);
    let too_little = timed_out.filter_map(|run| run.job.time_limit).max();

    let mut time = sizing::time_for(longest).max(least_time(latest));
    if let Some(too_little) = too_little
        && too_little >= longest
    {
        time = time.max(sizing::time_after_a_timeout(too_little));
    }
    if runs.iter().any(Run::hides_its_length) {
        time = time.max(latest.time_limit?);
    }
    if let Some(limit) = latest.time_limit {
        let has_room = longest * 10 <= limit * TIGHT_TENTHS && too_little < Some(limit);
        if has_room && !sizing::is_worth_lowering(limit, time) {
            return Some(limit);
        }
    }
    if outgrows_the_partition(runs, latest) {
        return Some(time);
    }
    Some(time.min(most_time(latest)))
}

/// Says whether a run has taken longer, somewhere else, than the latest job's partition allows.
pub fn outgrows_the_partition(runs: &[Run], latest: &Record) -> bool {
    // Slurm ends a job a little after its limit.
    let length = |job: &Record| job.elapsed.min(job.time_limit.or(job.elapsed));
    runs.iter()
        .any(|run| length(run.job) > Some(most_time(latest)))
}

fn most_time(job: &Record) -> u64 {
    // A QOS may have allowed more than the partition does.
    let of_the_partition = job.ceiling.time.unwrap_or(u64::MAX);
    of_the_partition.max(job.time_limit.unwrap_or(0))
}

/// `--signal=USR1@600` tells the job to stop that many seconds before its limit.
fn warning_time(job: &Record) -> u64 {
    let options = job.sbatch_options();
    let Some(signal) = value_of(&options, "--signal", None) else {
        return 0;
    };
    let Some((_, seconds)) = signal.split_once('@') else {
        return USUAL_WARNING_TIME;
    };
    seconds.parse::<u16>().map_or(0, u64::from)
}

/// Slurm rejects a limit below `--time-min`.
fn least_time(job: &Record) -> u64 {
    let options = job.sbatch_options();
    let least = value_of(&options, "--time-min", None).and_then(|time| parse_time(time).ok());
    least.map_or(0, |time| time.as_secs())
}
