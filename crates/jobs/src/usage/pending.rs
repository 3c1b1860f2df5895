//! What can still be done for the tasks of an array that have not started.

use super::next::Next;
use super::run::{End, Run};
use crate::clock;
use crate::job_id::Tasks;
use crate::record::Record;
use crate::shell::quote;
use protocol::finding::MIB;
use protocol::finding::text::ranges;
use protocol::memory::Per;

fn waiting<'a>(runs: &[Run<'a>]) -> Vec<&'a Record> {
    // A task that has been requeued for more memory keeps what it has got.
    let is_waiting = |run: &&Run| run.end == End::Pending && run.job.restarts == 0;
    runs.iter().filter(is_waiting).map(|run| run.job).collect()
}

/// Returns the command that gives them the request for `next` time, unless they have it.
pub fn update(runs: &[Run], next: &Next, wanted: Option<&Tasks>) -> Option<String> {
    let pending = waiting(runs);
    let first = pending.first()?;
    let mut changes = Vec::new();
    changes.extend(change_of_memory(&pending, next));
    // Only an admin may raise a time limit.
    if let Some(time) = next.time
        && pending
            .iter()
            .all(|job| job.time_limit.is_none_or(|limit| time < limit))
    {
        changes.push(format!("TimeLimit={}", clock::length(time)));
    }
    if changes.is_empty() {
        return None;
    }
    let mut tasks: Vec<u64> = pending.iter().flat_map(|job| job.tasks(wanted)).collect();
    tasks.sort_unstable();
    tasks.dedup();
    let id = quote(&format!("JobId={}_[{}]", first.family(), ranges(&tasks, 0)));
    Some(format!("scontrol update {id} {}", changes.join(" ")))
}

fn change_of_memory(pending: &[&Record], next: &Next) -> Option<String> {
    let memory = next.memory_for_pending_tasks?;
    let field = match memory.per {
        Per::Node => "MinMemoryNode",
        Per::Cpu => "MinMemoryCPU",
        Per::Gpu => return None,
    };
    // They may have been resized since the latest task started. For a pending job, squeue shows its request as allocated.
    let has_it = |job: &&Record| job.memory_given(memory.per) == Some(memory);
    if pending.iter().all(has_it) {
        return None;
    }
    Some(format!("{field}={}", memory.bytes / MIB))
}

pub fn note_on_too_little_time(runs: &[Run]) -> Option<String> {
    let limits = waiting(runs).into_iter().filter_map(|job| job.time_limit);
    let shortest = limits.min()?;
    if runs.iter().all(|run| run.job.elapsed < Some(shortest)) {
        return None;
    }
    Some(format!(
        "Pending jobs have a time limit of {}, which a run has reached. Only an admin can raise it, so cancel them and submit them again.",
        clock::length(shortest)
    ))
}
