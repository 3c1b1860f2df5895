//! A node's fabric, as far as it has to agree with the other nodes'. It travels to srun.

use super::roles::{Ports, Role};
use super::route::Route;
use crate::probe::rdma::{Link, Port};
use serde::{Deserialize, Serialize};

/// The ports of one node that srun compares with those of the others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Summary {
    pub ports: Vec<PortSummary>,
    /// The job would use every one of the ports, and hangs if another node lacks one.
    pub counts_on_all: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortSummary {
    pub name: String,
    pub link: Link,
    pub usable: bool,
    /// This is `None` for a port that cannot be used, or whose rate is unknown.
    pub gbps: Option<u32>,
}

impl Summary {
    /// Sums up the ports that `route` counts on.
    pub fn of(route: &Route, ports: &Ports, counts_on_all: bool) -> Self {
        let fabrics_link = route.counts_on.first().map(|port| port.link);
        let mut compared = Vec::new();
        for port in &route.selected {
            // A port that looks uncabled here may be in use on all other nodes.
            let may_be_missed = ports.role(port) == Role::Uncabled
                && fabrics_link.is_none_or(|link| link == port.link);
            if route.counts_on.contains(port) || may_be_missed {
                compared.push(PortSummary::of(port));
            }
        }
        Self {
            ports: compared,
            counts_on_all,
        }
    }
}

impl PortSummary {
    fn of(port: &Port) -> Self {
        let usable = port.usable();
        let gbps = if usable { port.gbps() } else { None };
        Self {
            name: port.to_string(),
            link: port.link,
            usable,
            gbps: gbps.map(|gbps| gbps as u32),
        }
    }
}
