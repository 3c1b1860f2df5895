//! One stack's way to the other nodes, and what stands in it.

use super::roles::{Ports, Role};
use crate::files::Unreadable;
use crate::probe::Network;
use crate::probe::rdma::{Link, Port};
use crate::probe::verbs::{Layout, Provider};
use crate::workload::settings::Setting;
use crate::workload::{Evidence, Stack};
use protocol::finding::text::list;
use protocol::policy::Needs;
use std::fmt;

/// What talks to the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    Nccl,
    Ucx,
    Verbs,
    Psm2,
    /// libfabric and others, whose choice cannot be told from files.
    Unknown,
    Sockets,
}

#[derive(Debug, PartialEq)]
pub enum Transport<'a> {
    SharedMemory,
    Rdma(Vec<&'a Port>),
    Tcp,
    Unknown,
    /// The stack finds no network at all, and stops.
    Nothing,
}

#[derive(Debug)]
pub enum Obstacle<'a> {
    /// This setting asks for TCP.
    ChoseTcp(Setting),
    /// The MPI has no faster transport, or has them all turned off.
    BuiltForTcp,
    /// Open MPI takes UCX by itself only on Mellanox's adapters.
    PassesOverUcx,
    /// This list leaves none of the fabric's ports.
    SelectsNoPort(&'a Setting),
    /// This setting leaves the stack no network at all.
    LeavesNothing(&'a Setting),
    /// The ports that it counts on are down or out of reach.
    PortsLost,
    NoNativeDevice,
    NoLibibverbs(&'a str),
    NoUcxModule(&'a str),
    NoProvider {
        name: &'a str,
        state: &'a Provider,
        layout: &'a Layout,
    },
    NoPlugin(Link),
}

#[derive(Debug)]
pub struct Route<'a> {
    pub stack: Stack,
    pub evidence: Evidence,
    pub layer: Layer,
    /// The ports that it can drive and that its settings leave it, whatever their state.
    pub selected: Vec<&'a Port>,
    /// Those that it would miss. Empty if the node has no fabric for it.
    pub counts_on: Vec<&'a Port>,
    /// Those are only office-grade Mellanox ports, which some small clusters do use for RDMA.
    pub is_incidental: bool,
    pub obstacles: Vec<Obstacle<'a>>,
    pub transport: Transport<'a>,
    /// The provider of libibverbs that it will load.
    pub provider: Option<&'a str>,
    /// Why its libraries could not be followed to the end.
    pub doubt: Option<&'a Unreadable>,
    /// It opens RDMA devices even if all its tasks are on one node.
    pub opens_devices: bool,
}

/// What each stack's rules start from.
pub struct Start<'a, 'b> {
    pub stack: Stack,
    pub evidence: Evidence,
    pub network: &'a Network,
    pub ports: &'b Ports<'a>,
    pub needs: &'b Needs,
}

impl<'a> Start<'a, '_> {
    /// `is_listed`: a setting names the ports, and so makes even an ordinary card count.
    pub fn over(
        &self,
        layer: Layer,
        selects: impl Fn(&Port) -> bool,
        is_listed: bool,
    ) -> Route<'a> {
        let selected: Vec<_> = self
            .ports
            .all()
            .filter(|port| selects(port) && self.ports.role(port) != Role::Management)
            .collect();
        let mut counts_on: Vec<_> = selected
            .iter()
            .copied()
            .filter(|port| self.ports.role(port) == Role::Fabric)
            .collect();
        if counts_on.is_empty() && (is_listed || self.needs.fabric()) {
            counts_on.clone_from(&selected);
        }
        let is_incidental = counts_on.is_empty() && self.evidence >= Evidence::Called;
        if is_incidental {
            counts_on.extend(
                selected
                    .iter()
                    .filter(|port| port.is_mellanox() && port.is_active()),
            );
        }
        let mut route = Route {
            stack: self.stack,
            evidence: self.evidence,
            layer,
            selected,
            counts_on,
            is_incidental,
            obstacles: Vec::new(),
            transport: Transport::Unknown,
            provider: None,
            doubt: None,
            opens_devices: false,
        };
        let is_lost = !route.counts_on.iter().any(|port| port.usable())
            // A stated number of ports replaces our guess.
            || self.needs.ports.is_none() && Ports::are_mostly_dead(&route.counts_on);
        if self.network.fabric.hidden_ports == 0 {
            route
                .obstacles
                .extend((is_lost && !route.counts_on.is_empty()).then_some(Obstacle::PortsLost));
            if route.takes().is_empty() {
                route.transport = Transport::Tcp;
            }
        }
        route
    }

    /// Keeps the fabric's ports, so that a report can still say what is wrong with them.
    pub fn over_tcp(&self, layer: Layer, why: Obstacle<'a>) -> Route<'a> {
        let mut route = self.over(layer, |_| true, false);
        route.block(why, Transport::Tcp);
        route
    }

    pub fn fabric_works(&self, can_drive: impl Fn(&Port) -> bool) -> bool {
        let counts = |port: &Port| self.ports.role(port) == Role::Fabric || self.needs.fabric();
        self.ports
            .all()
            .any(|port| port.usable() && can_drive(port) && counts(port))
    }
}

impl<'a> Route<'a> {
    /// The usable ports that would carry its data.
    pub fn takes(&self) -> Vec<&'a Port> {
        let usable = |ports: &[&'a Port]| {
            ports
                .iter()
                .copied()
                .filter(|port| port.usable())
                .collect::<Vec<_>>()
        };
        Some(usable(&self.counts_on))
            .filter(|ports| !ports.is_empty())
            .unwrap_or_else(|| usable(&self.selected))
    }

    pub fn block(&mut self, obstacle: Obstacle<'a>, instead: Transport<'a>) {
        self.obstacles.push(obstacle);
        self.transport = instead;
    }

    /// It stays on TCP whatever becomes of the fabric.
    pub fn forgoes_rdma(&self) -> bool {
        self.layer == Layer::Sockets
            || self
                .obstacles
                .iter()
                .any(|obstacle| matches!(obstacle, Obstacle::ChoseTcp(_)))
    }

    /// NCCL and UCX may be guessed only so that their settings are judged.
    pub fn stands_for_the_job(&self) -> bool {
        self.evidence > Evidence::Guessed || self.stack == Stack::Unnamed
    }

    pub(super) fn settle(&mut self, spans_nodes: bool) {
        self.opens_devices &= self.stack == Stack::Verbs
            || matches!(self.transport, Transport::Rdma(_) | Transport::Unknown);
        // NCCL starts its network even on one node.
        let needs_network = self.stack == Stack::Verbs
            || self.layer == Layer::Nccl && self.transport == Transport::Nothing;
        if !spans_nodes && !needs_network {
            self.transport = Transport::SharedMemory;
        }
    }
}

impl fmt::Display for Transport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SharedMemory => f.write_str("shared memory"),
            Self::Rdma(ports) => write!(f, "RDMA on {}", list(ports)),
            Self::Tcp => f.write_str("TCP"),
            Self::Unknown => f.write_str("an unknown transport"),
            Self::Nothing => f.write_str("no network"),
        }
    }
}
