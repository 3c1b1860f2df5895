//! Whether a job can do with one CPU. A job with parallel phases must not be slowed, so any doubt means no.

use super::run::{End, Run};
use crate::record::Record;
use crate::resources::Accounting;

/// A shorter run shows nothing about its use of CPUs.
const SHORTEST_RUN: u64 = 5;
/// A serial program keeps its one CPU busy for nearly all of the time, and never more than one.
const LEAST_BUSY: f64 = 0.93;
const MOST_BUSY: f64 = 1.02;
/// Slurm counts a run's time in whole seconds, and a program needs a moment to start.
const ROUNDING: f64 = 1.0;
const TIME_TO_START: f64 = 3.0;
/// Even if all its work was parallel, a job loses no more than its CPU time. This part and these seconds are no loss.
const HARMLESS_PART: f64 = 0.03;
const HARMLESS_SECONDS: f64 = 10.0;
/// Slurm may round each CPU of a request up to a whole core.
const THREADS_IN_A_CORE: u32 = 2;

pub fn requested_cpus(job: &Record) -> u32 {
    match job.requested.cpus {
        0 => job.allocated.cpus,
        cpus => cpus,
    }
}

pub fn needs_only_one_cpu(runs: &[Run], latest: &Record, accounting: Accounting) -> bool {
    let script = latest.script_text.as_deref();
    if requested_cpus(latest) <= 1
        || gets_a_whole_node(latest)
        || may_have_a_gpu(runs, latest, accounting)
        || script.is_some_and(launches_with_its_own_count)
    {
        return false;
    }
    let completed = runs.iter().filter(|run| run.end == End::Completed);
    let longest = completed.filter_map(|run| run.job.elapsed).max();
    longest >= Some(SHORTEST_RUN) && runs.iter().all(allows_one_cpu)
}

/// Asking for fewer CPUs would then free none, and memory for each CPU would still count all of them.
fn gets_a_whole_node(job: &Record) -> bool {
    let options = job.sbatch_options();
    options.iter().any(|word| word.starts_with("--exclusive"))
        || job.allocated.cpus > requested_cpus(job).saturating_mul(THREADS_IN_A_CORE)
}

fn may_have_a_gpu(runs: &[Run], latest: &Record, accounting: Accounting) -> bool {
    if runs.iter().any(|run| run.job.allocated.gpus > 0) {
        return true;
    }
    if accounting.hides_gpus
        && (latest.script_text.is_none() || latest.partition.to_lowercase().contains("gpu"))
    {
        return true;
    }
    // Options may follow --wrap, so the whole command line counts. A share of a GPU is a generic resource too.
    let options = latest.sbatch_options();
    let in_the_script = options.iter().map(String::as_str);
    let mut words = in_the_script.chain(latest.submit_line.split(' '));
    words.any(|word| {
        ["--gres", "--gpus", "-G", "--tres-per"]
            .iter()
            .any(|option| word.starts_with(option))
    })
}

/// Such a launcher would be refused in a job with fewer CPUs.
fn launches_with_its_own_count(script: &str) -> bool {
    let names_a_count = |word: &str| {
        ["-c", "-n", "--cpus", "--ntasks"]
            .iter()
            .any(|option| word.starts_with(option))
    };
    script.replace("\\\n", " ").lines().any(|line| {
        let mut after_srun = line
            .split_whitespace()
            .skip_while(|word| !word.ends_with("srun"));
        line.contains("mpirun") || line.contains("mpiexec") || after_srun.any(names_a_count)
    })
}

/// An average below one CPU can hide a parallel phase beside an idle one.
fn allows_one_cpu(run: &Run) -> bool {
    let (Some(cpu), Some(elapsed)) = (run.job.cpu_seconds(), run.job.elapsed) else {
        return run.end != End::Completed;
    };
    let elapsed = elapsed as f64;
    if run.job.has_several_tasks() || cpu > MOST_BUSY * elapsed + ROUNDING {
        return false;
    }
    let keeps_one_busy = cpu >= LEAST_BUSY * elapsed - TIME_TO_START;
    let would_lose_nothing = cpu <= HARMLESS_PART * elapsed + HARMLESS_SECONDS;
    run.end != End::Completed || keeps_one_busy || would_lose_nothing
}
