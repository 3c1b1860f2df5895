//! What to do about too little memory.

use super::kill::{Details, Scope, Tmpfs};
use crate::facts::Step;
use crate::prelude::*;
use protocol::finding::{Bytes, Finding, GIB, MIB};
use protocol::memory::{MemoryRequest, Per};
use protocol::policy::parse_size;

/// A larger limit, and how to ask for it.
pub struct More {
    pub words: String,
    on_node: u64,
    next: MemoryRequest,
}

impl More {
    /// A kill only shows that `limit` was too little. `at_least` is what else is known.
    pub fn than(
        step: &Step,
        limit: u64,
        is_the_steps: bool,
        request: Option<MemoryRequest>,
        at_least: u64,
    ) -> Option<Self> {
        // Sites keep some of a node's memory from jobs.
        let most = step.node_memory / 5 * 4;
        let more = limit.saturating_add(if limit < 64 * GIB { limit } else { limit / 2 });
        let more = more.max(if at_least <= most { at_least } else { 0 }).min(most);
        let on_node = Some(if more >= 4 * GIB { more / GIB * GIB } else { more / MIB * MIB })
            .filter(|more| *more > limit)?;
        let now = request.unwrap_or(MemoryRequest { per: Per::Node, bytes: limit });
        let whose = match is_the_steps && step.step_request.is_some() {
            true if on_node > step.job_memory => " for the step and for its job",
            true => " for the step",
            false => "",
        };
        let next = now.scaled(limit, on_node);
        // sbatch rejects a request that leaves no room for a requeue.
        let most = match step.policy.oom_requeue {
            Some(most) if most <= on_node => {
                format!(" --oom-requeue={}", Bytes(on_node.saturating_mul(4)).slurm_syntax())
            }
            _ => String::new(),
        };
        Some(Self {
            words: format!("ask for more than {now}{whose} (first try: {next}{most})"),
            on_node,
            next,
        })
    }

    pub fn add_figures(&self, finding: &mut Finding) {
        finding.add_figure("try", self.on_node);
        finding.add_figure("option", self.next.per.option());
        finding.add_figure("next", self.next.bytes);
    }
}

pub const LARGER_NODES: &str = "spread the work over more nodes or larger ones, since the limit is already close to this node's total memory";

pub fn after_a_kill(step: &Step, details: &Details) -> (String, Option<More>) {
    if let Some(remedy) = instead_of_more(step, details) {
        return (remedy, None);
    }
    let more = details.limit.and_then(|limit| {
        More::than(step, limit, details.scope == Some(Scope::Step), details.request(step), 0)
    });
    let ask = match (&more, details.limit) {
        (Some(more), _) => &more.words,
        (None, Some(_)) => LARGER_NODES,
        (None, None) => "ask for more memory",
    };
    let (place, is_large) =
        (details.place_of_files(), |bytes: u64| details.limit.is_some_and(|limit| bytes >= limit / 4));
    let remove = match details.holder {
        Some(Tmpfs::Tmp | Tmpfs::Tmpdir) => "remove them, set TMPDIR to a directory on a disk",
        _ => "remove them",
    };
    let first = if is_large(details.leftover) && !details.is_shared_memory() {
        format!("files that a step leaves in {place} count against the job until they are removed; {remove}")
    } else if is_large(details.files()) && !details.is_shared_memory() {
        format!("files in {place} count against the memory limit; {remove}")
    } else if details.usage.is_some_and(|usage| is_large(usage.kernel + usage.sockets)) {
        "the kernel holds memory for the job's threads, sockets and page tables; use fewer of them".into()
    } else if is_large(details.of_other_steps) {
        "run fewer steps at once".into()
    } else {
        "use less memory".into()
    };
    (format!("{first}, or {ask}"), more)
}

/// Where a larger request is the wrong remedy.
fn instead_of_more(step: &Step, details: &Details) -> Option<String> {
    let remedy = match details.scope? {
        Scope::Node => {
            "the job stayed within its own limits; run it again, and tell the admins (MemSpecLimit reserves memory for the system)"
        }
        Scope::Ancestor => "the job stayed within its own limits; run it again, and tell the admins",
        Scope::Numa => {
            "let the job use all NUMA nodes: leave out numactl's --membind or srun's --mem-bind, or use --preferred"
        }
        Scope::Cap => {
            "use less memory on each node, or ask the admins about the cap; a larger request may not raise it"
        }
        Scope::Inner => "raise the container's own memory limit",
        Scope::Step | Scope::Job => {
            return java_heap(details).or_else(|| only_this_nodes_share(step, details));
        }
    };
    Some(remedy.into())
}

fn java_heap(details: &Details) -> Option<String> {
    let (limit, (command, _)) = details.limit.zip(details.command.as_ref())?;
    let size = command.split(' ').rev().find_map(|word| word.strip_prefix("-Xmx"))?;
    let heap = size.parse().ok().or_else(|| parse_size(size).ok()?.bytes())?;
    // Its threads, its compiler and its collector live outside the heap.
    let fits = (limit / 4 * 3).min(limit.saturating_sub(64 * MIB)).max(limit / 4) / MIB * MIB;
    (heap >= limit / 10 * 9).then(|| {
        let (heap, fits) = (Bytes(heap), Bytes(fits).slurm_syntax());
        format!("a heap of {heap} leaves no room for Java itself; lower it to -Xmx{fits}. If it needs more, raise both -Xmx and the job's memory")
    })
}

fn only_this_nodes_share(step: &Step, details: &Details) -> Option<String> {
    let is_spread = step.job_has_other_nodes && details.request(step)?.per != Per::Node;
    (is_spread && details.works_alone).then(|| {
        "the script itself can use only this node's share of the job's memory; ask for one node with -N1, or start the work with srun".into()
    })
}
