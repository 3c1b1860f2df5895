//! Memory, CPU and process limits, and the CPUs that a task is bound to.

use super::case::{Case, Concern, Concerning, Fault};
use crate::probe::cgroup::{Cgroups, Controller};
use crate::workload::Launch;
use protocol::finding::text::{count, cpus, decimal, excerpt, ranges};
use protocol::finding::{Audience, Bytes, Finding, Id, Level, Limit, MIB, Owner, Subject};

const THREAD_VARIABLES: [&str; 3] = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"];
/// This is below the needs of the smallest program.
const LEAST_HEADROOM: u64 = MIB;
/// Threads count as pids, and PyTorch with its workers and NCCL starts hundreds.
const COMFORTABLE_PIDS: u64 = 512;

pub fn check(case: &Case) -> Vec<Fault> {
    let basics = &case.facts.basics;
    let affinity = match &basics.allowed_cpus {
        Ok(allowed) => affinity(allowed, &case.facts.launch),
        Err(error) => Finding::unknown(Id::CpuAffinity, error).concerning(Concern::Any),
    };
    let limits = match &basics.cgroups {
        Ok(cgroups) => limits(case, cgroups),
        Err(error) => vec![Finding::unknown(Id::MemoryHeadroom, error)],
    };
    // Only a limit that is used up stops even `hostname`.
    let concern = |finding: &Finding| {
        if finding.level == Level::Warn {
            Concern::Work
        } else {
            Concern::Any
        }
    };
    limits
        .into_iter()
        .map(|finding| (concern(&finding), finding))
        .map(|(concern, finding)| finding.concerning(concern))
        .chain([affinity])
        .collect()
}

fn limits(case: &Case, cgroups: &Cgroups) -> Vec<Finding> {
    let (basics, launch, mut findings) = (&case.facts.basics, &case.facts.launch, Vec::new());
    // Slurm sets no quota and no pids limit: the site does, or else a container's runtime.
    let owner = if basics.surroundings.in_container() {
        Owner::Job
    } else {
        Owner::Site
    };
    let allowed = basics.allowed_cpus.as_ref().map_or(0, Vec::len);
    for (controller, finding) in [
        (Controller::Memory, memory(cgroups)),
        (Controller::Cpu, quota(cgroups, allowed, owner)),
        (Controller::Pids, pids(cgroups, launch, owner)),
    ] {
        let unreadable = cgroups
            .unreadable
            .iter()
            .find(|(which, _)| *which == controller);
        findings.extend(unreadable.map(|(_, error)| Finding::unknown(finding.id, error)));
        findings.extend((unreadable.is_none() || finding.level.is_problem()).then_some(finding));
    }
    if cgroups.memory_on_v1 {
        findings.push(
            Finding::warn(
                Id::CgroupV1,
                Owner::Site,
                "memory is managed by cgroup v1, where the plugin cannot watch for OOM kills",
            )
            .fix("admins: boot with systemd.unified_cgroup_hierarchy=1")
            .audience(Audience::ReportOnly),
        );
    }
    findings
}

fn memory(cgroups: &Cgroups) -> Finding {
    let mut notes = String::new();
    if let Some(level) = cgroups
        .memory
        .iter()
        .filter(|level| level.high < cgroups.memory_limit())
        .min_by_key(|level| level.high)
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
    let Some((headroom, level)) = cgroups.headroom() else {
        return Finding::ok(Id::MemoryHeadroom, format!("no memory limit{notes}"));
    };
    let swap = match cgroups.swap_room() {
        0 => "no swap".into(),
        room => format!("with {} of swap", Bytes(room)),
    };
    let message = format!(
        "{} left of {} (memory.max of {}), {swap}{notes}",
        Bytes(headroom),
        level.max,
        excerpt(&level.cgroup)
    );
    let severity = match level.max {
        _ if headroom < LEAST_HEADROOM => Level::Fail,
        Limit::Bytes(max) if headroom < max / 10 => Level::Warn,
        _ if cgroups.oom_kills > Some(0) => {
            return Finding::warn(Id::MemoryHeadroom, Owner::Job, message)
                .fix("the kernel has already killed a process here for lack of memory; raise the limit, or use less memory")
                .audience(Audience::ReportOnly);
        }
        _ => return Finding::ok(Id::MemoryHeadroom, message),
    };
    Finding::new(Id::MemoryHeadroom, severity, Owner::Job, message)
        .cause(format!(
            "{} is in use and cannot be reclaimed, including {} of files in /dev/shm or tmpfs",
            Bytes(level.pinned()),
            Bytes(level.tmpfs)
        ))
        .fix(if level.tmpfs > level.pinned() / 4 {
            "ask for more memory, since those files count too; or remove any that the job no longer needs"
        } else {
            "ask for more memory, or wait for other steps to end"
        })
        .figure("free", headroom)
}

