//! Keeps a source that wakes us for nothing from taking a core.

use std::time::{Duration, Instant};

/// This many useless wake-ups may come at once.
const BURST: u32 = 20;

/// After a burst, it allows one wake-up in each `pause`.
pub struct Limiter {
    pause: Duration,
    /// When all wake-ups so far will have been paid for, at one `pause` each.
    paid_at: Instant,
}

impl Limiter {
    pub fn new(pause: Duration, now: Instant) -> Self {
        Self {
            pause,
            paid_at: now,
        }
    }

    pub fn woke_in_vain(&mut self, now: Instant) {
        self.paid_at = self.paid_at.max(now) + self.pause;
    }

    pub fn reset(&mut self, now: Instant) {
        self.paid_at = now;
    }

    pub fn rests_until(&self, now: Instant) -> Option<Instant> {
        let excess = self
            .paid_at
            .saturating_duration_since(now)
            .saturating_sub(self.pause * (BURST - 1));
        if excess.is_zero() {
            return None;
        }
        Some(now + excess)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_the_rest_take_turns_until_one_is_of_use() {
        let (pause, start) = (Duration::from_millis(200), Instant::now());
        let mut limiter = Limiter::new(pause, start);
        for _ in 0..BURST {
            assert_eq!(limiter.rests_until(start), None);
            limiter.woke_in_vain(start);
        }
        for turn in 1..5 {
            assert_eq!(limiter.rests_until(start), Some(start + pause * turn));
            limiter.woke_in_vain(start + pause * turn);
        }
        limiter.reset(start);
        assert_eq!(limiter.rests_until(start), None);
    }
}
