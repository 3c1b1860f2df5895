//! Words for a kill: who, which limit, what filled it, what to do, and what happens now.

use super::advice;
use super::kill::{Details, Scope, Tmpfs};
use crate::facts::Step;
use crate::kernel_log::kills::{Holder, Usage};
use crate::prelude::*;
use protocol::finding::text::{count, excerpt, list, span};
use protocol::finding::{Bytes, Finding, Id, MIB, Owner};

const THE_DEFAULT: &str = "the site's default, since the job named no memory";

/// Whether a report ends with a fix.
#[derive(Clone, Copy, PartialEq)]
pub enum Advice {
    Given,
    /// A requeue may make it needless. If there is none, the fix follows the line that says so.
    Withheld,
}

pub fn kill(step: &Step, details: &Details, advice: Advice) -> Finding {
    let details = &Details {
        scope: details.true_scope(step),
        ..details.clone()
    };
    let owner = match details.scope {
        Some(Scope::Node) => Owner::Node,
        Some(Scope::Ancestor | Scope::Cap) => Owner::Site,
        _ => Owner::Job,
    };
    let mut report = Finding::fail(Id::OomKill, owner, headline(step, details));
    report.add_figure("kills", details.kills);
    who(step, details, &mut report);
    which_limit(step, details, &mut report);
    report.details.extend(largest_processes(details));
    if details.largest.len() > 1 {
        let ranks = details
            .largest
            .iter()
            .map(|(rank, peak)| format!("{rank} ({})", Bytes(*peak)));
        report.details.push(format!(
            "largest ranks on this node, at their peak: {}",
            list(ranks)
        ));
        report.add_figure("largest_rank", details.largest[0].0);
    }
    if let Some((from, to, time)) = details.growth {
        let (from, to, time) = (Bytes(from), Bytes(to), span(time));
        report.details.push(format!(
            "memory grew steadily for the whole run, from {from} to {to} in {time}, which suggests a leak"
        ));
    }
    report.details.extend(what_is_easily_missed(step, details));
    if advice == Advice::Given {
        let fix = advice::after_a_kill(step, details);
        report.details.push(format!("fix: {}", fix.words));
        fix.add_figures(&mut report);
    }
    if details.ends_step {
        report.details.push(ending(step));
    }
    report.add_figure(
        "action",
        if details.ends_step {
            "end-step"
        } else {
            "none"
        },
    );
    report
}

fn headline(step: &Step, details: &Details) -> String {
    let program = details
        .victim
        .as_ref()
        .map_or("a process".into(), |victim| excerpt(&victim.name));
    let what_happened = match (details.scope, details.limit) {
        (Some(Scope::Node), _) => "was killed because the node ran out of memory".into(),
        (_, Some(limit)) => format!("was killed at the memory limit of {}", Bytes(limit)),
        (_, None) => "was killed for lack of memory".into(),
    };
    // People and their scripts search for Slurm's own wording.
    format!(
        "{program} {what_happened} (step tasks have been OOM Killed in step {})",
        step.origin
    )
}

/// Names a use of memory that the user is unlikely to have counted, if that has filled the limit.
fn what_is_easily_missed(step: &Step, details: &Details) -> Option<String> {
    if details.scope == Some(Scope::Node) {
        if details.shared_by_others < step.node_memory / 4 {
            return None;
        }
        return Some(format!(
            "shared memory or tmpfs files that are not this job's hold {} of the node's {}",
            Bytes(details.shared_by_others),
            Bytes(step.node_memory)
        ));
    }
    if let Some(argument) = details.size_argument() {
        return Some(format!(
            "its argument `{}` leaves no room for the rest of the program",
            argument.text
        ));
    }
    let much = details.limit? / 4;
    if details.files() >= much && !details.is_shared_memory() {
        let place = details.place_of_files();
        let cause =
            format!("files in {place} count against the memory limit until they are removed");
        return Some(match details.holder {
            Some(Tmpfs::Tmp | Tmpfs::Tmpdir) => cause + ". Files in a TMPDIR on a disk do not",
            _ => cause,
        });
    }
    if details
        .usage
        .is_some_and(|usage| usage.kernel + usage.sockets >= much)
    {
        return Some(
            "the kernel's memory for threads, sockets and page tables counts against the limit"
                .into(),
        );
    }
    None
}

/// For the kills of a storm that had no report of their own.
pub fn total(step: &Step, owner: Owner, unreported: u64, total: u64) -> Finding {
    let message = format!(
        "{} in step {}, {unreported} of them not reported separately",
        count(total, "OOM kill"),
        step.origin
    );
    let mut report = Finding::fail(Id::OomKill, owner, message);
    report.add_figure("kills", unreported);
    report.add_figure("total", total);
    report
}

