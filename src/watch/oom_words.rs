//! Words for a kill: who, which limit, what filled it, what to do, and what happens now.

use super::step::{MemoryRequest, Step};
use crate::finding::text::{count, excerpt, list};
use crate::finding::{Bytes, Finding, Id, MIB, Owner};
use crate::kernel_log::kills::Usage;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Step,
    Job,
    /// A cgroup inside the step, such as a container's.
    Inner,
    Ancestor,
    Node,
}

#[derive(Clone, Debug)]
pub struct Victim {
    pub name: String,
    pub pid: i32,
    pub held: Option<u64>,
    pub rank: Option<u32>,
    pub is_task: bool,
}

/// Whatever is `None` could not be established, and is left unsaid.
#[derive(Clone, Debug, Default)]
pub struct Account {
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
}

fn headline(step: &Step, owner: Owner) -> Finding {
    // Slurm's own wording, which people and their scripts search for.
    Finding::fail(Id::OomKill, owner, format!("step tasks have been OOM Killed in step {}", step.origin.step))
}

pub fn kill(step: &Step, account: &Account) -> Finding {
    let mut report = headline(
        step,
        match account.scope {
            Some(Scope::Node) => Owner::Node,
            Some(Scope::Ancestor) => Owner::Site,
            _ => Owner::Job,
        },
    );
    report.add_figure("kills", account.kills);
    who(step, account, &mut report);
    which_limit(step, account, &mut report);
    if account.largest.len() > 1 {
        let ranks = account.largest.iter().map(|(rank, peak)| format!("{rank} ({})", Bytes(*peak)));
        report.details.push(format!("largest ranks on this node, at their peak: {}", list(ranks)));
        report.add_figure("largest_rank", account.largest[0].0);
    }
    report.details.push(format!("fix: {}", advice(step, account)));
    let (action, words) = outlook(step, account);
    report.details.push(words);
    report.add_figure("action", action);
    report
}

/// For the kills of a storm that had no report of their own.
pub fn total(step: &Step, unreported: u64, total: u64) -> Finding {
    let message = format!(
        "{} in step {}, {unreported} of them not reported above",
        count(total, "OOM kill"),
        step.origin.step
    );
    let mut report = Finding::fail(Id::OomKill, Owner::Job, message);
    report.add_figure("kills", unreported);
    report.add_figure("total", total);
    report
}

