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

/// What will carry a stack's data.
#[derive(Debug, PartialEq)]
pub enum Transport<'a> {
    SharedMemory,
    Rdma(Vec<&'a Port>),
    Tcp,
    Unknown,
    /// The stack finds no network at all, and stops.
    Nothing,
}

/// What keeps a stack from the fabric.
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
    /// The ports that the stack counts on are down or out of reach.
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

impl Obstacle<'_> {
    /// The setting that is in the way, if it is one.
    pub fn setting(&self) -> Option<&Setting> {
        match self {
            Self::ChoseTcp(setting) => Some(setting),
            Self::SelectsNoPort(setting) | Self::LeavesNothing(setting) => Some(setting),
            _ => None,
        }
    }

    pub fn is_a_setting(&self) -> bool {
        self.setting().is_some()
    }
}

/// The way that one stack will take to the other nodes.
#[derive(Debug)]
pub struct Route<'a> {
    pub stack: Stack,
    pub evidence: Evidence,
    pub layer: Layer,
    /// The ports that the stack can drive and that its settings leave it, whatever their state.
    pub selected: Vec<&'a Port>,
    /// The selected ports that the stack would miss. There are none if the node has no fabric for
    /// it.
    pub counts_on: Vec<&'a Port>,
    /// The stack counts only on office-grade Mellanox ports, which some small clusters do use for
    /// RDMA.
    pub is_incidental: bool,
    pub obstacles: Vec<Obstacle<'a>>,
    pub transport: Transport<'a>,
    /// The provider of libibverbs that the stack will load.
    pub provider: Option<&'a str>,
    /// This error kept us from following the stack's libraries to the end.
    pub doubt: Option<&'a Unreadable>,
    /// The stack opens RDMA devices even if all its tasks are on one node.
    pub opens_devices: bool,
}

/// How a stack has come by its ports.
#[derive(Clone, Copy, PartialEq)]
pub enum Chosen {
    /// A setting names the ports, or the layer is made for them. So even an ordinary card counts.
    OnPurpose,
    /// The stack takes whatever it finds.
    ByDefault,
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
    /// Starts a route through `layer`, over the ports that `selects` accepts.
    pub fn over(&self, layer: Layer, selects: impl Fn(&Port) -> bool, chosen: Chosen) -> Route<'a> {
        let mut selected: Vec<_> = self.ports.all().collect();
        selected.retain(|port| selects(port) && self.ports.role(port) != Role::Management);

        let mut counts_on = selected.clone();
        counts_on.retain(|port| self.ports.role(port) == Role::Fabric);
        if counts_on.is_empty() && (chosen == Chosen::OnPurpose || self.needs.fabric()) {
            counts_on.clone_from(&selected);
        }
        let is_incidental = counts_on.is_empty() && self.evidence >= Evidence::Called;
        if is_incidental {
            counts_on.clone_from(&selected);
            counts_on.retain(|port| port.is_mellanox() && port.is_active());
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
        // A port that we could not read may work.
        if self.network.fabric.hidden_ports > 0 {
            return route;
        }
        if self.are_lost(&route.counts_on) {
            route.obstacles.push(Obstacle::PortsLost);
        }
        if route.takes().is_empty() {
            route.transport = Transport::Tcp;
        }
        route
    }

    /// Starts a route through a layer that may take any port.
    pub fn over_any_port(&self, layer: Layer) -> Route<'a> {
        self.over(layer, |_| true, Chosen::ByDefault)
    }

    fn are_lost(&self, ports: &[&Port]) -> bool {
        if ports.is_empty() {
            return false;
        }
        if !ports.iter().any(|port| port.usable()) {
            return true;
        }
        // A stated number of ports replaces our guess.
        self.needs.ports.is_none() && Ports::are_mostly_dead(ports)
    }

    /// Makes a route over TCP. It keeps the fabric's ports, so that a report can still say what is
    /// wrong with them.
    pub fn over_tcp(&self, layer: Layer, why: Obstacle<'a>) -> Route<'a> {
        let mut route = self.over_any_port(layer);
        route.block(why, Transport::Tcp);
        route
    }

    /// Tells whether the fabric has a usable port that a stack can drive.
    pub fn fabric_works(&self, can_drive: impl Fn(&Port) -> bool) -> bool {
        let counts = |port: &Port| self.ports.role(port) == Role::Fabric || self.needs.fabric();
        self.ports
            .all()
            .any(|port| port.usable() && can_drive(port) && counts(port))
    }
}

fn usable<'a>(ports: &[&'a Port]) -> Vec<&'a Port> {
    ports.iter().copied().filter(|port| port.usable()).collect()
}

impl<'a> Route<'a> {
    /// The usable ports that would carry the stack's data.
    pub fn takes(&self) -> Vec<&'a Port> {
        let preferred = usable(&self.counts_on);
        if preferred.is_empty() {
            return usable(&self.selected);
        }
        preferred
    }

    /// Notes an obstacle, and the transport that the stack is left with.
    pub fn block(&mut self, obstacle: Obstacle<'a>, instead: Transport<'a>) {
        self.obstacles.push(obstacle);
        self.transport = instead;
    }

    /// Such a stack stays on TCP whatever becomes of the fabric.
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

    /// Finishes the route, once it is known whether data has to leave the node.
    pub(super) fn settle(&mut self, spans_nodes: bool) {
        let calls_verbs = self.stack == Stack::Verbs;
        let may_use_rdma = matches!(self.transport, Transport::Rdma(_) | Transport::Unknown);
        if !calls_verbs && !may_use_rdma {
            self.opens_devices = false;
        }
        // NCCL starts its network even on one node.
        let nccl_cannot_start = self.layer == Layer::Nccl && self.transport == Transport::Nothing;
        if !spans_nodes && !calls_verbs && !nccl_cannot_start {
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
