//! A stall at `memory.high`, which leaves no kill.

use super::counters::Stat;
use crate::prelude::*;
use protocol::finding::{Bytes, Finding, Id, Owner};
use protocol::report::logfmt::Origin;

/// This asks `memory.pressure` for a wake-up once the step has stalled for a fifth of two seconds,
/// which is the shortest window that needs no real-time thread.
pub const PRESSURE_TRIGGER: &[u8] = b"some 400000 2000000\0";
/// So many tenths of `memory.high` must be beyond reclaim.
const PINNED_TENTHS: u64 = 9;

/// The limits of a step that can be throttled before it is killed.
pub struct Limits {
    high: u64,
    max: Option<u64>,
}

impl Limits {
    /// Returns `None` if the kill would come first.
    pub fn if_throttling(high: u64, max: Option<u64>) -> Option<Self> {
        if max.is_some_and(|max| max <= high) {
            return None;
        }
        Some(Self { high, max })
    }

    /// Judges a step that is under pressure. File cache also causes pressure at the limit, but is simply dropped.
    pub fn diagnose(&self, stat: &Stat, step: &Origin) -> Option<Finding> {
        let pinned = stat.pinned()?;
        if pinned < self.high / 10 * PINNED_TENTHS {
            return None;
        }
        let message = format!(
            "step {step} is stalled: it holds {} that cannot be reclaimed",
            Bytes(pinned)
        );
        let kill = match self.max {
            Some(max) => format!(", and kills it only at {}", Bytes(max)),
            None => String::new(),
        };
        let cause = format!(
            "the kernel makes the step very slow above {} (memory.high){kill}",
            Bytes(self.high)
        );
        let too_little = Bytes(pinned.max(self.high)).slurm_syntax();
        let mut report = Finding::warn(Id::MemoryThrottled, Owner::Job, message)
            .cause(cause)
            .fix(format!(
                "use less memory, or ask for more than --mem={too_little}"
            ));
        report.add_figure("high", self.high);
        report.add_figure("held", pinned);
        Some(report)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signs::test_step;

    #[test]
    fn a_step_that_is_killed_first_is_not_throttled() {
        assert!(Limits::if_throttling(100, Some(100)).is_none());
        assert!(Limits::if_throttling(100, Some(101)).is_some());
        assert!(Limits::if_throttling(100, None).is_some());
    }

    #[test]
    fn pressure_from_file_cache_is_no_stall() {
        let limits = Limits::if_throttling(1000, None).unwrap();
        let diagnose = |anon| {
            let stat = Stat {
                anon: Some(anon),
                shmem: Some(100),
                ..Stat::default()
            };
            limits.diagnose(&stat, &test_step().origin)
        };
        assert_eq!(diagnose(799), None);
        assert_eq!(diagnose(800).unwrap().number("held"), Some(900));
    }
}
