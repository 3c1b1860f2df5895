//! How much memory a job really needs. The kernel's peak misses no spike but counts file cache, and
//! samples leave the cache out but miss spikes. Together they give the need, or a bound.

use super::sample::Sample;
use crate::facts::Step;
use protocol::finding::MIB;
use protocol::memory::{Bound, MemoryRequest, Need, Per};
use protocol::sizing;

/// The meter keeps the highest figures of a job's samples on one node.
#[derive(Default)]
pub struct Meter {
    last: Option<Sample>,
    /// The most that a sample has shown.
    seen: u64,
    /// The most that a peak suggests.
    likely: u64,
    /// The most that can have gone unseen between two samples.
    possible: u64,
    /// The most that was mapped of files.
    mapped: u64,
    /// The most that lay in tmpfs files, outside of every process.
    tmpfs: u64,
}

impl Meter {
    pub fn add(&mut self, now: Sample) {
        let in_use = now.charged.saturating_sub(now.cache) + now.swapped;
        self.seen = self.seen.max(in_use);
        self.mapped = self.mapped.max(now.mapped_files);
        self.tmpfs = self.tmpfs.max(now.unmapped_tmpfs);
        if let Some(before) = self.last.replace(now) {
            self.add_peak_between(&before, &now);
        }
    }

    fn add_peak_between(&mut self, before: &Sample, now: &Sample) {
        let Some(peak) = now.peak else {
            self.possible = u64::MAX;
            return;
        };
        let swapped = now.swapped.max(before.swapped);
        let peak_without = |cache: u64| peak.saturating_sub(cache) + swapped;
        let least_cache = now.cache.min(before.cache);
        let most_cache = now.cache.max(before.cache);

        // At the limit a spike pushes cache out, which then comes back.
        let is_at_limit = now.limit_hits > before.limit_hits;
        if is_at_limit {
            self.possible = u64::MAX;
        } else {
            self.possible = self.possible.max(peak_without(least_cache));
        }
        let is_a_new_peak = now.peak_was_reset || now.peak > before.peak;
        if is_a_new_peak {
            self.likely = self.likely.max(peak_without(most_cache));
        }
    }

    /// Returns the job's need on this node, or `None` before the first sample.
    ///
    /// `largest_process` is the kernel's own peak for any one process that has ended, with its mapped files.
    pub fn need(&self, step: &Step, largest_process: u64, run: Run) -> Option<Need> {
        let has_peak = self.last?.peak.is_some();
        let limit = if step.job_memory > 0 {
            step.job_memory
        } else {
            step.node_memory
        };
        let spike = self.spike(largest_process, limit);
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
        // Where cache may hide a spike, the job's peak cannot confirm the peak of a process.
        let proven = if bound == Bound::AtLeast {
            self.seen.max(spike)
        } else {
            certain
        };
        // A file stays charged to the job that first read it, but counts in the peak of each process that maps it.
        let mapped = self.mapped.max(largest_process.saturating_sub(bytes));
        // Only the kernel's peak shows whether a process had its spike while the files were there.
        let to_fit = if has_peak {
            bytes
        } else {
            bytes.max(spike + self.tmpfs)
        };
        let request = step.job_request.unwrap_or(MemoryRequest {
            per: Per::Node,
            bytes: limit,
        });
        Some(Need {
            node: step.origin.node.clone(),
            bytes,
            proven,
            bound,
            mapped,
            to_fit: to_fit + mapped,
            limit,
            request,
            enough: sizing::memory_for(to_fit + mapped, request, limit),
            has_succeeded: run == Run::Succeeded,
            is_complete: true,
            killed_at: 0,
            is_for_the_step: step.asks_for_usage_itself,
        })
    }

    /// Returns how much of the largest process's peak was its own memory.
    fn spike(&self, largest_process: u64, limit: u64) -> u64 {
        // Above the limit, the process's peak is mostly files, and says nothing of its own memory.
        if largest_process > limit {
            return 0;
        }
        largest_process
            .saturating_sub(self.mapped)
            .min(self.possible)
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
