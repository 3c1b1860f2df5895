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
        self.seen = self.seen.max(now.charged.saturating_sub(now.cache) + now.swapped);
        self.mapped = self.mapped.max(now.mapped_files);
        let Some(before) = self.last.replace(now) else { return };
        let Some(peak) = now.peak else { return self.possible = u64::MAX };
        let without = |cache: u64| peak.saturating_sub(cache) + now.swapped.max(before.swapped);
        // At the limit a spike pushes cache out, which then comes back.
        let is_at_limit = now.limit_hits > before.limit_hits;
        self.possible =
            self.possible.max(if is_at_limit { u64::MAX } else { without(now.cache.min(before.cache)) });
        if now.peak_was_reset || now.peak > before.peak {
            self.likely = self.likely.max(without(now.cache.max(before.cache)));
        }
    }

    /// `largest_process` is the kernel's own peak for any one process that has ended, with its mapped files.
    pub fn need(&self, step: &Step, largest_process: u64, had_too_little: bool) -> Option<Need> {
        self.last?;
        let limit = if step.job_memory > 0 { step.job_memory } else { step.node_memory };
        // Above the limit, it has counted files that another job had cached.
        let largest_process = if largest_process <= limit { largest_process } else { 0 };
        let seen = self.seen.max(largest_process.saturating_sub(self.mapped).min(self.possible));
        let bytes = seen.max(self.likely);
        // A file that was mapped only between two samples counts in the process's peak, and not in `likely`.
        let seen = self.seen.max(seen.min(self.likely));
        let is_near = |more: u64, less: u64| more.saturating_sub(less) <= (less / 10).max(16 * MIB);
        let bound = match () {
            () if had_too_little => Bound::TooLittle,
            () if !is_near(self.possible, bytes) => Bound::AtLeast,
            () if !is_near(bytes, seen) => Bound::AtMost,
            () => Bound::Exact,
        };
        let now = step.job_request.unwrap_or(MemoryRequest { per: Per::Node, bytes: limit });
        // Runs differ a little, and slurmstepd needs room of its own.
        let with_room = |bytes: u64| bytes / 5 * 6 + 16 * MIB;
        let next = now.scaled(limit, with_room(bytes + self.mapped));
        let unit =
            [GIB, 128 * MIB, 16 * MIB].into_iter().find(|unit| next.bytes >= 8 * unit).unwrap_or(4 * MIB);
        // One pass over a mapping fills any limit, so mapped files alone are no reason for more.
        let most = if with_room(bytes) > limit { limit.max(step.node_memory / 5 * 4) } else { limit };
        let next = MemoryRequest {
            bytes: (next.bytes + MIB).next_multiple_of(unit).min(now.scaled(limit, most).bytes),
            ..next
        };
        Some(Need { node: step.origin.node.clone(), bytes, bound, mapped: self.mapped, limit, next })
    }
}
