//! A task is bound to as many CPUs as it has threads, or has asked for.

use super::case::{Case, Concern, Concerning, Fault};
use crate::workload::Launch;
use protocol::finding::text::{count, ranges};
use protocol::finding::{Finding, Id, Owner, Subject};

const THREAD_VARIABLES: [&str; 3] = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"];

/// The number of threads that a variable asks for.
pub struct Threads {
    pub variable: &'static str,
    pub count: u32,
}

/// Finds the variable that asks for the most threads. Among equals, the first of `THREAD_VARIABLES`
/// wins.
pub fn most_threads(launch: &Launch) -> Option<Threads> {
    let asked = THREAD_VARIABLES
        .into_iter()
        .filter_map(|variable| threads(launch, variable));
    asked.min_by_key(|threads| std::cmp::Reverse(threads.count))
}

fn threads(launch: &Launch, variable: &'static str) -> Option<Threads> {
    // OMP_NUM_THREADS may list a number for each level of nesting.
    let outermost = launch.env.get(variable)?.split(',').next()?;
    let count = outermost.trim().parse().ok()?;
    Some(Threads { variable, count })
}

pub fn check(case: &Case) -> Vec<Fault> {
    let fault = match &case.facts.basics.allowed_cpus {
        Ok(allowed) => judge(allowed, &case.facts.launch),
        Err(error) => Finding::unknown(Id::CpuAffinity, error).concerning(Concern::Any),
    };
    vec![fault]
}

fn judge(allowed: &[u64], launch: &Launch) -> Fault {
    let cpus = allowed.len();
    let seen = format!("{} ({})", count(cpus, "CPU"), ranges(allowed, 0));
    let keeps_its_binding = !launch.rebinds_cpus && !launch.is_shell;

    if keeps_its_binding
        && let Some(threads) = most_threads(launch)
        && threads.count as usize > cpus
    {
        return too_many_threads(launch, &threads, cpus, &seen).concerning(Concern::Threads);
    }
    if keeps_its_binding
        && let Some(asked) = launch.env.number("SLURM_CPUS_PER_TASK")
        && asked as usize > cpus
    {
        let message = format!("SLURM_CPUS_PER_TASK={asked}, but the task is bound to {seen}");
        let cause = "some Slurm releases do not pass --cpus-per-task from sbatch to srun, and --cpu-bind can narrow it";
        return Finding::warn(Id::CpuAffinity, Owner::Job, message)
            .cause(cause)
            .fix(format!("give srun --cpus-per-task={asked}"))
            .figure("cpus", cpus)
            .concerning(Concern::Work);
    }
    Finding::ok(Id::CpuAffinity, format!("may run on {seen}")).concerning(Concern::Any)
}

fn too_many_threads(launch: &Launch, threads: &Threads, cpus: usize, seen: &str) -> Finding {
    let Threads { variable, count } = *threads;
    let message = format!("{variable}={count}, but the task is bound to {seen}");
    let cause = "threads that share a CPU wait for each other, which can be many times slower than one thread";
    let fix = if launch.in_slurm() {
        format!("give srun --cpus-per-task={count}, or set {variable}={cpus}")
    } else {
        format!("set {variable}={cpus}")
    };
    Finding::warn(Id::CpuAffinity, Owner::Job, message)
        .cause(cause)
        .fix(fix)
        .about(Subject::Setting(variable.into()))
        .figure("cpus", cpus)
}
