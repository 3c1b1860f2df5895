//! When to inspect. Times are multiples of a period on the wall clock, so all nodes of a job pause together.

use crate::prelude::*;

const NOT_BEFORE: Duration = Duration::from_secs(2);
/// Up to this age of the step, this period. Each is a multiple of the one before.
const PERIODS: [(u64, u64); 3] = [(20, 5), (65, 10), (u64::MAX, 100)];
const INSPECTIONS_IN_A_STALL: u64 = 4;

#[derive(Clone, Copy)]
pub struct Schedule {
    /// The time since 1970 at which the step started.
    pub started: Duration,
    pub stall: Option<Duration>,
    /// For tests, which cannot wait for minutes.
    pub is_fast: bool,
}

impl Schedule {
    /// The step's age at the next one.
    pub fn next_after(self, age: Duration) -> Duration {
        let wall = self.started + age;
        let usual = PERIODS
            .iter()
            .find(|(up_to, _)| age.as_secs() < *up_to)
            .map_or(1, |(_, period)| *period);
        let for_stall = self
            .stall
            .map_or(usual, |stall| stall.as_secs() / INSPECTIONS_IN_A_STALL);
        let period = if self.is_fast {
            1
        } else {
            usual.min(for_stall).max(1)
        };
        let earliest = wall + NOT_BEFORE.saturating_sub(age);
        // One that began a moment early by the wall clock must not be followed by another at once.
        let next = (earliest + Duration::from_millis(100)).as_secs() / period * period + period;
        Duration::from_secs(next) - self.started
    }

    /// Whether so long without progress is worth a word at a time limit.
    pub fn is_long(self, still: Duration, age: Duration) -> bool {
        let least = if self.is_fast { 3 } else { 30 };
        still.as_secs() >= 600 || still.as_secs() >= least && still >= age / 2
    }

    /// How long the last task's exit waits for the inspection after a failure.
    pub fn wait_for_the_last(self) -> Duration {
        Duration::from_secs(if self.is_fast { 4 } else { 1 })
    }

    /// The age at which a job should have used all its nodes.
    pub fn idle_after(self) -> Duration {
        Duration::from_secs(if self.is_fast { 8 } else { 600 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ages of the inspections in the first hour.
    fn inspections(start: Duration, stall: Option<Duration>) -> Vec<Duration> {
        let schedule = Schedule {
            started: start,
            stall,
            is_fast: false,
        };
        let next = |age: &Duration| Some(schedule.next_after(*age));
        core::iter::successors(Some(Duration::ZERO), next)
            .skip(1)
            .take_while(|age| age.as_secs() < 3600)
            .collect()
    }

    #[test]
    fn inspections_come_soon_enough_and_at_the_same_moments_on_all_nodes() {
        for start in (0..1000).map(|tenth| Duration::from_millis(1_800_000_000_000 + tenth * 100)) {
            let ages = inspections(start, None);
            assert!((2..8).contains(&ages[0].as_secs()), "{ages:?}");
            for pair in ages.windows(2) {
                let longest = if pair[0].as_secs() < 60 { 10 } else { 100 };
                assert!(
                    pair[1] - pair[0] <= Duration::from_secs(longest),
                    "{ages:?}"
                );
            }
            assert!(
                ages.iter()
                    .all(|age| (start + *age).as_millis() % 5000 == 0)
            );
            assert!(ages.iter().filter(|age| age.as_secs() < 600).count() <= 16);
        }
    }

    #[test]
    fn a_short_stall_gets_more_inspections() {
        let ages = inspections(
            Duration::from_secs(1_800_000_000),
            Some(Duration::from_secs(60)),
        );
        assert!(
            ages.windows(2)
                .all(|pair| pair[1] - pair[0] <= Duration::from_secs(15))
        );
    }
}
