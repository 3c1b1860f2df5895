//! The end of a wait for an answer.

use crate::history::Moment;
use crate::prelude::*;

const CHECKS: u32 = 3;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A deadline that passes only after it has been checked three times, with a pause in between.
///
/// A job that is short of memory can hold the watcher up for any length of time. The answer may then have come long
/// ago, and only be unread. Such a hold-up uses one check, and the watcher reads the answer before the next.
#[derive(Clone, Copy)]
pub struct Deadline {
    next_check: Moment,
    pause: Duration,
    checks_left: u32,
}

impl Deadline {
    /// If each check is on time, the deadline passes `length` after `now`.
    pub fn after(length: Duration, now: Moment) -> Self {
        let pause = LONGEST_PAUSE.min(length / CHECKS);
        Self {
            next_check: now + length - pause * (CHECKS - 1),
            pause,
            checks_left: CHECKS,
        }
    }

    pub fn next_check(self) -> Moment {
        self.next_check
    }

    /// Returns whether the deadline has passed. A check before its time does not count.
    pub fn check(&mut self, now: Moment) -> bool {
        if self.checks_left > 0 && self.next_check <= now {
            self.checks_left -= 1;
            self.next_check = now + self.pause;
        }
        self.checks_left == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end_with_checks_on_time(mut deadline: Deadline) -> Moment {
        loop {
            let now = deadline.next_check();
            if deadline.check(now) {
                return now;
            }
        }
    }

    #[test]
    fn checks_that_are_on_time_keep_the_length() {
        let start = Duration::from_secs(7);
        for length in [0, 1, 3, 25].map(Duration::from_secs) {
            let deadline = Deadline::after(length, start);
            assert_eq!(end_with_checks_on_time(deadline), start + length);
        }
    }

    #[test]
    fn a_hold_up_uses_only_one_check() {
        let mut deadline = Deadline::after(Duration::from_secs(25), Moment::ZERO);
        let late = Duration::from_secs(60);
        for _ in 0..10 {
            assert!(!deadline.check(late));
        }
        assert_eq!(end_with_checks_on_time(deadline), Duration::from_secs(62));
    }
}
