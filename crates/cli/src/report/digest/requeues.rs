//! What became of the jobs that the plugin requeued.

use super::ledger::{Entry, Event};
use protocol::finding::text::count;
use serde::Serialize;

/// Times and lengths are cut to whole seconds, so a run may seem to start that much too early.
const ROUNDING_SECONDS: u32 = 1;

/// Each job counts once, under the reason for its last requeue.
#[derive(Default, Serialize)]
pub struct Requeues {
    bad_nodes: Outcomes,
    memory: Outcomes,
}

#[derive(Default, Serialize)]
struct Outcomes {
    failed: u64,
    jobs: u64,
    rescued: u64,
    /// The next run has not ended, was not measured, or is in another log.
    unknown: u64,
}

impl Requeues {
    /// `entries` are those of one job.
    pub fn add_job(&mut self, entries: &[Entry]) {
        let requeues = entries.iter().filter(|entry| {
            matches!(
                entry.event,
                Event::RequeuedForMemory | Event::RequeuedForBadNodes
            )
        });
        let Some(last) = requeues.max_by_key(|entry| entry.time) else {
            return;
        };
        let outcomes = match last.event {
            Event::RequeuedForMemory => &mut self.memory,
            _ => &mut self.bad_nodes,
        };
        outcomes.jobs += 1;
        match succeeded_after(last.time, entries) {
            Some(true) => outcomes.rescued += 1,
            Some(false) => outcomes.failed += 1,
            None => outcomes.unknown += 1,
        }
    }

    pub fn text(&self) -> String {
        let text =
            self.memory.line("with more memory") + &self.bad_nodes.line("away from bad nodes");
        if text.is_empty() {
            return text;
        }
        text + "\n"
    }
}

impl Outcomes {
    fn line(&self, how: &str) -> String {
        if self.jobs == 0 {
            return String::new();
        }
        format!(
            "requeued {} {how}: {} rescued, {} failed again, {} with no end in these lines\n",
            count(self.jobs, "job"),
            self.rescued,
            self.failed,
            self.unknown
        )
    }
}

/// Tells how a batch script ended that started after the requeue. The run that was requeued ends after it too.
fn succeeded_after(requeued_at: u32, entries: &[Entry]) -> Option<bool> {
    let mut outcome = None;
    for entry in entries {
        let Event::Measured(run) = entry.event else {
            continue;
        };
        if !run.is_batch {
            continue;
        }
        if run.has_succeeded && entry.start().saturating_add(ROUNDING_SECONDS) >= requeued_at {
            return Some(true);
        }
        // A failure that may be the old run's says nothing about the new one.
        if run.has_length && entry.start() > requeued_at.saturating_add(ROUNDING_SECONDS) {
            outcome = Some(false);
        }
    }
    outcome
}
