//! Words for a kill: who, which limit, what filled it, what to do, and what happens now.

mod limit;

use super::advice;
use super::kill::{Details, Scope, Tmpfs, Victim};
use crate::facts::Step;
use crate::kernel_log::kills::Holder;
use crate::prelude::*;
use protocol::finding::text::{count, excerpt, list, span};
use protocol::finding::{Bytes, Finding, Id, MIB, Owner};
use protocol::interpreter::is_an_interpreter;

/// Whether a report ends with a fix.
#[derive(Clone, Copy, PartialEq)]
pub enum Advice {
    Given,
    /// A requeue may make it needless. If there is none, the fix follows the line that says so.
    Withheld,
}

/// Returns the report of a kill.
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
    add_victim(step, details, &mut report);
    limit::add(step, details, &mut report);
    if let Some(line) = largest_processes(details) {
        report.details.push(line);
    }
    add_largest_ranks(details, &mut report);
    if let Some(line) = steady_growth(details) {
        report.details.push(line);
    }
    if let Some(line) = what_is_easily_missed(step, details) {
        report.details.push(line);
    }
    if advice == Advice::Given {
        let fix = advice::after_a_kill(step, details);
        report.details.push(format!("fix: {}", fix.words));
        fix.add_figures(&mut report);
    }
    let mut action = "none";
    if details.ends_step {
        report.details.push(ending(step));
        action = "end-step";
    }
    report.figure("action", action)
}

fn headline(step: &Step, details: &Details) -> String {
    let program = match &details.victim {
        Some(victim) => excerpt(&victim.name),
        None => "a process".into(),
    };
    let what_happened = if details.scope == Some(Scope::Node) {
        "was killed because the node ran out of memory".into()
    } else if let Some(limit) = details.limit {
        format!("was killed at the memory limit of {}", Bytes(limit))
    } else {
        "was killed for lack of memory".into()
    };
    // People and their scripts search for Slurm's own wording.
    format!(
        "{program} {what_happened} (step tasks have been OOM Killed in step {})",
        step.origin
    )
}

fn add_largest_ranks(details: &Details, report: &mut Finding) {
    // A single rank has no other to be compared with.
    let [(largest_rank, _), _, ..] = details.largest[..] else {
        return;
    };
    let ranks = details
        .largest
        .iter()
        .map(|(rank, peak)| format!("{rank} ({})", Bytes(*peak)));
    report.details.push(format!(
        "largest ranks on this node, at their peak: {}",
        list(ranks)
    ));
    report.add_figure("largest_rank", largest_rank);
}

fn steady_growth(details: &Details) -> Option<String> {
    let (from, to, time) = details.growth?;
    Some(format!(
        "memory grew steadily for the whole run, from {} to {} in {}, which suggests a leak",
        Bytes(from),
        Bytes(to),
        span(time)
    ))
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
    if let Some(usage) = details.usage
        && usage.kernel + usage.sockets >= much
    {
        return Some(
            "the kernel's memory for threads, sockets and page tables counts against the limit"
                .into(),
        );
    }
    None
}

/// Returns a finding for the kills of a storm that had no report of their own.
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

fn add_victim(step: &Step, details: &Details, report: &mut Finding) {
    let Some(victim) = &details.victim else {
        report.details.push(unknown_victims(details.kills));
        return;
    };
    report.details.push(known_victim(step, victim));
    let says_more = is_an_interpreter(&victim.name) || details.size_argument().is_some();
    if says_more && let Some((command, is_certain)) = &details.command {
        let doubt = if *is_certain { "" } else { " probably" };
        let line = format!("its command was{doubt}: {}", excerpt(command));
        report.details.push(line);
    }
    report.add_figure("comm", victim.name.as_str());
    report.add_figure("pid", victim.pid.unsigned_abs());
    if let Some(rank) = victim.rank {
        report.add_figure("rank", rank);
    }
    if let Some(held) = victim.held {
        report.add_figure("held", held);
    }
}

fn unknown_victims(kills: u64) -> String {
    let what = if kills > 1 {
        format!("{kills} processes")
    } else {
        "a process".into()
    };
    format!("killed: {what} of this step; the kernel's log does not say which")
}

fn known_victim(step: &Step, victim: &Victim) -> String {
    let mut line = format!("killed: {}", excerpt(&victim.name));
    let pid_is_ours = victim.is_task.is_some();
    if pid_is_ours {
        line += &format!(" (pid {})", victim.pid);
    }
    if let Some(task) = task_of(step, victim) {
        let relation = match victim.is_task {
            Some(true) => "",
            Some(false) => "a child of ",
            None => "in ",
        };
        line += &format!(", {relation}{task}");
    }
    if let Some(held) = victim.held {
        line += &format!(", holding {}", Bytes(held));
    }
    line
}

/// Names the task that the victim belongs to, as in "rank 3" or "the batch shell".
fn task_of(step: &Step, victim: &Victim) -> Option<String> {
    let id = step.origin.step;
    if id.is_shell() {
        return Some(format!("the {} shell", id.step_name()));
    }
    Some(format!("rank {}", victim.rank?))
}

/// Returns nothing if the victim alone tells the story.
fn largest_processes(details: &Details) -> Option<String> {
    let victim = details.victim.as_ref()?;
    let limit = details.limit?;
    let least_bytes = (limit / 10).max(8 * MIB);
    let mut large = details.holders.clone();
    // Most of what the kernel lists for slurmstepd is charged to slurmd, and the user can change none of it.
    large.retain(|holder| holder.bytes >= least_bytes && holder.name != "slurmstepd");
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
    if let Some(asker) = &details.asker
        && *asker != victim.name
    {
        line += &format!("; it was {} that asked for more", excerpt(asker));
    }
    Some(line)
}

fn ending(step: &Step) -> String {
    if step.is_later_job_component {
        return "ending this component (--oom-kill-step); the job's other components keep running and may hang"
            .into();
    }
    match step.nodes {
        1 => "ending the step (--oom-kill-step)".into(),
        2 => "ending the step on both nodes (--oom-kill-step)".into(),
        nodes => format!("ending the step on all {nodes} nodes (--oom-kill-step)"),
    }
}

/// Returns what to say if the step turns out to survive.
pub fn outlook(step: &Step) -> String {
    let id = &step.origin;
    if id.step.is_shell() {
        return format!(
            "after that kill, the shell of job {} keeps running, and what it started may hang; --oom-kill-step would end it",
            id.job_name()
        );
    }
    format!("after that kill, step {id} keeps running and may hang; --oom-kill-step would end it")
}
