//! `ulimit -v`, `-d` and `-t`, which stop a program long before the job's own limits do.

use super::case::{Case, Concern, Concerning, Fault};
use crate::workload::options::is_in;
use crate::workload::shell::HARMLESS;
use protocol::finding::text::span;
use protocol::finding::{Bytes, Finding, Id, Owner};
use std::time::Duration;

/// Slurm has no shorter time limit. Before 23.02 a job's variables do not tell its own.
const SHORTEST_JOB: u64 = 60;

pub fn check(case: &Case) -> Vec<Fault> {
    let workload = &case.facts.workload;
    if workload.is_plain() && is_in(HARMLESS, &workload.name) && !case.policy.is_asked {
        return Vec::new();
    }
    let memory = address_space(case, 0, 'v').or_else(|| address_space(case, 1, 'd'));
    memory
        .into_iter()
        .chain(cpu_time(case))
        .map(|finding| finding.concerning(Concern::Any))
        .collect()
}

/// The limit that the program will get, and a finding without words that says whose it is.
/// Returns `None` for a limit that the job's script has set, since that is what its author wants.
fn limit(case: &Case, place: usize, letter: char, id: Id) -> Option<(u64, Finding)> {
    let launch = &case.facts.launch;
    let limit = case.facts.process_limits[place]?;
    // What srun copies from a batch script was either set there, or has been judged with that script.
    let is_from_a_batch_script =
        limit.propagated && !launch.is_shell && launch.env.get("ENVIRONMENT") == Some("BATCH");
    if launch.ulimits.contains(&letter) || is_from_a_batch_script {
        return None;
    }
    let finding = Finding::warn(id, Owner::Job, "");
    let finding = if limit.propagated {
        let command = if launch.is_shell { "sbatch" } else { "srun" };
        finding
            .cause(format!(
                "{command} copied the limit from the shell that ran it"
            ))
            .fix(format!("add --propagate=NONE to {command}"))
    } else if limit.hard > limit.soft {
        finding.fix(format!("run `ulimit -{letter} hard` before the program"))
    } else {
        Finding {
            owner: Owner::Site,
            ..finding.fix("admins: raise that limit for slurmd, and restart it")
        }
    };
    Some((limit.soft.bytes()?, finding))
}

fn address_space(case: &Case, place: usize, letter: char) -> Option<Finding> {
    let (bytes, finding) = limit(case, place, letter, Id::AddressSpaceLow)?;
    let launch = &case.facts.launch;
    // The limit is for each process, and the memory is for all tasks together.
    let planned = launch
        .env
        .get("SLURM_TASKS_PER_NODE")
        .and_then(|list| list.split([',', '(']).next()?.parse().ok());
    // Without -n, Slurm plans a task for each CPU that the job happens to get.
    let has_asked_for_tasks = launch.is_shell && launch.env.has("SLURM_NTASKS");
    let tasks = planned
        .filter(|_| has_asked_for_tasks)
        .unwrap_or(launch.local_tasks)
        .max(1);
    let share = case
        .facts
        .basics
        .cgroups
        .as_ref()
        .ok()?
        .memory_limit()
        .bytes()?
        / u64::from(tasks);
    let message = format!(
        "`ulimit -{letter}` lets a process have only {}, although the job has {} for each task",
        Bytes(bytes),
        Bytes(share)
    );
    (bytes <= share / 4 * 3).then(|| Finding { message, ..finding }.figure("value", bytes))
}

fn cpu_time(case: &Case) -> Option<Finding> {
    let (seconds, finding) = limit(case, 2, 't', Id::CpuTimeLow)?;
    let env = &case.facts.launch.env;
    let allowed = env
        .number("SLURM_JOB_END_TIME")
        .zip(env.number("SLURM_JOB_START_TIME"));
    let allowed = allowed.map_or(SHORTEST_JOB, |(end, start)| {
        end.saturating_sub(start).into()
    });
    let message = format!(
        "`ulimit -t` kills a process after {} of CPU time, before the job's time limit",
        span(Duration::from_secs(seconds))
    );
    (seconds < allowed && case.facts.launch.in_slurm())
        .then(|| Finding { message, ..finding }.figure("seconds", seconds))
}
