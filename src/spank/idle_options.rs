//! In a node's first task: tells the user of the options that they gave and that cannot act on this node.

use super::options;
use crate::prepared::Prepared;
use crate::shared_page;
use crate::slurm::api::{self, Handle};
use crate::watch::WATCH;
use protocol::finding::text::list;
use protocol::finding::{Audience, Finding, Id, Owner};
use protocol::policy::Flag;

/// These need the watcher, as `--oom-kill-step` does.
const WATCHED_OPTIONS: [Flag; 4] = [Flag::OomRequeue, Flag::Usage, Flag::Stall, Flag::End];

pub fn finding(handle: &Handle, prepared: &Prepared) -> Option<Finding> {
    let policy = &prepared.step.policy;
    if policy.skips.contains(Id::OomUnwatched) {
        return None;
    }
    let is_new = |flag: &Flag| options::is_new_in_this_step(handle, *flag);
    let is_watched = WATCH.get().is_some() && !prepared.page.has(shared_page::Flag::Unwatched);
    if is_watched {
        if policy.inspects || !is_new(&Flag::Stall) {
            return None;
        }
        let message = "--preflight-stall has no effect, since the site has set watch=off";
        return Some(
            Finding::warn(Id::OomUnwatched, Owner::Site, message).audience(Audience::Everyone),
        );
    }

    let mut consequences = Vec::new();
    if policy.oom_kill_step || handle.number("SLURM_OOM_KILL_STEP") == Some(1) {
        let effect = if api::HAS_OOM_KILL_STEP {
            "acts only when a task exits"
        } else {
            "has no effect"
        };
        consequences.push(format!("--oom-kill-step {effect}"));
    }
    for flag in WATCHED_OPTIONS.into_iter().filter(is_new) {
        consequences.push(format!("{} has no effect", options::name(flag)));
    }
    if consequences.is_empty() {
        return None;
    }
    let message = format!(
        "the plugin cannot watch this job's memory and processes here, so {}",
        list(consequences)
    );
    let finding = Finding::warn(Id::OomUnwatched, Owner::Site, message)
        .cause(
            "that needs Linux 5.2, cgroup v2 with the memory controller, and Slurm's task/cgroup",
        )
        .audience(Audience::Everyone);
    Some(finding)
}
