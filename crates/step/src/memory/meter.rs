//! How much memory a job really needs. The kernel's peak misses no spike but counts file cache, and
//! samples leave the cache out but miss spikes. Together they give the need, or a bound.

use super::sample::Sample;
use crate::facts::Step;
use protocol::finding::{GIB, MIB};
use protocol::memory::{Bound, MemoryRequest, Need, Per};

#[derive(Default)]
pub struct Meter {
    last: Option<Sample>,
    /// The most that was seen, the most that a peak suggests, and the most that can have gone unseen.
    seen: u64,
    likely: u64,
    possible: u64,
    mapped: u64,
}

impl Meter {
    pub fn add(&mut self, now: Sample) {
        self.seen = self
            .seen
            .max(now.charged.saturating_sub(now.cache) + now.swapped);
        self.mapped = self.mapped.max(now.mapped_files);
        let Some(before) = self.last.replace(now) else {
            return;
        };
        let Some(peak) = now.peak else {
            return self.possible = u64::MAX;
        };
        let without = |cache: u64| peak.saturating_sub(cache) + now.swapped.max(before.swapped);
        // At the limit a spike pushes cache out, which then comes back.
        let is_at_limit = now.limit_hits > before.limit_hits;
        self.possible = self.possible.max(if is_at_limit {
            u64::MAX
        } else {
            without(now.cache.min(before.cache))
        });
        if now.peak_was_reset || now.peak > before.peak {
            self.likely = self.likely.max(without(now.cache.max(before.cache)));
        }
    }

    /// `largest_process` is the kernel's own peak for any one process that has ended, with its mapped files.
    pub fn need(&self, step: &Step, largest_process: u64, run: Run) -> Option<Need> {
        self.last?;
        let limit = if step.job_memory > 0 {
            step.job_memory
        } else {
            step.node_memory
        };
        // Above the limit, the process's peak is mostly files, and says nothing of its own memory.
        let mut spike = 0;
        if largest_process <= limit {
            spike = largest_process
                .saturating_sub(self.mapped)
                .min(self.possible);
        }
        let bytes = self.seen.max(spike).max(self.likely);
        // A file that was mapped only between two samples counts in the process's peak, and not in `likely`.
        let certain = self.seen.max(spike.min(self.likely));
        let bound = if run == Run::HadTooLittle {
            Bound::TooLittle
        } else if !is_near(self.possible, bytes) {
            Bound::AtLeast
        } else if !is_near(bytes, certain) {
            Bound::AtMost
        } else {
            Bound::Exact
        };
        // A file stays charged to the job that first read it, but counts in the peak of each process that maps it.
        let mapped = self.mapped.max(largest_process.saturating_sub(bytes));
        let request = step.job_request.unwrap_or(MemoryRequest {
            per: Per::Node,
            bytes: limit,
        });
        Some(Need {
            node: step.origin.node.clone(),
            bytes,
            bound,
            mapped,
            limit,
            request,
            enough: rounded_up(request.scaled(limit, with_room(bytes + mapped))),
            has_succeeded: run == Run::Succeeded,
            is_complete: true,
            killed_at: 0,
        })
    }
}

/// How the tasks that were measured have fared.
#[derive(Clone, Copy, PartialEq)]
pub enum Run {
    Succeeded,
    Failed,
    /// They were killed or slowed at their limit.
    HadTooLittle,
}

fn is_near(more: u64, less: u64) -> bool {
    more.saturating_sub(less) <= (less / 10).max(16 * MIB)
}

/// Runs differ a little, and slurmstepd needs room of its own.
fn with_room(bytes: u64) -> u64 {
    bytes / 5 * 6 + 16 * MIB
}

fn rounded_up(request: MemoryRequest) -> MemoryRequest {
    let units = [GIB, 128 * MIB, 16 * MIB];
    let unit = units
        .into_iter()
        .find(|unit| request.bytes >= 8 * unit)
        .unwrap_or(4 * MIB);
    MemoryRequest {
        bytes: (request.bytes + MIB).next_multiple_of(unit),
        ..request
    }
}
