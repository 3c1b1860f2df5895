//! The four verdicts on how much a fault counts.

use protocol::finding::Level;

/// How much a fault may count for a job.
#[derive(Clone, Copy)]
pub struct Weight {
    /// The finding is lowered to this level.
    pub highest: Level,
    /// The fault is too doubtful for the default mode, which nobody asked for.
    pub is_quiet: bool,
}

/// The fault keeps its level, so it may be a FAIL.
pub const FULL: Weight = Weight {
    highest: Level::Fail,
    is_quiet: false,
};
/// The fault is at most a WARN.
pub const WARN: Weight = Weight {
    highest: Level::Warn,
    is_quiet: false,
};
/// The fault is at most a WARN, and is shown only under `strict` and `report`.
pub const QUIET: Weight = Weight {
    highest: Level::Warn,
    is_quiet: true,
};
/// The fault is not mentioned as a problem.
pub const IRRELEVANT: Weight = Weight {
    highest: Level::Skip,
    is_quiet: true,
};

impl Weight {
    /// Applies both weights: the lower level wins, and either can make the fault quiet.
    pub fn and(self, other: Self) -> Self {
        Self {
            highest: self.highest.min(other.highest),
            is_quiet: self.is_quiet || other.is_quiet,
        }
    }
}