fn quota(cgroups: &Cgroups, allowed: usize, owner: Owner) -> Finding {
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
    if quota.cpus >= allowed.max(1) as f64 {
        return Finding::ok(Id::CpuQuota, format!("{seen}; {so_far}"));
    }
    Finding::warn(
        Id::CpuQuota,
        owner,
        format!(
            "{seen} will throttle a task that runs on {}",
            count(allowed.max(1), "CPU")
        ),
    )
    .cause(format!(
        "once the quota is used up, every thread stops until the next period; {so_far}"
    ))
    .fix("raise the quota (--cpus, CPUQuota=), or limit CPUs with a cpuset instead")
}

fn threads(launch: &Launch) -> Option<(&'static str, u32)> {
    // OMP_NUM_THREADS may list a number for each level of nesting.
    let first = |name| launch.env.get(name)?.split(',').next()?.trim().parse().ok();
    THREAD_VARIABLES
        .into_iter()
        .rev()
        .filter_map(|name| Some((name, first(name)?)))
        .max_by_key(|(_, threads)| *threads)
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
    let tasks = u64::from(launch.local_tasks);
    let level = match free {
        0 => Level::Fail,
        _ if free
            < COMFORTABLE_PIDS
                .max(tasks * u64::from(threads(launch).map_or(1, |(_, threads)| threads))) =>
        {
            Level::Warn
        }
        _ => return Finding::ok(Id::PidsLow, message),
    };
    Finding::new(Id::PidsLow, level, owner, message)
        .cause("threads count too, and a framework with its workers and NCCL starts hundreds")
        .fix("raise the limit (--pids-limit, TasksMax=)")
        .figure("room", free)
}

fn affinity(allowed: &[u64], launch: &Launch) -> Fault {
    let seen = format!("{} ({})", count(allowed.len(), "CPU"), ranges(allowed, 0));
    let exceeds =
        |wanted: u32| wanted as usize > allowed.len() && !launch.rebinds_cpus && !launch.is_shell;
    if let Some((name, threads)) = threads(launch).filter(|(_, threads)| exceeds(*threads)) {
        let more = if launch.in_slurm() {
            format!("give srun --cpus-per-task={threads}, or ")
        } else {
            String::new()
        };
        return Finding::warn(
            Id::CpuAffinity,
            Owner::Job,
            format!("{name}={threads}, but the task is bound to {seen}"),
        )
        .cause("threads that share a CPU wait for each other, which can be many times slower than one thread")
        .fix(format!("{more}set {name}={}", allowed.len()))
        .about(Subject::Setting(name.into()))
        .figure("cpus", allowed.len())
        .concerning(Concern::Threads);
    }
    match launch.env.number("SLURM_CPUS_PER_TASK").filter(|asked| exceeds(*asked)) {
        Some(asked) => Finding::warn(Id::CpuAffinity, Owner::Job, format!("SLURM_CPUS_PER_TASK={asked}, but the task is bound to {seen}"))
            .cause("some Slurm releases do not pass --cpus-per-task from sbatch to srun, and --cpu-bind can narrow it")
            .fix(format!("give srun --cpus-per-task={asked}"))
            .figure("cpus", allowed.len())
            .concerning(Concern::Work),
        None => Finding::ok(Id::CpuAffinity, format!("may run on {seen}")).concerning(Concern::Any),
    }
}
