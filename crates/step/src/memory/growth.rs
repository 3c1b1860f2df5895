//! Whether the step's memory has grown steadily for its whole run, as it does with a leak.

use crate::prelude::*;

const MOST_SAMPLES: usize = 64;
const LEAST_SAMPLES: usize = 6;
/// The run is cut into so many parts of equal length, and memory must have grown in each.
const PARTS: u32 = 3;

/// The memory of the step's processes at one age of the step.
struct Point {
    age: Duration,
    bytes: u64,
}

/// Samples of the step's memory, spread over its whole run.
#[derive(Default)]
pub struct Growth {
    points: Vec<Point>,
}

impl Growth {
    pub fn add(&mut self, age: Duration, bytes: u64) {
        if self.points.len() >= MOST_SAMPLES {
            self.drop_a_point();
        }
        self.points.push(Point { age, bytes });
    }

    /// The point that is nearest to its neighbours says least. The first and the last always stay.
    fn drop_a_point(&mut self) {
        let gap = |index: &usize| self.points[index + 1].age - self.points[index - 1].age;
        let nearest = (1..MOST_SAMPLES - 1).min_by_key(gap).unwrap_or(1);
        self.points.remove(nearest);
    }

    /// Returns from how much to how much memory grew, and in what time, if it grew in every part of the run.
    pub fn steady(&self) -> Option<(u64, u64, Duration)> {
        if self.points.len() < LEAST_SAMPLES {
            return None;
        }
        let first = self.points.first()?;
        let last = self.points.last()?;
        let grown = last.bytes.saturating_sub(first.bytes);
        if grown == 0 || grown < last.bytes / 4 {
            return None;
        }

        let run = last.age - first.age;
        let bytes_at_start_of = |part: u32| {
            let age = first.age + run * part / PARTS;
            let point = self.points.iter().find(|point| point.age >= age);
            point.unwrap_or(last).bytes
        };
        for part in 0..PARTS {
            let grown_in_part = bytes_at_start_of(part + 1).saturating_sub(bytes_at_start_of(part));
            if grown_in_part < grown / 8 {
                return None;
            }
        }
        Some((first.bytes, last.bytes, run))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_steady(samples: u64, bytes: impl Fn(u64) -> u64) -> bool {
        let mut growth = Growth::default();
        for sample in 0..samples {
            growth.add(Duration::from_secs(100 * sample), bytes(sample));
        }
        growth.steady().is_some()
    }

    #[test]
    fn a_slope_is_steady_and_a_step_or_a_short_ramp_is_not() {
        assert!(is_steady(2000, |sample| 500 + sample + sample % 7));
        assert!(!is_steady(2000, |sample| if sample < 1900 {
            500
        } else {
            5000
        }));
        assert!(!is_steady(2000, |sample| sample.min(100)));
        assert!(!is_steady(2000, |sample| 50_000 + sample));
        assert!(!is_steady(3, |sample| 100 * sample));
    }
}
