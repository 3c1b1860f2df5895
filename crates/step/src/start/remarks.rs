//! What a node's first task says before the start, apart from the findings of the checks.

use crate::facts::Step;
use crate::prelude::*;
use protocol::command::{Failure, no_ping};
use protocol::finding::text::{list, printable};
use protocol::finding::{Audience, Finding, Id, Limit, Owner, Subject};
use protocol::policy::Fix;
use protocol::report::fields;

/// With `--open-mode=append`, nothing else would show the user or `why` where the new run begins.
pub const RESTARTED: &str = "this job was restarted. The lines above are from an earlier run";

/// Returns the first lines of a run that follows an earlier one.
pub fn start_of_a_new_run(step: &Step, words: &str) -> String {
    let fields = fields::Line::new(fields::RESTARTED, &step.origin.step_name()).end();
    // The earlier run may have ended in the middle of a line.
    format!("\npreflight: {}\n{fields}", printable(words))
}

/// What is needed to tell the user of the options that they gave and that cannot act on this node.
pub struct IdleOptions {
    /// The watcher can see this step's memory and processes.
    pub is_watched: bool,
    /// The user has given `--preflight-stall` to this step.
    pub asks_for_stalls: bool,
    /// The user has given `--oom-kill-step`, to us or to Slurm.
    pub asks_to_end_at_a_kill: bool,
    /// The names of the other options that the user has given to this step, and that need the watcher.
    pub need_the_watcher: Vec<String>,
}

impl IdleOptions {
    pub fn finding(&self, step: &Step) -> Option<Finding> {
        if step.policy.skips.contains(Id::OomUnwatched) {
            return None;
        }
        let finding = if self.is_watched {
            self.without_inspections(step)?
        } else {
            self.without_a_watcher(step)?
        };
        Some(finding.audience(Audience::Everyone))
    }

    fn without_inspections(&self, step: &Step) -> Option<Finding> {
        if step.policy.inspects || !self.asks_for_stalls {
            return None;
        }
        let message = "--preflight-stall has no effect, since the site has set watch=off";
        Some(Finding::warn(Id::OomUnwatched, Owner::Site, message))
    }

    fn without_a_watcher(&self, step: &Step) -> Option<Finding> {
        let mut consequences: Vec<String> = Vec::new();
        if self.asks_to_end_at_a_kill && step.slurm_has_option {
            consequences.push("--oom-kill-step acts only when a task exits".into());
        } else if self.asks_to_end_at_a_kill {
            consequences.push("--oom-kill-step has no effect".into());
        }
        for option in &self.need_the_watcher {
            consequences.push(format!("{option} has no effect"));
        }
        if consequences.is_empty() {
            return None;
        }
        let message = format!(
            "the plugin cannot watch this job's memory and processes here, so {}",
            list(consequences)
        );
        let cause =
            "that needs Linux 5.2, cgroup v2 with the memory controller, and Slurm's task/cgroup";
        Some(Finding::warn(Id::OomUnwatched, Owner::Site, message).cause(cause))
    }
}

/// Returns what to say about the repair of `--preflight-fix`, if the limit was lower before.
pub fn memlock_was_raised(step: &Step, before: Limit, after: Limit) -> Option<Finding> {
    if before >= after {
        return None;
    }
    let message = format!("raised the limit on locked memory from {before} to {after}");
    let finding = Finding::ok(Id::MemlockLow, message).about(Subject::aspect("repair"));
    // A site that repairs every job does not want that said in every job, nor a user in every step.
    let id = step.origin.step;
    let is_the_first_step = id.is_shell() || id.step == 0;
    if step.policy.fix == Fix::ByUser && is_the_first_step {
        return Some(finding.audience(Audience::Everyone));
    }
    Some(finding.audience(Audience::ReportOnly))
}

pub fn ping_needs_srun() -> Finding {
    no_ping("the nodes cannot be paired, because srun is not listening for them")
}

pub fn ping_failed(failure: &Failure) -> Finding {
    match failure {
        Failure::Stuck(_) => {
            no_ping("the ping process is stuck in the kernel, so Slurm may drain this node")
        }
        _ => no_ping(format!("the ping process {failure}")),
    }
}
