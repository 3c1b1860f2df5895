//! The memory for next time.

use super::run::{End, Memory, Run};
use crate::record::Record;
use crate::resources::Ceiling;
use checks::workload::sbatch::Asked;
use protocol::memory::{MemoryRequest, Per};
use protocol::sizing;

/// This is how the jobs ask for memory today.
pub struct Present {
    pub request: MemoryRequest,
    /// The request gives this on each node.
    on_node: u64,
    /// Slurm may give one node more of the tasks than another.
    may_be_uneven: bool,
    ceiling: Ceiling,
}

impl Present {
    pub fn of(runs: &[Run], latest: &Record, asked: &Asked) -> Option<Self> {
        // A job that names no memory has the site's default, whose form only the plugin sees.
        let seen = runs.iter().find_map(|run| run.per);
        // Slurm drops the quotes, so an option after --wrap may be sbatch's or the program's. Its form is safe to take.
        let words: Vec<String> = latest.submit_line.split(' ').map(String::from).collect();
        let after_wrap = MemoryRequest::among(&words).map(|request| request.per);
        let request = latest.memory_request(asked, seen.or(after_wrap))?;
        let mut uses = latest.steps.iter().filter_map(|step| step.used.as_ref());
        let has_tasks_to_spread = uses.any(|used| used.nodes > 1 && used.tasks > used.nodes);
        Some(Self {
            request,
            on_node: latest.memory_limit()?,
            may_be_uneven: has_tasks_to_spread && asked.tasks_per_node.is_none(),
            ceiling: latest.ceiling,
        })
    }

    /// Returns the request that gives a job with one CPU the same total.
    pub fn for_one_cpu(mut self) -> Self {
        self.request.bytes = self.on_node;
        self
    }

    fn that_gives(&self, bytes: u64) -> MemoryRequest {
        self.request.scaled(self.on_node, bytes)
    }
}

/// At least one of `runs` must have completed.
pub fn for_runs(runs: &[Run], present: &Present) -> Option<MemoryRequest> {
    let completed = runs.iter().filter(|run| run.end == End::Completed);
    let has_worked = completed.filter_map(|run| run.job.memory_limit()).max()?;
    let killed_at = runs.iter().map(|run| run.killed_at).max().unwrap_or(0);
    if let Some(largest) = largest_need(runs, present)
        && largest > killed_at
    {
        return Some(with_room_for(largest, has_worked, present));
    }
    if killed_at == 0 {
        return None;
    }
    // A program that adapts to its limit, as Java does, needs the size that has worked.
    if has_worked > killed_at {
        return Some(present.that_gives(has_worked));
    }
    let first_try = present
        .ceiling
        .limit_memory(sizing::memory_after_a_kill(killed_at));
    Some(present.that_gives(first_try.max(killed_at)))
}

/// Returns `None` unless the completed runs were seen well enough.
fn largest_need(runs: &[Run], present: &Present) -> Option<u64> {
    let mut seen = 0;
    let mut too_short = 0;
    let mut for_the_largest_task = 0;
    for run in runs.iter().filter(|run| run.end == End::Completed) {
        match run.memory {
            Memory::Unknown => return None,
            Memory::Recorded(_) if present.may_be_uneven => {
                if present.request.per == Per::Node {
                    return None;
                }
                // The largest task may land on a node by itself, where it has only its own share.
                let uses = run.job.steps.iter().filter_map(|step| step.used.as_ref());
                let needs = uses.map(|used| used.if_all_are_largest().min(present.on_node));
                for_the_largest_task = needs.fold(for_the_largest_task, u64::max);
                seen += 1;
            }
            Memory::TooShort => too_short += 1,
            Memory::Recorded(_) | Memory::Measured { .. } => seen += 1,
        }
    }
    if too_short >= seen {
        return None;
    }
    // A run that has ended for another reason needed at least what it had by then.
    let not_killed = runs.iter().filter(|run| run.end != End::OutOfMemory);
    let needs = not_killed.filter_map(|run| run.memory.to_fit().max(run.earlier_memory));
    Some(needs.fold(for_the_largest_task, u64::max))
}

fn with_room_for(need: u64, has_worked: u64, present: &Present) -> MemoryRequest {
    let request = present.request;
    let enough = sizing::memory_for(need, request, present.on_node);
    if enough.bytes <= request.bytes && !sizing::is_worth_lowering(request.bytes, enough.bytes) {
        return request;
    }
    // Nothing shows that more is needed than the runs have completed with.
    let proven = present.that_gives(has_worked);
    if enough.bytes > proven.bytes && need <= has_worked {
        return proven;
    }
    enough
}
