//! A node's fabric, as far as it has to agree with the other nodes'. It travels to srun.

use super::roles::{Ports, Role};
use super::route::Route;
use crate::probe::rdma::{Link, Port};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Summary {
    pub ports: Vec<PortSummary>,
    /// The job would use every one of them, and hangs if another node lacks one.
    pub counts_on_all: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortSummary {
    pub name: String,
    pub link: Link,
    pub usable: bool,
    pub gbps: Option<u32>,
}

impl Summary {
    pub fn of(route: &Route, ports: &Ports, counts_on_all: bool) -> Self {
        // A port that looks uncabled here may be in use on all other nodes.
        let is_on_the_fabric = |port: &Port| {
            route
                .counts_on
                .first()
                .is_none_or(|first| first.link == port.link)
        };
        let is_compared = |port: &&&Port| {
            route.counts_on.contains(port)
                || ports.role(port) == Role::Uncabled && is_on_the_fabric(port)
        };
        let ports = route
            .selected
            .iter()
            .filter(is_compared)
            .map(|port| PortSummary {
                name: port.to_string(),
                link: port.link,
                usable: port.usable(),
                gbps: port
                    .gbps()
                    .filter(|_| port.usable())
                    .map(|gbps| gbps as u32),
            });
        Self {
            ports: ports.collect(),
            counts_on_all,
        }
    }
}
