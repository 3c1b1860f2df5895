//! Words for a kill: who, which limit, what filled it, what to do, and what happens now.

use super::directories::Tmpfs;
use super::step::{MemoryRequest, Step};
use crate::finding::text::{count, excerpt, list, span};
use crate::finding::{Bytes, Finding, GIB, Id, MIB, Owner};
use crate::kernel_log::kills::Usage;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Step,
    Job,
    /// A cgroup inside the step, such as a container's.
    Inner,
    /// The site's, below what the job asked for.
    Cap,
    Ancestor,
    Node,
    Numa,
}

#[derive(Clone, Debug)]
pub struct Victim {
    pub name: String,
    pub pid: i32,
    pub held: Option<u64>,
    pub rank: Option<u32>,
    /// `None` where the kernel's pids are not ours.
    pub is_task: Option<bool>,
}

/// Whatever is `None` could not be established, and is left unsaid.
#[derive(Clone, Debug, Default)]
pub struct Details {
    pub kills: u64,
    pub victim: Option<Victim>,
    pub scope: Option<Scope>,
    pub limit: Option<u64>,
    pub usage: Option<Usage>,
    /// From the counters. Unlike process memory, files outlast the kill.
    pub tmpfs: Option<u64>,
    /// The part of the job's files that other steps wrote.
    pub leftover: u64,
    /// Rank and peak, largest first.
    pub largest: Vec<(u32, u64)>,
    pub ends_step: bool,
    pub node_memory: u64,
    /// Where the files are.
    pub holder: Option<Tmpfs>,
    /// From how much to how much, and in what time, if memory grew steadily.
    pub growth: Option<(u64, u64, Duration)>,
}

impl Details {
    pub fn files(&self) -> u64 {
        self.usage.map(|usage| usage.shmem).or(self.tmpfs).unwrap_or(0)
    }
}

fn headline(step: &Step, owner: Owner) -> Finding {
    // Slurm's own wording, which people and their scripts search for.
    Finding::fail(Id::OomKill, owner, format!("step tasks have been OOM Killed in step {}", step.origin.step))
}

pub fn kill(step: &Step, details: &Details) -> Finding {
    let is_capped = details.scope == Some(Scope::Job)
        && details.limit.is_some_and(|limit| limit < step.job_memory / 100 * 98);
    let details =
        &Details { scope: if is_capped { Some(Scope::Cap) } else { details.scope }, ..details.clone() };
    let mut report = headline(
        step,
        match details.scope {
            Some(Scope::Node) => Owner::Node,
            Some(Scope::Ancestor | Scope::Cap) => Owner::Site,
            _ => Owner::Job,
        },
    );
    report.add_figure("kills", details.kills);
    who(step, details, &mut report);
    which_limit(step, details, &mut report);
    if details.largest.len() > 1 {
        let ranks = details.largest.iter().map(|(rank, peak)| format!("{rank} ({})", Bytes(*peak)));
        report.details.push(format!("largest ranks on this node, at their peak: {}", list(ranks)));
        report.add_figure("largest_rank", details.largest[0].0);
    }
    if let Some((from, to, time)) = details.growth {
        let (from, to, time) = (Bytes(from), Bytes(to), span(time));
        report.details.push(format!(
            "memory grew steadily for the whole run, from {from} to {to} in {time}, which suggests a leak"
        ));
    }
    report.details.push(format!("fix: {}", advice(step, details)));
    first_try(details).iter().for_each(|bytes| report.add_figure("try", *bytes));
    report.details.extend(details.ends_step.then(|| ending(step)));
    report.add_figure("action", if details.ends_step { "end-step" } else { "none" });
    report
}

/// For the kills of a storm that had no report of their own.
pub fn total(step: &Step, owner: Owner, unreported: u64, total: u64) -> Finding {
    let message = format!(
        "{} in step {}, {unreported} of them not reported separately",
        count(total, "OOM kill"),
        step.origin.step
    );
    let mut report = Finding::fail(Id::OomKill, owner, message);
    report.add_figure("kills", unreported);
    report.add_figure("total", total);
    report
}

