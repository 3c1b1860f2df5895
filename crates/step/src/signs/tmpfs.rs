//! How full a tmpfs is, and whether it can be the one that holds a job's files.

use crate::memory::kill::Details;

/// The size of a file system and what is left of it, in bytes.
#[derive(Clone, Copy)]
pub struct Room {
    pub size: u64,
    pub free: u64,
    pub has_inodes: bool,
}

impl Room {
    pub fn used(self) -> u64 {
        self.size.saturating_sub(self.free)
    }
}

/// The bytes of a job's files in memory at a kill, by who wrote them.
pub struct JobFiles {
    own: u64,
    leftover: u64,
}

impl JobFiles {
    pub fn at(kill: &Details) -> Self {
        Self {
            own: kill.files().saturating_sub(kill.leftover),
            leftover: kill.leftover,
        }
    }

    /// Says whether a tmpfs may hold most of them: those of this step, or else those that were there before it.
    pub fn may_lie_in(&self, used_at_first: u64, used_now: impl FnOnce() -> u64) -> bool {
        if self.own >= self.leftover {
            used_now().saturating_sub(used_at_first) >= self.own / 2
        } else {
            used_at_first >= self.leftover / 2
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steps_own_files_lie_where_use_has_grown() {
        let files = JobFiles {
            own: 100,
            leftover: 10,
        };
        assert!(files.may_lie_in(500, || 550));
        assert!(!files.may_lie_in(500, || 549));
    }

    #[test]
    fn leftovers_lie_where_much_was_used_from_the_start() {
        let files = JobFiles {
            own: 10,
            leftover: 100,
        };
        assert!(files.may_lie_in(50, || unreachable!()));
        assert!(!files.may_lie_in(49, || unreachable!()));
    }
}
