//! Whether the step's memory has grown steadily for its whole run, as it does with a leak.

use crate::prelude::*;

const MOST_SAMPLES: usize = 64;
const LEAST_SAMPLES: usize = 6;
const PARTS: u32 = 3;

/// The step's age, and its processes' memory then.
#[derive(Default)]
pub struct Growth(Vec<(Duration, u64)>);

impl Growth {
    pub fn add(&mut self, age: Duration, bytes: u64) {
        if self.0.len() >= MOST_SAMPLES {
            // The one that is nearest to its neighbour says least.
            let gap = |index: &usize| self.0[index + 1].0 - self.0[index - 1].0;
            self.0
                .remove((1..MOST_SAMPLES - 1).min_by_key(gap).unwrap_or(1));
        }
        self.0.push((age, bytes));
    }

    /// From how much to how much, and in what time, if it grew in every part of the run.
    pub fn steady(&self) -> Option<(u64, u64, Duration)> {
        let (&(start, first), &(end, last)) = (self.0.first()?, self.0.last()?);
        let at = |part: u32| {
            self.0
                .iter()
                .find(|(age, _)| *age >= start + (end - start) * part / PARTS)
                .map_or(last, |(_, bytes)| *bytes)
        };
        let grown = last.checked_sub(first).filter(|grown| *grown >= last / 4)?;
        let grew_in = |part: u32| at(part + 1).saturating_sub(at(part)) >= grown / 8;
        (self.0.len() >= LEAST_SAMPLES && grown > 0 && (0..PARTS).all(grew_in)).then_some((
            first,
            last,
            end - start,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_steady(samples: u64, bytes: impl Fn(u64) -> u64) -> bool {
        let mut growth = Growth::default();
        (0..samples)
            .for_each(|sample| growth.add(Duration::from_secs(100 * sample), bytes(sample)));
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
