//! The cgroup's limits on memory, CPU time and processes leave the job room.

use super::affinity::most_threads;
use super::case::{Case, Concern, Concerning, Fault};
use crate::probe::cgroup::{Cgroups, Controller};
use crate::workload::Launch;
use protocol::finding::text::{count, cpus, decimal, excerpt};
use protocol::finding::{Audience, Bytes, Finding, Id, Level, Limit, MIB, Owner};

/// This is below the needs of the smallest program.
const LEAST_HEADROOM: u64 = MIB;
/// Threads count as pids, and PyTorch with its workers and NCCL starts hundreds.
const COMFORTABLE_PIDS: u64 = 512;

pub fn check(case: &Case) -> Vec<Fault> {
    let findings = match &case.facts.basics.cgroups {
        Ok(cgroups) => limits(case, cgroups),
        Err(error) => vec![Finding::unknown(Id::MemoryHeadroom, error)],
    };
    let mut faults = Vec::new();
    for finding in findings {
        // Only a limit that is used up stops even `hostname`.
        let concern = if finding.level == Level::Warn {
            Concern::Work
        } else {
            Concern::Any
        };
        faults.push(finding.concerning(concern));
    }
    faults
}

fn limits(case: &Case, cgroups: &Cgroups) -> Vec<Finding> {
    let basics = &case.facts.basics;
    // Slurm sets no quota and no pids limit: the site does, or else a container's runtime.
    let owner = if basics.surroundings.in_container() {
        Owner::Job
    } else {
        Owner::Site
    };
    // A task has at least one CPU, even if its list cannot be read.
    let allowed_cpus = basics.allowed_cpus.as_ref().map_or(1, Vec::len).max(1);
    let verdicts = [
        (Controller::Memory, memory(cgroups)),
        (Controller::Cpu, quota(cgroups, allowed_cpus, owner)),
        (Controller::Pids, pids(cgroups, &case.facts.launch, owner)),
    ];

    let mut findings = Vec::new();
    for (controller, finding) in verdicts {
        let unreadable = cgroups
            .unreadable
            .iter()
            .find(|(which, _)| *which == controller);
        if let Some((_, error)) = unreadable {
            findings.push(Finding::unknown(finding.id, error));
        }
        // A limit that we could not read may be lower than the others, so only a problem still
        // holds.
        if unreadable.is_none() || finding.level.is_problem() {
            findings.push(finding);
        }
    }
    if cgroups.memory_on_v1 {
        let message = "memory is managed by cgroup v1, where the plugin cannot watch for OOM kills";
        let finding = Finding::warn(Id::CgroupV1, Owner::Site, message)
            .fix("admins: boot with systemd.unified_cgroup_hierarchy=1")
            .audience(Audience::ReportOnly);
        findings.push(finding);
    }
    findings
}

fn memory(cgroups: &Cgroups) -> Finding {
    let notes = memory_notes(cgroups);
    let Some((headroom, tightest)) = cgroups.headroom() else {
        return Finding::ok(Id::MemoryHeadroom, format!("no memory limit{notes}"));
    };
    let swap = match cgroups.swap_room() {
        0 => "no swap".into(),
        room => format!("with {} of swap", Bytes(room)),
    };
    let message = format!(
        "{} left of {} (memory.max of {}), {swap}{notes}",
        Bytes(headroom),
        tightest.max,
        excerpt(&tightest.cgroup)
    );

    let is_used_up = headroom < LEAST_HEADROOM;
    let is_in_the_last_tenth = matches!(tightest.max, Limit::Bytes(max) if headroom < max / 10);
    if is_used_up || is_in_the_last_tenth {
        let cause = format!(
            "{} is in use and cannot be reclaimed, including {} of files in /dev/shm or tmpfs",
            Bytes(tightest.pinned()),
            Bytes(tightest.tmpfs)
        );
        let files_take_much = tightest.tmpfs > tightest.pinned() / 4;
        let fix = if files_take_much {
            "ask for more memory, since those files count too; or remove any that the job no longer needs"
        } else {
            "ask for more memory, or wait for other steps to end"
        };
        let level = Level::fail_if(is_used_up);
        return Finding::new(Id::MemoryHeadroom, level, Owner::Job, message)
            .cause(cause)
            .fix(fix)
            .figure("free", headroom);
    }
    if cgroups.oom_kills.is_some_and(|kills| kills > 0) {
        let fix = "the kernel has already killed a process here for lack of memory; raise the limit, or use less memory";
        return Finding::warn(Id::MemoryHeadroom, Owner::Job, message)
            .fix(fix)
            .audience(Audience::ReportOnly);
    }
    Finding::ok(Id::MemoryHeadroom, message)
}

/// Returns the end of a message, with a clause for throttling and one for earlier OOM kills.
fn memory_notes(cgroups: &Cgroups) -> String {
    let mut notes = String::new();
    let lowest = cgroups.memory.iter().min_by_key(|level| level.high);
    if let Some(level) = lowest
        && level.high < cgroups.memory_limit()
    {
        notes += &format!(
            "; throttled above {} (memory.high of {})",
            level.high,
            excerpt(&level.cgroup)
        );
    }
    if let Some(kills) = cgroups.oom_kills {
        notes += &format!("; {} so far", count(kills, "OOM kill"));
    }
    notes
}

fn quota(cgroups: &Cgroups, allowed_cpus: usize, owner: Owner) -> Finding {
    let Some(quota) = cgroups.cpu_quota() else {
        return Finding::ok(Id::CpuQuota, "no CPU quota");
    };
    let seen = format!(
        "a quota of {} (cpu.max of {})",
        cpus(quota.cpus),
        excerpt(&quota.cgroup)
    );
    let so_far = format!(
        "throttled {} so far, for {} s",
        count(quota.throttled_periods, "time"),
        decimal(quota.throttled_seconds)
    );
    if quota.cpus >= allowed_cpus as f64 {
        return Finding::ok(Id::CpuQuota, format!("{seen}; {so_far}"));
    }
    Finding::warn(
        Id::CpuQuota,
        owner,
        format!(
            "{seen} will throttle a task that runs on {}",
            count(allowed_cpus, "CPU")
        ),
    )
    .cause(format!(
        "once the quota is used up, every thread stops until the next period; {so_far}"
    ))
    .fix("raise the quota (--cpus, CPUQuota=), or limit CPUs with a cpuset instead")
}

fn pids(cgroups: &Cgroups, launch: &Launch, owner: Owner) -> Finding {
    let Some(limit) = cgroups.pids_limit() else {
        return Finding::ok(Id::PidsLow, "no limit on processes and threads");
    };
    let free = limit.max.saturating_sub(limit.current);
    let message = format!(
        "room for {free} more processes and threads, of {} (pids.max of {})",
        limit.max,
        excerpt(&limit.cgroup)
    );
    let threads_of_a_task = most_threads(launch).map_or(1, |threads| threads.count);
    let threads_in_all = u64::from(launch.local_tasks) * u64::from(threads_of_a_task);
    if free >= COMFORTABLE_PIDS.max(threads_in_all) {
        return Finding::ok(Id::PidsLow, message);
    }
    Finding::new(Id::PidsLow, Level::fail_if(free == 0), owner, message)
        .cause("threads count too, and a framework with its workers and NCCL starts hundreds")
        .fix("raise the limit (--pids-limit, TasksMax=)")
        .figure("room", free)
}