fn who(step: &Step, details: &Details, report: &mut Finding) {
    let Some(victim) = &details.victim else {
        let what = if details.kills > 1 {
            format!("{} processes", details.kills)
        } else {
            "a process".into()
        };
        return report.details.push(format!(
            "killed: {what} of this step; the kernel's log does not say which"
        ));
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
    let holding = victim
        .held
        .map_or(String::new(), |held| format!(", holding {}", Bytes(held)));
    let pid = if victim.is_task.is_some() {
        format!(" (pid {})", victim.pid)
    } else {
        String::new()
    };
    report.details.push(format!(
        "killed: {}{pid}{place}{holding}",
        excerpt(&victim.name)
    ));
    if let Some((command, is_certain)) = &details.command {
        report.details.push(format!(
            "its command was{}: {}",
            if *is_certain { "" } else { " probably" },
            excerpt(command)
        ));
    }
    report.add_figure("comm", victim.name.as_str());
    report.add_figure("pid", victim.pid.unsigned_abs());
    victim
        .rank
        .iter()
        .for_each(|rank| report.add_figure("rank", *rank));
    victim
        .held
        .iter()
        .for_each(|held| report.add_figure("held", *held));
}

/// Returns nothing if the victim alone tells the story.
fn largest_processes(details: &Details) -> Option<String> {
    let victim = details.victim.as_ref()?;
    let limit = details.limit?;
    let mut large = details.holders.clone();
    // Most of what the kernel lists for slurmstepd is charged to slurmd, and the user can change none of it.
    large.retain(|holder| holder.bytes >= (limit / 10).max(8 * MIB) && holder.name != "slurmstepd");
    if large.iter().all(|holder| holder.pid == victim.pid) {
        return None;
    }
    // Pages that processes share are listed for each of them, and such figures would mislead.
    let sum: u64 = large.iter().map(|holder| holder.bytes).sum();
    if sum > limit + limit / 50 {
        return None;
    }
    let words = |holder: &Holder| {
        format!(
            "{} (pid {}) {}",
            excerpt(&holder.name),
            holder.pid,
            Bytes(holder.bytes)
        )
    };
    let mut line = format!("largest processes: {}", list(large.iter().map(words)));
    if let Some(asker) = details.asker.as_ref().filter(|name| **name != victim.name) {
        line += &format!("; it was {} that asked for more", excerpt(asker));
    }
    Some(line)
}

fn which_limit(step: &Step, details: &Details, report: &mut Finding) {
    let Some(scope) = details.scope else { return };
    let option = details
        .request(step)
        .map_or("--mem", |request| request.per.option());
    let is_the_default = step
        .ceiling
        .is_some_and(|ceiling| ceiling.is_default_request);
    let (name, whose) = match scope {
        Scope::Job | Scope::Step if details.was_lowered => {
            ("job", "the job's own limit, which was lowered while it ran".into())
        }
        Scope::Step if is_the_default && step.step_request.is_none() => ("step", THE_DEFAULT.into()),
        Scope::Step => ("step", format!("the step's {option}")),
        Scope::Job if is_the_default => ("job", THE_DEFAULT.into()),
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
    details
        .limit
        .iter()
        .for_each(|limit| report.add_figure("limit", *limit));
    let mut line = format!(
        "limit: {}{whose}",
        details
            .limit
            .map_or(String::new(), |limit| format!("{}, ", Bytes(limit)))
    );

    let files = &*format!("files in {}", details.place_of_files());
    let files = if details.is_shared_memory() {
        "shared memory that processes have mapped"
    } else {
        files
    };
    let mut parts = match details.usage {
        Some(Usage {
            anon,
            file,
            shmem,
            kernel,
            sockets,
            ..
        }) => vec![
            ("anon", anon, "process memory"),
            ("shmem", shmem, files),
            ("cache", file.saturating_sub(shmem), "file cache"),
            ("kernel", kernel, "kernel memory"),
            ("sockets", sockets, "socket buffers"),
        ],
        None => details
            .tmpfs
            .map(|shmem| ("shmem", shmem, files))
            .into_iter()
            .collect(),
    };
    parts
        .iter()
        .for_each(|(key, bytes, _)| report.add_figure(key, *bytes));
    parts.retain(|(_, bytes, _)| is_notable(*bytes, details));
    if !parts.is_empty() {
        let parts = parts
            .iter()
            .map(|(_, bytes, what)| format!("{} {what}", Bytes(*bytes)));
        line += &format!(
            "; in use{}: {}",
            if details.usage.is_some() {
                ""
            } else {
                ", among other things"
            },
            list(parts)
        );
    }
    report.details.push(line);
    if details
        .limit
        .is_some_and(|limit| details.of_other_steps >= (limit / 10).max(16 * MIB))
    {
        report.details.push(format!(
            "other steps of the job hold {} of that, since all its steps share the limit",
            Bytes(details.of_other_steps)
        ));
    }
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
pub fn outlook(step: &Step) -> String {
    let id = &step.origin;
    match id.step.is_shell() {
        true => format!(
            "after that kill, the shell of job {} keeps running, and what it started may hang; --oom-kill-step would end it",
            id.job_name()
        ),
        false => {
            format!(
                "after that kill, step {id} keeps running and may hang; --oom-kill-step would end it"
            )
        }
    }
}
