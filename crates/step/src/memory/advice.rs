//! What to do about too little memory. There is always one fix, with at most one option to paste.

use super::kill::{Details, Scope};
use crate::controller::Ceiling;
use crate::facts::Step;
use crate::prelude::*;
use protocol::finding::{Bytes, Finding, GIB, Id, MIB, Owner};
use protocol::memory::{MemoryRequest, Per};
use protocol::size_argument::SizeArgument;
use protocol::sizing;

pub const NO_MORE_TO_BE_HAD: &str =
    "use less memory on each node, or ask the admins where this job can have more";
const LARGER_NODES: &str = "spread the work over more nodes or larger ones, since the limit is already close to this node's total memory";

/// From this size on, a request is advised in whole GiB.
const WHOLE_GIB_FROM: u64 = 4 * GIB;

/// A limit that has proved too small.
pub struct Shortage {
    pub limit: u64,
    /// The limit is the step's own, and not its job's.
    pub is_the_steps: bool,
    /// The option that has set the limit, if that is known.
    pub request: Option<MemoryRequest>,
    /// A kill only shows that the limit was too small. This is what else is known of the need, or 0.
    pub at_least: u64,
}

/// The advice to the user, and the request that it names, if it names one.
pub struct Fix {
    pub words: String,
    more: Option<LargerRequest>,
}

/// A larger limit for a node, and the request that gives it.
struct LargerRequest {
    on_node: u64,
    request: MemoryRequest,
    request_for: RequestFor,
    /// sbatch rejects a request that leaves --oom-requeue no room, so that option has to be turned off.
    ends_requeues: bool,
}

/// Where a larger request belongs.
#[derive(Clone, Copy)]
enum RequestFor {
    Job,
    /// The step has a request of its own.
    Step,
    StepAndJob,
}

impl Fix {
    pub fn plain(words: impl Into<String>) -> Self {
        Self {
            words: words.into(),
            more: None,
        }
    }

    /// Adds the advised request to `finding`, for the log, the job's comment and the line of fields.
    pub fn add_figures(&self, finding: &mut Finding) {
        if let Some(more) = &self.more {
            finding.add_figure("try", more.on_node);
            finding.add_figure("option", more.request.per.option());
            finding.add_figure("next", more.request.bytes);
            match more.request_for {
                RequestFor::Job => {}
                RequestFor::Step => finding.add_figure("for", "step"),
                RequestFor::StepAndJob => finding.add_figure("for", "step,job"),
            }
            if more.ends_requeues {
                finding.add_figure("oom_requeue", 0u32);
            }
        }
    }

    /// Returns the fix of a kill whose report has been printed without one.
    pub fn as_a_finding(&self) -> Finding {
        let mut finding = Finding::fail(Id::OomKill, Owner::Job, "").fix(&self.words);
        self.add_figures(&mut finding);
        finding
    }
}

impl Shortage {
    pub fn fix(&self, step: &Step) -> Fix {
        let Some(more) = self.larger_limit(step) else {
            return Fix::plain(self.instead_of_a_larger_limit(step));
        };
        let whose = match more.request_for {
            RequestFor::Job => "",
            RequestFor::Step => " for the step",
            RequestFor::StepAndJob => " for the step and for its job",
        };
        let mut options = more.request.to_string();
        if more.ends_requeues {
            options += " --oom-requeue=0";
        }
        Fix {
            words: format!("ask for more memory{whose} (first try: {options})"),
            more: Some(more),
        }
    }

    fn who_asks_for(&self, on_node: u64, step: &Step) -> RequestFor {
        if !self.is_the_steps || step.step_request.is_none() {
            return RequestFor::Job;
        }
        if on_node > step.job_memory {
            return RequestFor::StepAndJob;
        }
        RequestFor::Step
    }

    fn present_request(&self) -> MemoryRequest {
        self.request.unwrap_or(MemoryRequest {
            per: Per::Node,
            bytes: self.limit,
        })
    }

    fn larger_limit(&self, step: &Step) -> Option<LargerRequest> {
        let most = self.most_on_a_node(step);
        let mut wanted = sizing::memory_after_a_kill(self.limit);
        // A known need that no node can meet is left out here, and `after_a_kill` has other advice for it.
        if self.at_least <= most {
            wanted = wanted.max(self.at_least);
        }
        let unit = if wanted >= WHOLE_GIB_FROM { GIB } else { MIB };
        let on_node = wanted.next_multiple_of(unit).min(most / unit * unit);
        let request = self.present_request().scaled(self.limit, on_node);
        if request.bytes <= self.present_request().bytes {
            return None;
        }
        Some(LargerRequest {
            on_node,
            request,
            request_for: self.who_asks_for(on_node, step),
            ends_requeues: step.policy.oom_requeue.is_some_and(|most| most <= on_node),
        })
    }

