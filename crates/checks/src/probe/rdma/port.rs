//! What is known of an RDMA port.

use crate::files::{Access, Reading, Unreadable};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// The kind of network that a port belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Link {
    InfiniBand,
    Ethernet,
    Efa,
    OmniPath,
    Slingshot,
    Other,
}

impl Link {
    /// Whether NCCL's and UCX's own verbs code can drive it.
    pub fn is_plain_verbs(self) -> bool {
        matches!(self, Self::InfiniBand | Self::Ethernet | Self::OmniPath)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "RoCE",
            Self::Efa => "EFA",
            Self::OmniPath => "Omni-Path",
            Self::Slingshot => "Slingshot",
            Self::Other => "RDMA",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Active,
    /// The cable is in and the link is up, but no subnet manager has set the port up.
    Stuck,
    /// The port has no link, although it is meant to have one.
    Down,
    /// No cable module is plugged in, or its Ethernet interface was never brought up.
    Unused,
}

/// A file in /dev, and whether the job may open it.
#[derive(Clone, Debug)]
pub struct DeviceFile {
    pub path: String,
    pub access: Access,
}

/// One port of an RDMA device.
#[derive(Clone, Debug)]
pub struct Port {
    pub device: String,
    pub number: u32,
    /// The name of the libibverbs provider that drives it, where that is known.
    pub provider: Option<&'static str>,
    /// The card's model.
    pub page: Option<String>,
    pub is_iwarp: bool,
    pub link: Link,
    pub state: State,
    /// The state as sysfs has it, such as `DOWN, Polling`.
    pub state_text: String,
    /// The rate in Gb/s. For a port that is not active, it is only a hint of what the card can do.
    pub rate: Reading<Option<f64>>,
    /// The device file. It is `None` if the kernel offers no verbs interface for the device.
    pub node: Option<String>,
    pub access: Access,
    /// Omni-Path's own device file, through which PSM2 bypasses verbs.
    pub native: Option<DeviceFile>,
    /// For each GID index that the job names: whether the entry is filled in.
    pub gids: BTreeMap<u32, Reading<bool>>,
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.state == State::Active
    }

    /// Whether the port is active, and its device file can be opened.
    pub fn usable(&self) -> bool {
        self.is_active() && self.access.may_open()
    }

    /// The rate of an active port.
    pub fn gbps(&self) -> Option<f64> {
        if !self.is_active() {
            return None;
        }
        *self.rate.as_ref().ok()?
    }

    pub fn is_mellanox(&self) -> bool {
        matches!(self.provider, Some("mlx4" | "mlx5"))
    }
}

impl PartialEq for Port {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number && self.device == other.device
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

/// All the RDMA ports that can be seen.
#[derive(Clone, Debug, Default)]
pub struct Fabric {
    pub ports: Vec<Port>,
    /// Each hides a port or a device, which may be the one that a job would miss.
    pub unreadable: Vec<Unreadable>,
    /// How many ports those may hide.
    pub hidden_ports: usize,
}