fn who(step: &Step, details: &Details, report: &mut Finding) {
    let Some(victim) = &details.victim else {
        let what =
            if details.kills > 1 { format!("{} processes", details.kills) } else { "a process".into() };
        return report
            .details
            .push(format!("killed: {what} of this step; the kernel's log does not say which"));
    };
    let place = match (victim.rank, step.origin.step.is_shell()) {
        (_, true) => Some(format!("the {} shell", step.origin.step.step_name())),
        (rank, false) => rank.map(|rank| format!("rank {rank}")),
    };
    let place = place.map_or(String::new(), |place| {
        format!(
            ", {}{place}",
            match victim.is_task {
                Some(true) => "",
                Some(false) => "a child of ",
                None => "in ",
            }
        )
    });
    let holding = victim.held.map_or(String::new(), |held| format!(", holding {}", Bytes(held)));
    let pid = if victim.is_task.is_some() { format!(" (pid {})", victim.pid) } else { String::new() };
    report.details.push(format!("killed: {}{pid}{place}{holding}", excerpt(&victim.name)));
    report.add_figure("comm", victim.name.as_str());
    report.add_figure("pid", victim.pid.unsigned_abs());
    victim.rank.iter().for_each(|rank| report.add_figure("rank", *rank));
    victim.held.iter().for_each(|held| report.add_figure("held", *held));
}

fn request(step: &Step, scope: Option<Scope>) -> Option<&MemoryRequest> {
    match scope? {
        Scope::Step => step.step_request.as_ref().or(step.job_request.as_ref()),
        Scope::Job => step.job_request.as_ref().or(step.step_request.as_ref()),
        _ => None,
    }
}

fn which_limit(step: &Step, details: &Details, report: &mut Finding) {
    let Some(scope) = details.scope else { return };
    let option = request(step, details.scope).map_or("--mem", |request| request.option);
    let (name, whose) = match scope {
        Scope::Step => ("step", format!("the step's {option}")),
        Scope::Job => ("job", format!("the job's {option}")),
        Scope::Inner => ("inner", "set on a cgroup inside the step, such as a container's".into()),
        Scope::Ancestor => ("ancestor", "which the site has set for all jobs on the node together".into()),
        Scope::Cap => (
            "cap",
            format!(
                "the site's cap (MaxRAMPercent or AllowedRAMSpace), although the job has {}",
                Bytes(step.job_memory)
            ),
        ),
        Scope::Numa => (
            "numa",
            "the job did not reach its own limit; the NUMA nodes that it is bound to ran out of memory"
                .into(),
        ),
        Scope::Node => ("node", "the job did not reach its own limit; the node ran out of memory".into()),
    };
    report.add_figure("scope", name);
    details.limit.iter().for_each(|limit| report.add_figure("limit", *limit));
    let mut line = format!(
        "limit: {}{whose}",
        details.limit.map_or(String::new(), |limit| format!("{}, ", Bytes(limit)))
    );

    let files = &*format!("files in {}", place_of_files(details));
    let mut parts = match details.usage {
        Some(Usage { anon, file, shmem, kernel }) => vec![
            ("anon", anon, "process memory"),
            ("shmem", shmem, files),
            ("cache", file.saturating_sub(shmem), "file cache"),
            ("kernel", kernel, "kernel memory"),
        ],
        None => details.tmpfs.map(|shmem| ("shmem", shmem, files)).into_iter().collect(),
    };
    parts.iter().for_each(|(key, bytes, _)| report.add_figure(key, *bytes));
    parts.retain(|(_, bytes, _)| is_notable(*bytes, details));
    if !parts.is_empty() {
        let parts = parts.iter().map(|(_, bytes, what)| format!("{} {what}", Bytes(*bytes)));
        line += &format!(
            "; in use{}: {}",
            if details.usage.is_some() { "" } else { ", among other things" },
            list(parts)
        );
    }
    report.details.push(line);
    if is_notable(details.leftover, details) {
        report.details.push(format!(
            "of those files, {} come from earlier or other steps of the job",
            Bytes(details.leftover)
        ));
        report.add_figure("leftover", details.leftover);
    }
}

