//! Slurm's states of jobs and steps.

use serde::{Serialize, Serializer};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    BootFail,
    Cancelled,
    Completed,
    Completing,
    Configuring,
    Deadline,
    Failed,
    NodeFail,
    OutOfMemory,
    Pending,
    Preempted,
    Requeued,
    Running,
    Suspended,
    Timeout,
    /// Slurm knows nothing of the job.
    Forgotten,
    /// Any other state is kept as Slurm wrote it.
    Other(String),
}

impl State {
    const KNOWN: [Self; 16] = [
        Self::BootFail,
        Self::Cancelled,
        Self::Completed,
        Self::Completing,
        Self::Configuring,
        Self::Deadline,
        Self::Failed,
        Self::NodeFail,
        Self::OutOfMemory,
        Self::Pending,
        Self::Preempted,
        Self::Requeued,
        Self::Running,
        Self::Suspended,
        Self::Timeout,
        Self::Forgotten,
    ];

    /// Returns the word that squeue and sacct print.
    pub fn name(&self) -> &str {
        match self {
            Self::BootFail => "BOOT_FAIL",
            Self::Cancelled => "CANCELLED",
            Self::Completed => "COMPLETED",
            Self::Completing => "COMPLETING",
            Self::Configuring => "CONFIGURING",
            Self::Deadline => "DEADLINE",
            Self::Failed => "FAILED",
            Self::NodeFail => "NODE_FAIL",
            Self::OutOfMemory => "OUT_OF_MEMORY",
            Self::Pending => "PENDING",
            Self::Preempted => "PREEMPTED",
            Self::Requeued => "REQUEUED",
            Self::Running => "RUNNING",
            Self::Suspended => "SUSPENDED",
            Self::Timeout => "TIMEOUT",
            Self::Forgotten => "UNKNOWN",
            Self::Other(name) => name,
        }
    }

    /// A state is bad unless it is known to be harmless.
    pub fn is_bad(&self) -> bool {
        !matches!(
            self,
            Self::Completed
                | Self::Completing
                | Self::Pending
                | Self::Configuring
                | Self::Running
                | Self::Suspended
                | Self::Requeued
        )
    }
}

impl Default for State {
    fn default() -> Self {
        Self::Other(String::new())
    }
}

impl From<&str> for State {
    fn from(name: &str) -> Self {
        let known = Self::KNOWN.into_iter().find(|state| state.name() == name);
        known.unwrap_or_else(|| Self::Other(name.into()))
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for State {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_prints_as_slurm_wrote_it_even_if_it_is_not_known() {
        assert_eq!(State::from("NODE_FAIL"), State::NodeFail);
        for name in ["NODE_FAIL", "SPECIAL_EXIT"] {
            assert_eq!(format!("{:<13}", State::from(name)), format!("{name:<13}"));
        }
    }
}
