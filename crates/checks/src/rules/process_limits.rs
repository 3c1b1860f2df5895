//! `ulimit -v`, `-d` and `-t`, which stop a program long before the job's own limits do.

use super::case::{Case, Concern, Fault};
use crate::probe::memlock::Memlock;
use crate::workload::Launch;
use crate::workload::options::is_in;
use crate::workload::shell::HARMLESS;
use protocol::finding::text::span;
use protocol::finding::{Bytes, Finding, Id, Owner};
use std::time::Duration;

/// Slurm has no shorter time limit. Before 23.02 a job's variables do not tell its own.
const SHORTEST_JOB: u64 = 60;

/// One of a process's resource limits.
struct Ulimit {
    /// This is the option of `ulimit` that sets the limit.
    letter: char,
    /// This is `None` if the limit was not read.
    value: Option<Memlock>,
}

pub fn check(case: &Case) -> Vec<Fault> {
    let workload = &case.facts.workload;
    if workload.is_plain() && is_in(HARMLESS, &workload.name) && !case.policy.is_asked {
        return Vec::new();
    }
    let limits = &case.facts.process_limits;
    let address_space = Ulimit {
        letter: 'v',
        value: limits.address_space,
    };
    let data = Ulimit {
        letter: 'd',
        value: limits.data,
    };
    let cpu_time = Ulimit {
        letter: 't',
        value: limits.cpu_time,
    };

    let mut findings = Vec::new();
    findings
        .extend(too_little_memory(case, &address_space).or_else(|| too_little_memory(case, &data)));
    findings.extend(too_little_time(case, &cpu_time));
    Concern::Any.for_all(findings)
}

/// Returns the limit that the program will get.
/// Returns `None` for a limit that the job's script has set, since that is what its author wants.
fn unintended(launch: &Launch, ulimit: &Ulimit) -> Option<Memlock> {
    let limit = ulimit.value?;
    // What srun copies from a batch script was either set there, or has been judged with that
    // script.
    let is_from_a_batch_script =
        limit.propagated && !launch.is_shell && launch.env.get("ENVIRONMENT") == Some("BATCH");
    if launch.ulimits.contains(&ulimit.letter) || is_from_a_batch_script {
        return None;
    }
    Some(limit)
}

/// Makes a warning that says whose the limit is, and how to raise it to `enough`.
fn blame(
    launch: &Launch,
    limit: Memlock,
    enough: u64,
    letter: char,
    id: Id,
    message: String,
) -> Finding {
    // A job can raise its limit only as far as the hard one, wherever the soft one came from.
    if limit.hard.bytes().is_some_and(|hard| hard < enough) {
        return Finding::warn(id, Owner::Site, message)
            .fix("admins: raise that limit for slurmd, and restart it");
    }
    if limit.propagated {
        let command = if launch.is_shell { "sbatch" } else { "srun" };
        return Finding::warn(id, Owner::Job, message)
            .cause(format!(
                "{command} copied the limit from the shell that ran it"
            ))
            .fix(format!("add --propagate=NONE to {command}"));
    }
    Finding::warn(id, Owner::Job, message)
        .fix(format!("run `ulimit -{letter} hard` before the program"))
}

fn too_little_memory(case: &Case, ulimit: &Ulimit) -> Option<Finding> {
    let launch = &case.facts.launch;
    let letter = ulimit.letter;
    let limit = unintended(launch, ulimit)?;
    let bytes = limit.soft.bytes()?;
    let cgroups = case.facts.basics.cgroups.as_ref().ok()?;
    // The limit is for each process, and the memory is for all tasks together.
    let share = cgroups.memory_limit().bytes()? / u64::from(tasks_on_this_node(launch).max(1));
    // More than three quarters of the share is enough.
    let enough = share / 4 * 3 + 1;
    if bytes >= enough {
        return None;
    }
    let message = format!(
        "`ulimit -{letter}` lets a process have only {}, although the job has {} for each task",
        Bytes(bytes),
        Bytes(share)
    );
    Some(blame(launch, limit, enough, letter, Id::AddressSpaceLow, message).figure("value", bytes))
}

fn tasks_on_this_node(launch: &Launch) -> u32 {
    // Without -n, Slurm plans a task for each CPU that the job happens to get.
    let has_asked_for_tasks = launch.is_shell && launch.env.has("SLURM_NTASKS");
    if has_asked_for_tasks && let Some(planned) = planned_tasks(launch) {
        return planned;
    }
    launch.local_tasks
}

/// Reads the first number of a list such as `4(x2),3`.
fn planned_tasks(launch: &Launch) -> Option<u32> {
    let list = launch.env.get("SLURM_TASKS_PER_NODE")?;
    list.split([',', '(']).next()?.parse().ok()
}

fn too_little_time(case: &Case, ulimit: &Ulimit) -> Option<Finding> {
    let launch = &case.facts.launch;
    let limit = unintended(launch, ulimit)?;
    let seconds = limit.soft.bytes()?;
    let enough = time_limit(launch).unwrap_or(SHORTEST_JOB);
    if !launch.in_slurm() || seconds >= enough {
        return None;
    }
    let message = format!(
        "`ulimit -t` kills a process after {} of CPU time, before the job's time limit",
        span(Duration::from_secs(seconds))
    );
    let finding = blame(
        launch,
        limit,
        enough,
        ulimit.letter,
        Id::CpuTimeLow,
        message,
    );
    Some(finding.figure("seconds", seconds))
}

/// The job's time limit, in seconds.
fn time_limit(launch: &Launch) -> Option<u64> {
    let start = launch.env.number("SLURM_JOB_START_TIME")?;
    let end = launch.env.number("SLURM_JOB_END_TIME")?;
    Some(end.saturating_sub(start).into())
}