fn is_notable(bytes: u64, details: &Details) -> bool {
    bytes >= MIB.max(details.limit.unwrap_or(0) / 20)
}

fn place_of_files(details: &Details) -> &'static str {
    match details.holder {
        Some(Tmpfs::Shm) => "/dev/shm",
        Some(Tmpfs::Tmp) => "/tmp (a tmpfs)",
        Some(Tmpfs::Tmpdir) => "TMPDIR (a tmpfs)",
        None => "a tmpfs, or shared memory",
    }
}

/// A larger limit, for the whole node. What the job wanted cannot be known, only that this was too little.
fn first_try(details: &Details) -> Option<u64> {
    let limit = details.limit.filter(|_| matches!(details.scope, Some(Scope::Step | Scope::Job)))?;
    // Sites keep some of a node's memory from jobs.
    let most = details.node_memory / 5 * 4;
    let more = (limit + if limit < 64 * GIB { limit } else { limit / 2 }).min(most);
    Some(if more >= 4 * GIB { more / GIB * GIB } else { more / MIB * MIB }).filter(|more| *more > limit)
}

fn ask_for_more(step: &Step, details: &Details) -> String {
    let Some(limit) = details.limit else { return "ask for more memory".into() };
    let (option, now) =
        request(step, details.scope).map_or(("--mem", limit), |request| (request.option, request.bytes));
    let Some(more) = first_try(details) else {
        return "spread the work over more nodes or larger ones, since the limit is already close to this node's total memory".into();
    };
    let scaled = (u128::from(now) * u128::from(more) / u128::from(limit)) as u64 / MIB * MIB;
    let whose = match details.scope {
        Some(Scope::Step) if step.step_request.is_some() && more > step.job_memory => {
            " for the step and for its job"
        }
        Some(Scope::Step) if step.step_request.is_some() => " for the step",
        _ => "",
    };
    format!(
        "ask for more than {option}={}{whose} (first try: {option}={})",
        Bytes(now).slurm_syntax(),
        Bytes(scaled).slurm_syntax()
    )
}

fn advice(step: &Step, details: &Details) -> String {
    let (more, place) = (ask_for_more(step, details), place_of_files(details));
    let is_large = |bytes: u64| details.limit.is_some_and(|limit| bytes >= limit / 4);
    let remove = match details.holder {
        Some(Tmpfs::Tmp | Tmpfs::Tmpdir) => "remove them, set TMPDIR to a directory on a disk",
        _ => "remove them",
    };
    match details.scope {
        Some(Scope::Node) => "the job stayed within its own limits; run it again, and tell the admins (MemSpecLimit reserves memory for the system)".into(),
        Some(Scope::Ancestor) => "the job stayed within its own limits; run it again, and tell the admins".into(),
        Some(Scope::Numa) => "let the job use all NUMA nodes: leave out numactl's --membind or srun's --mem-bind, or use --preferred".into(),
        Some(Scope::Cap) => "use less memory on each node, or ask the admins about the cap; a larger request may not raise it".into(),
        Some(Scope::Inner) => "raise the container's own memory limit".into(),
        _ if is_large(details.leftover) => format!("files that a step leaves in {place} count against the job until they are removed; {remove}, or {more}"),
        _ if is_large(details.files()) => format!("files in {place} count against the memory limit; {remove}, or {more}"),
        _ if details.usage.is_some_and(|usage| is_large(usage.kernel)) => format!("the kernel holds memory for the job's threads, sockets and page tables; use fewer of them, or {more}"),
        _ => format!("use less memory, or {more}"),
    }
}

fn ending(step: &Step) -> String {
    match step.nodes {
        _ if step.is_later_job_component => {
            "ending this component (--oom-kill-step); the job's other components keep running and may hang"
                .into()
        }
        1 => "ending the step (--oom-kill-step)".into(),
        2 => "ending the step on both nodes (--oom-kill-step)".into(),
        nodes => format!("ending the step on all {nodes} nodes (--oom-kill-step)"),
    }
}

