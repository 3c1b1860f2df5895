//! Which way each stack will take to the other nodes. Nothing here does I/O or sets a level.

mod libraries;
mod mpi;
mod mpi_layers;
pub mod nccl;
mod open_mpi;
pub mod ping;
mod roles;
mod route;
pub mod summary;
pub mod ucx;
mod ucx_lists;

pub use roles::{Ports, Role};
pub use route::{Layer, Obstacle, Route, Transport};

use crate::probe::{Facts, Network};
use crate::workload::{Evidence, Stack};
use protocol::policy::Needs;
use route::Start;
use std::cmp::Reverse;
/// The node's ports with their roles, and the way that each stack will take over them.
pub struct Forecast<'a> {
    pub network: &'a Network,
    pub ports: Ports<'a>,
    /// Each stack has one route, with the best evidence first.
    pub routes: Vec<Route<'a>>,
}

impl<'a> Forecast<'a> {
    /// Returns `None` where the network was not read.
    pub fn new(facts: &'a Facts, needs: &Needs) -> Option<Self> {
        let network = facts.network.as_ref()?;
        let ports = Ports::new(&network.fabric.ports);
        let mut routes = Vec::new();
        for stack in Stack::NETWORK {
            let Some(evidence) = facts.workload.evidence(stack) else {
                continue;
            };
            let start = Start {
                stack,
                evidence,
                network,
                ports: &ports,
                needs,
            };
            routes.push(follow(&start, facts));
        }
        routes.sort_by_key(|route| (Reverse(route.evidence), !route.stands_for_the_job()));
        Some(Self {
            network,
            ports,
            routes,
        })
    }

    pub fn route(&self, stack: Stack) -> Option<&Route<'a>> {
        self.routes.iter().find(|route| route.stack == stack)
    }

    /// Returns the routes, except those that are there only so that their settings are judged.
    pub fn jobs_routes(&self) -> impl Iterator<Item = &Route<'a>> {
        self.routes
            .iter()
            .filter(|route| route.stands_for_the_job())
    }

    /// The routes from whose ports a need may be met. One library's list takes no port from
    /// another.
    pub fn routes_for_needs(&self) -> Vec<&Route<'a>> {
        if let Some(nccl) = self.route(Stack::Nccl)
            && nccl.evidence >= Evidence::Configured
        {
            return vec![nccl];
        }
        self.routes.iter().collect()
    }
}

/// Follows one stack by its own rules.
fn follow<'a>(start: &Start<'a, '_>, facts: &Facts) -> Route<'a> {
    let stack = start.stack;
    let mut route = match stack {
        Stack::Nccl => nccl::route(start),
        Stack::Mpi => mpi::route(start, facts),
        Stack::Ucx => ucx::route(start),
        Stack::Verbs => libraries::verbs_route(start),
        _ => start.over_any_port(Layer::Unknown),
    };
    route.settle(facts.launch.spans_nodes() || start.needs.fabric());
    log::debug!(
        "{stack:?} ({:?}) goes through {:?}: {}",
        route.evidence,
        route.layer,
        route.transport
    );
    route
}
