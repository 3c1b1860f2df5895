//! When to inspect. Times are multiples of a period on the wall clock, so all nodes of a job pause together.

use crate::prelude::*;

const NOT_BEFORE: Duration = Duration::from_secs(2);
const INSPECTIONS_IN_A_STALL: u64 = 4;
/// An inspection that began this early by the wall clock must not be followed by another at once.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(100);
/// This many seconds without progress are long, however old the step is.
const ALWAYS_LONG: u64 = 600;

/// The times at which a step is inspected.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// The step started at this time since 1970.
    pub started: Duration,
    pub stall: Option<Duration>,
    /// Tests set this, since they cannot wait for minutes.
    pub is_fast: bool,
}

impl Schedule {
    /// Returns the step's age at the next inspection.
    pub fn next_after(self, age: Duration) -> Duration {
        let period = self.period_in_seconds(age);
        let earliest = self.started + age + NOT_BEFORE.saturating_sub(age);
        let periods_gone = (earliest + CLOCK_TOLERANCE).as_secs() / period;
        Duration::from_secs(periods_gone * period + period) - self.started
    }

    fn period_in_seconds(self, age: Duration) -> u64 {
        if self.is_fast {
            return 1;
        }
        // Each period is a multiple of the one before.
        let usual = match age.as_secs() {
            0..20 => 5,
            20..65 => 10,
            _ => 100,
        };
        let Some(stall) = self.stall else {
            return usual;
        };
        usual.min(stall.as_secs() / INSPECTIONS_IN_A_STALL).max(1)
    }

    /// Says whether so long without progress is worth a word at a time limit.
    pub fn is_long(self, still: Duration, age: Duration) -> bool {
        let least_seconds = if self.is_fast { 3 } else { 30 };
        let is_half_its_life = still.as_secs() >= least_seconds && still >= age / 2;
        still.as_secs() >= ALWAYS_LONG || is_half_its_life
    }

    /// Returns how long the last task's exit waits for the inspection after a failure.
    pub fn wait_for_the_last(self) -> Duration {
        Duration::from_secs(if self.is_fast { 4 } else { 1 })
    }

    /// Returns the age at which a job should have used all its nodes.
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