/// What to say if the step turns out to survive.
pub fn outlook(step: &Step, details: &Details) -> Option<String> {
    let id = step.origin.step;
    (!details.ends_step).then(|| match id.is_shell() {
        true => format!("after that kill, the shell of job {} keeps running, and what it started may hang; --oom-kill-step would end it", id.job),
        false => format!("after that kill, step {id} keeps running and may hang; --oom-kill-step would end it"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::GIB;
    use crate::policy::{Options, Policy, Site};

    fn step(job_request: Option<MemoryRequest>) -> Step {
        Step { job_request, ..Step::made_up(16, Policy::resolve(&Site::default(), &Options::default())) }
    }

    #[test]
    fn a_full_report_reads_in_four_lines() {
        let details = Details {
            kills: 1,
            victim: Some(Victim {
                name: "python3".into(),
                pid: 81724,
                held: Some(11 * GIB),
                rank: Some(5),
                is_task: Some(false),
            }),
            scope: Some(Scope::Step),
            limit: Some(64 * GIB),
            usage: Some(Usage { anon: 23 * GIB, file: 41 * GIB, shmem: 41 * GIB, kernel: MIB }),
            ends_step: true,
            node_memory: 1024 * GIB,
            holder: Some(Tmpfs::Shm),
            ..Details::default()
        };
        assert_eq!(
            kill(&step(None), &details).details,
            [
                "killed: python3 (pid 81724), a child of rank 5, holding 11 GiB",
                "limit: 64 GiB, the step's --mem; in use: 23 GiB process memory, 41 GiB files in /dev/shm",
                "fix: files in /dev/shm count against the memory limit; remove them, or ask for more than --mem=64G (first try: --mem=96G)",
                "ending the step on all 16 nodes (--oom-kill-step)",
            ]
        );
    }

    #[test]
    fn the_advice_uses_the_option_that_the_user_used() {
        let details = Details {
            kills: 1,
            scope: Some(Scope::Job),
            limit: Some(64 * GIB),
            node_memory: 100 * GIB,
            ..Details::default()
        };
        let report = kill(&step(Some(MemoryRequest { option: "--mem-per-gpu", bytes: 8 * GIB })), &details);
        assert!(
            report.details.contains(
                &"fix: use less memory, or ask for more than --mem-per-gpu=8G (first try: --mem-per-gpu=10G)"
                    .into()
            )
        );
    }

    #[test]
    fn an_inherited_variable_does_not_explain_the_limit() {
        let option = |mib: u64, stated: [u64; 3]| {
            MemoryRequest::explaining(mib, stated, None).map(|request| (request.option, request.bytes))
        };
        assert_eq!(option(40, [0, 20, 40]), Some(("--mem", 40)));
        assert_eq!(option(1200, [0, 600, 40]), Some(("--mem-per-cpu", 600)));
        assert_eq!(option(2600, [0, 600, 0]), Some(("--mem", 2600)));
        assert_eq!(option(0, [0, 0, 0]), None);
    }

    #[test]
    fn sruns_own_option_explains_the_limit_only_if_no_variable_is_set() {
        let of_step = MemoryRequest { option: "--mem-per-cpu", bytes: 100 };
        let option = |stated| MemoryRequest::explaining(200, stated, Some(&of_step)).unwrap().option;
        assert_eq!(option([0, 0, 0]), "--mem-per-cpu");
        assert_eq!(option([0, 0, 200]), "--mem");
    }

    #[test]
    fn no_larger_request_is_advised_where_none_would_help() {
        let fix = |scope, node_memory| {
            let details = Details {
                kills: 1,
                scope: Some(scope),
                limit: Some(64 * GIB),
                node_memory,
                ..Details::default()
            };
            kill(&step(None), &details).details.concat()
        };
        assert!(fix(Scope::Job, 70 * GIB).contains("more nodes"));
        assert!(
            fix(Scope::Numa, 999 * GIB).contains("--membind")
                && !fix(Scope::Numa, 999 * GIB).contains("run it again")
        );
    }

    #[test]
    fn a_node_that_runs_out_is_not_the_jobs_fault() {
        let report = kill(&step(None), &Details { kills: 1, scope: Some(Scope::Node), ..Details::default() });
        assert_eq!(report.owner, Owner::Node);
        assert!(!report.details.concat().contains("ask for more"));
    }
}
