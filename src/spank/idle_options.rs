//! In a node's first task: finds the options that the user gave and that need the watcher.

use super::options;
use crate::prepared::Prepared;
use crate::slurm::api::Handle;
use crate::watch::WATCH;
use protocol::policy::Flag;
use step::start::IdleOptions;

/// These need the watcher, as `--oom-kill-step` does.
const WATCHED_OPTIONS: [Flag; 4] = [Flag::OomRequeue, Flag::Usage, Flag::Stall, Flag::End];

pub fn of(handle: &Handle, prepared: &Prepared) -> IdleOptions {
    let mut need_the_watcher = Vec::new();
    for flag in WATCHED_OPTIONS {
        if options::is_new_in_this_step(handle, flag) {
            need_the_watcher.push(options::name(flag));
        }
    }
    let slurm_ends_at_a_kill = handle.number("SLURM_OOM_KILL_STEP") == Some(1);
    IdleOptions {
        is_watched: WATCH.get().is_some() && !prepared.page.is_unwatched(),
        asks_for_stalls: options::is_new_in_this_step(handle, Flag::Stall),
        asks_to_end_at_a_kill: prepared.step.policy.oom_kill_step || slurm_ends_at_a_kill,
        need_the_watcher,
    }
}