    fn most_on_a_node(&self, step: &Step) -> u64 {
        let Some(ceiling) = &step.ceiling else {
            // Sites keep some of a node's memory from jobs.
            return step.node_memory / 5 * 4;
        };
        let mut most = ceiling.limits.memory_per_node.min(ceiling.node.memory);
        if let Some(per_cpu) = ceiling.limits.memory_per_cpu {
            let request = self.present_request();
            let cpus = match request.per {
                Per::Cpu => self.limit / request.bytes.max(1),
                // Slurm adds as many CPUs as such a request needs.
                Per::Node | Per::Gpu => ceiling.node.cpus.into(),
            };
            most = most.min(per_cpu.saturating_mul(cpus));
        }
        // A step may always have what its job has.
        if self.is_the_steps {
            most.max(step.job_memory)
        } else {
            most
        }
    }

    fn instead_of_a_larger_limit(&self, step: &Step) -> String {
        let Some(ceiling) = &step.ceiling else {
            return LARGER_NODES.into();
        };
        if self.more_cpus_would_help(ceiling) {
            let cpus = 2 * ceiling.cpus_per_task.max(1);
            return format!(
                "ask for more CPUs, since the site limits the memory for each (first try: --cpus-per-task={cpus})"
            );
        }
        if self.most_on_a_node(step) >= ceiling.node.memory {
            return LARGER_NODES.into();
        }
        format!("{NO_MORE_TO_BE_HAD}, since its partition, QOS or association allows no more")
    }

    fn more_cpus_would_help(&self, ceiling: &Ceiling) -> bool {
        let most = ceiling.limits.memory_per_node.min(ceiling.node.memory);
        self.present_request().per == Per::Cpu
            && 2 * ceiling.cpus_per_node <= ceiling.node.cpus
            && self.limit.saturating_mul(2) <= most
    }
}

/// Returns the fix for a kill.
pub fn after_a_kill(step: &Step, details: &Details) -> Fix {
    if let Some(remedy) = where_more_cannot_help(step, details) {
        return Fix::plain(remedy);
    }
    let Some(limit) = details.limit else {
        return Fix::plain("ask for more memory");
    };
    let argument = details.size_argument();
    let shortage = Shortage {
        limit,
        is_the_steps: details.scope == Some(Scope::Step),
        request: details.request(step),
        at_least: argument.as_ref().map_or(0, with_room_beside),
    };
    let fix = shortage.fix(step);
    let Some(argument) = argument else {
        return fix;
    };
    let makes_room_for_it = match &fix.more {
        Some(more) => more.on_node >= shortage.at_least,
        None => false,
    };
    if !makes_room_for_it {
        let fits = Bytes((limit / 2).max(MIB)).slurm_syntax();
        return Fix::plain(format!(
            "lower the size in `{}`, to about {fits}",
            argument.text
        ));
    }
    // If the script computes the argument from the job's memory, a larger request alone would not help.
    let words = format!(
        "keep `{}` at that fixed size, and {}",
        argument.text, fix.words
    );
    Fix { words, ..fix }
}

/// A runtime's threads, its compiler and its collector live outside the size that it is given.
fn with_room_beside(argument: &SizeArgument) -> u64 {
    (argument.bytes / 4)
        .saturating_mul(5)
        .saturating_add(64 * MIB)
}

/// Says whether the fix for this kill depends on what Slurm would accept.
pub fn needs_the_ceiling(step: &Step, details: &Details) -> bool {
    matches!(details.true_scope(step), Some(Scope::Step | Scope::Job))
}

fn where_more_cannot_help(step: &Step, details: &Details) -> Option<String> {
    let remedy = match details.true_scope(step)? {
        Scope::Node => {
            let node = &step.origin.node;
            return Some(format!(
                "submit the job again with --exclude={node}, and tell the admins"
            ));
        }
        Scope::Ancestor => {
            "the job stayed within its own limits; run it again, and tell the admins"
        }
        Scope::Numa => {
            "let the job use all NUMA nodes: leave out numactl's --membind or srun's --mem-bind"
        }
        Scope::Cap => "use less memory on each node, since a larger request may not raise the cap",
        Scope::Inner => "raise the container's own memory limit",
        Scope::Step | Scope::Job if has_only_this_nodes_share(step, details) => {
            "ask for one node with -N1, since the script itself can use only this node's share of the job's memory"
        }
        Scope::Step | Scope::Job => return None,
    };
    Some(remedy.into())
}

fn has_only_this_nodes_share(step: &Step, details: &Details) -> bool {
    let is_shared_out = details
        .request(step)
        .is_some_and(|request| request.per != Per::Node);
    step.job_has_other_nodes() && is_shared_out && details.works_alone
}