fn who(step: &Step, account: &Account, report: &mut Finding) {
    let Some(victim) = &account.victim else {
        let what =
            if account.kills > 1 { format!("{} processes", account.kills) } else { "a process".into() };
        return report
            .details
            .push(format!("killed: {what} of this step; the kernel's log does not say which"));
    };
    let place = match (victim.rank, step.origin.step.is_shell()) {
        (_, true) => Some(format!("the {} shell", step.origin.step.step_name())),
        (rank, false) => rank.map(|rank| format!("rank {rank}")),
    };
    let place = place.map_or(String::new(), |place| {
        format!(", {}{place}", if victim.is_task { "" } else { "a child of " })
    });
    let holding = victim.held.map_or(String::new(), |held| format!(", holding {}", Bytes(held)));
    report.details.push(format!("killed: {} (pid {}){place}{holding}", excerpt(&victim.name), victim.pid));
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

fn which_limit(step: &Step, account: &Account, report: &mut Finding) {
    let Some(scope) = account.scope else { return };
    let option = request(step, account.scope).map_or("--mem", |request| request.option);
    let (name, whose) = match scope {
        Scope::Step => ("step", format!("the step's {option}")),
        Scope::Job => ("job", format!("the job's {option}")),
        Scope::Inner => ("inner", "that of a cgroup inside the step, such as a container's".into()),
        Scope::Ancestor => ("ancestor", "one that the site has set for all jobs on the node together".into()),
        Scope::Node => ("node", "none of the job's; the node ran out of memory".into()),
    };
    report.add_figure("scope", name);
    account.limit.iter().for_each(|limit| report.add_figure("limit", *limit));
    let mut line = format!(
        "limit: {}{whose}",
        account.limit.map_or(String::new(), |limit| format!("{}, ", Bytes(limit)))
    );

    let mut parts = match account.usage {
        Some(Usage { anon, file, shmem, kernel }) => vec![
            ("anon", anon, "process memory"),
            ("shmem", shmem, "/dev/shm and tmpfs files"),
            ("cache", file.saturating_sub(shmem), "file cache"),
            ("kernel", kernel, "kernel memory"),
        ],
        None => account.tmpfs.map(|shmem| ("shmem", shmem, "/dev/shm and tmpfs files")).into_iter().collect(),
    };
    parts.iter().for_each(|(key, bytes, _)| report.add_figure(key, *bytes));
    parts.retain(|(_, bytes, _)| is_notable(*bytes, account));
    if !parts.is_empty() {
        let parts = parts.iter().map(|(_, bytes, what)| format!("{} {what}", Bytes(*bytes)));
        line += &format!(
            "; in use{}: {}",
            if account.usage.is_some() { "" } else { ", among other things" },
            list(parts)
        );
    }
    report.details.push(line);
    if is_notable(account.leftover, account) {
        report.details.push(format!(
            "of those files, {} come from earlier or other steps of the job",
            Bytes(account.leftover)
        ));
        report.add_figure("leftover", account.leftover);
    }
}

fn is_notable(bytes: u64, account: &Account) -> bool {
    bytes >= MIB.max(account.limit.unwrap_or(0) / 20)
}

fn advice(step: &Step, account: &Account) -> String {
    // What the job wanted cannot be known, only that this was too little.
    let more = match (request(step, account.scope), account.limit) {
        (Some(request), _) => {
            format!("ask for more than {}={}", request.option, Bytes(request.bytes).slurm_syntax())
        }
        (None, Some(limit)) => format!("ask for more than --mem={}", Bytes(limit).slurm_syntax()),
        (None, None) => "ask for more memory".into(),
    };
    let more = match account.scope {
        Some(Scope::Step) if step.step_request.is_some() => format!("{more} for the step"),
        _ => more,
    };
    let is_large = |bytes: u64| account.limit.is_some_and(|limit| bytes >= limit / 4);
    let tmpfs = account.usage.map(|usage| usage.shmem).or(account.tmpfs).unwrap_or(0);
    match account.scope {
        Some(Scope::Node) => "the job stayed within its own limits; run it again, and tell the admins (MemSpecLimit keeps room for the system)".into(),
        Some(Scope::Ancestor) => "the job stayed within its own limits; run it again, and tell the admins".into(),
        Some(Scope::Inner) => "raise the container's own memory limit".into(),
        _ if is_large(account.leftover) => format!("files that a step leaves in /dev/shm count against the job until they are removed; remove them, or {more}"),
        _ if is_large(tmpfs) => format!("files in /dev/shm count against the memory limit; remove them, or {more}"),
        _ if account.usage.is_some_and(|usage| is_large(usage.kernel)) => format!("the kernel holds memory for the job's threads, sockets and page tables; use fewer, or {more}"),
        _ => format!("use less memory, or {more}"),
    }
}

fn outlook(step: &Step, account: &Account) -> (&'static str, String) {
    let was_the_task = account.victim.as_ref().is_some_and(|victim| victim.is_task);
    match (account.ends_step, step.nodes) {
        (true, _) if step.is_later_job_component => (
            "end-step",
            "ending this component (--oom-kill-step); the job's others run on and may hang".into(),
        ),
        (true, 1) => ("end-step", "ending the step (--oom-kill-step)".into()),
        (true, 2) => ("end-step", "ending the step on both nodes (--oom-kill-step)".into()),
        (true, nodes) => ("end-step", format!("ending the step on all {nodes} nodes (--oom-kill-step)")),
        _ if was_the_task && step.tasks == 1 => ("none", "that was the step's only task".into()),
        _ if step.origin.step.is_shell() => {
            ("none", "the shell goes on, and what it started may hang; --oom-kill-step would end it".into())
        }
        _ => ("none", "the step runs on and may hang; --oom-kill-step would end it".into()),
    }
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
    fn a_full_account_reads_in_four_lines() {
        let account = Account {
            kills: 1,
            victim: Some(Victim {
                name: "python3".into(),
                pid: 81724,
                held: Some(11 * GIB),
                rank: Some(5),
                is_task: false,
            }),
            scope: Some(Scope::Step),
            limit: Some(64 * GIB),
            usage: Some(Usage { anon: 23 * GIB, file: 41 * GIB, shmem: 41 * GIB, kernel: MIB }),
            ends_step: true,
            ..Account::default()
        };
        assert_eq!(
            kill(&step(None), &account).details,
            [
                "killed: python3 (pid 81724), a child of rank 5, holding 11 GiB",
                "limit: 64 GiB, the step's --mem; in use: 23 GiB process memory, 41 GiB /dev/shm and tmpfs files",
                "fix: files in /dev/shm count against the memory limit; remove them, or ask for more than --mem=64G",
                "ending the step on all 16 nodes (--oom-kill-step)",
            ]
        );
    }

    #[test]
    fn the_advice_uses_the_option_that_the_user_used() {
        let account =
            Account { kills: 1, scope: Some(Scope::Job), limit: Some(64 * GIB), ..Account::default() };
        let report = kill(&step(Some(MemoryRequest { option: "--mem-per-gpu", bytes: 8 * GIB })), &account);
        assert!(
            report.details.contains(&"fix: use less memory, or ask for more than --mem-per-gpu=8G".into())
        );
    }

    #[test]
    fn a_node_that_runs_out_is_not_the_jobs_fault() {
        let report = kill(&step(None), &Account { kills: 1, scope: Some(Scope::Node), ..Account::default() });
        assert_eq!(report.owner, Owner::Node);
        assert!(!report.details.concat().contains("ask for more"));
    }
}
