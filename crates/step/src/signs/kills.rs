//! Which figures go into the details of an OOM kill.

use crate::kernel_log::kills::Kill;
use crate::memory::kill::{Details, Scope};
use crate::prelude::*;

/// A report names this many of the largest tasks.
const MOST_LARGEST: usize = 3;

/// Returns how many kills to report, of those that the kernel has counted.
pub fn number_to_report(counted: u64, is_group: bool) -> u64 {
    // A group kill counts every process of the step, and its one victim twice.
    if is_group { 1 } else { counted }
}

/// Adds a task to `Details::largest`, if it is among the largest so far.
pub fn rank_by_peak(largest: &mut Vec<(u32, u64)>, rank: u32, peak: u64) {
    let place = largest.partition_point(|(_, other)| *other >= peak);
    largest.insert(place, (rank, peak));
    largest.truncate(MOST_LARGEST);
}

/// Returns the part of the tmpfs files under the limit that other steps wrote.
///
/// The victim frees its shared memory meanwhile, so the step's own is read before and after `all`.
pub fn leftover(all: Option<u64>, own_before: Option<u64>, own_after: Option<u64>) -> u64 {
    match (all, own_before.max(own_after)) {
        (Some(all), Some(own)) => all.saturating_sub(own),
        _ => 0,
    }
}

/// Adds the figures from the kernel's log that are the job's own. The scope and the limit must be set.
pub fn add_logged_figures(details: &mut Details, kill: &Kill) {
    // The figures of a cgroup above the job's include other people's jobs.
    if !matches!(details.scope, Some(Scope::Step | Scope::Job | Scope::Inner)) {
        return;
    }
    // Linux 7 can log a young cgroup's figures before it has added them up.
    if let Some(usage) = kill.usage
        && usage.total() > details.limit.unwrap_or(0) / 2
    {
        details.usage = Some(usage);
    }
    details.holders = kill.holders.clone();
    details.asker = kill.asker.clone();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel_log::kills::Usage;

    fn details(scope: Scope, anon: u64) -> Details {
        let mut details = Details {
            scope: Some(scope),
            limit: Some(100),
            ..Details::default()
        };
        let kill = Kill {
            usage: Some(Usage {
                anon,
                ..Usage::default()
            }),
            asker: Some("python".into()),
            ..Kill::default()
        };
        add_logged_figures(&mut details, &kill);
        details
    }

    #[test]
    fn other_peoples_figures_are_left_out() {
        let above = details(Scope::Ancestor, 100);
        assert!(above.usage.is_none() && above.asker.is_none());
    }

    #[test]
    fn a_usage_far_below_the_limit_is_stale() {
        assert!(details(Scope::Job, 50).usage.is_none());
        assert!(details(Scope::Job, 51).usage.is_some());
    }

    #[test]
    fn the_three_largest_tasks_are_kept_in_order() {
        let mut largest = Vec::new();
        for (rank, peak) in [(0, 5), (1, 9), (2, 5), (3, 7)] {
            rank_by_peak(&mut largest, rank, peak);
        }
        assert_eq!(largest, [(1, 9), (3, 7), (0, 5)]);
    }

    #[test]
    fn memory_that_the_victim_frees_is_no_leftover() {
        assert_eq!(leftover(Some(100), Some(90), Some(0)), 10);
        assert_eq!(leftover(Some(100), None, None), 0);
    }
}
