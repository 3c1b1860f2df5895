//! Whose memory limit was hit. A level is a place in the list of the step's cgroup and its ancestors.

use crate::kernel_log::kills::{Constraint, Kill};
use crate::memory::kill::Scope;

/// This is the level of `JOB/step_N/user`.
pub const STEP: usize = 0;
/// This is the level of `JOB`. Those above it hold other people's jobs too.
pub const JOB: usize = 2;

/// The limit that has led to a kill.
#[derive(Clone, Copy)]
pub enum Hit {
    Level(usize),
    /// The limit is that of a cgroup inside the step.
    Within,
    Node,
    Numa,
    Unclear,
}

/// What the `oom` counters say at a kill. They cannot tell that the node itself has run out.
pub struct Counted {
    /// This is the lowest level whose own counter has risen since the last kill.
    pub risen: Option<usize>,
    /// The step's counter, which includes the cgroups inside it, has risen.
    pub has_risen_within: bool,
    /// This is the lowest of the job's levels that has ever been hit.
    pub ever_hit: Option<usize>,
}

impl Hit {
    pub fn by_the_counters(counted: &Counted) -> Self {
        if counted.has_risen_within && counted.risen != Some(STEP) {
            return Self::Within;
        }
        // One hit can kill several times, and can have come before we first looked.
        match counted.risen.or(counted.ever_hit) {
            Some(level) => Self::Level(level),
            None => Self::Unclear,
        }
    }

    /// Returns `None` if the kernel's log does not say. `find` places a cgroup among the levels.
    pub fn by_the_log(kill: Option<&Kill>, find: impl FnOnce(&str) -> Self) -> Option<Self> {
        Some(match kill?.constraint.as_ref()? {
            Constraint::Cgroup(cgroup) => find(cgroup),
            Constraint::Node => Self::Node,
            Constraint::Numa => Self::Numa,
        })
    }

    pub fn scope(self) -> Option<Scope> {
        match self {
            Self::Level(..JOB) => Some(Scope::Step),
            Self::Level(JOB) => Some(Scope::Job),
            Self::Level(_) => Some(Scope::Ancestor),
            Self::Within => Some(Scope::Inner),
            Self::Node => Some(Scope::Node),
            Self::Numa => Some(Scope::Numa),
            Self::Unclear => None,
        }
    }

    /// Returns the level, if it is the step's or the job's.
    pub fn own_level(self) -> Option<usize> {
        match self {
            Self::Level(level @ ..=JOB) => Some(level),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope(
        risen: Option<usize>,
        has_risen_within: bool,
        ever_hit: Option<usize>,
    ) -> Option<Scope> {
        Hit::by_the_counters(&Counted {
            risen,
            has_risen_within,
            ever_hit,
        })
        .scope()
    }

    #[test]
    fn a_hit_in_the_step_that_is_not_its_own_is_an_inner_cgroups() {
        assert_eq!(scope(Some(STEP), true, Some(STEP)), Some(Scope::Step));
        assert_eq!(scope(None, true, Some(STEP)), Some(Scope::Inner));
    }

    #[test]
    fn an_earlier_hit_counts_only_without_a_new_one() {
        assert_eq!(
            scope(Some(JOB + 1), false, Some(JOB)),
            Some(Scope::Ancestor)
        );
        assert_eq!(scope(None, false, Some(JOB)), Some(Scope::Job));
        assert_eq!(scope(None, false, None), None);
    }

    #[test]
    fn a_level_above_the_job_is_not_its_own() {
        assert_eq!(Hit::Level(JOB).own_level(), Some(JOB));
        assert_eq!(Hit::Level(JOB + 1).own_level(), None);
    }
}
