//! What would come of opening a file.

use super::reading::Unreadable;
use serde::{Deserialize, Serialize};

/// Whether a file may be read and written, and if not, why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Access {
    Granted,
    Missing,
    Denied {
        mode: u32,
    },
    /// The device cgroup forbids it, whatever the mode.
    Filtered,
    ReadOnly,
    /// It lies on a mount on which no device works.
    NoDev,
    Unknown(Unreadable),
}

impl Access {
    /// What cannot be told gets the benefit of the doubt.
    pub fn may_open(&self) -> bool {
        matches!(self, Self::Granted | Self::Unknown(_))
    }
}
