//! Which way each stack will take to the other nodes. Nothing here does I/O or sets a level.

mod libraries;
mod mpi;
pub mod nccl;

pub mod ping;
mod roles;
mod route;
pub mod summary;
pub mod ucx;

pub use roles::{Ports, Role};
pub use route::{Layer, Obstacle, Route, Transport};

use crate::probe::{Facts, Network};
use crate::workload::{Evidence, Stack};
use protocol::policy::Needs;
use route::Start;

pub struct Forecast<'a> {
    pub network: &'a Network,
    pub ports: Ports<'a>,
    /// One for each stack, with the best evidence first.
    pub routes: Vec<Route<'a>>,
}

impl<'a> Forecast<'a> {
    /// `None` where the network was not read.
    pub fn new(facts: &'a Facts, needs: &Needs) -> Option<Self> {
        let network = facts.network.as_ref()?;
        let ports = Ports::new(&network.fabric.ports);
        let route = |stack: Stack| {
            let start = Start {
                stack,
                evidence: facts.workload.evidence(stack)?,
                network,
                ports: &ports,
                needs,
            };
            let mut route = match stack {
                Stack::Nccl => nccl::route(&start),
                Stack::Mpi => mpi::route(&start, facts),
                Stack::Ucx => ucx::route(&start),
                Stack::Verbs => libraries::verbs_route(&start),
                _ => start.over(Layer::Unknown, |_| true, false),
            };
            route.settle(facts.launch.spans_nodes() || needs.fabric());
            log::debug!(
                "{stack:?} ({:?}) goes through {:?}: {}",
                route.evidence,
                route.layer,
                route.transport
            );
            Some(route)
        };
        let mut routes: Vec<_> = Stack::NETWORK.into_iter().filter_map(route).collect();
        routes.sort_by_key(|route| {
            (
                std::cmp::Reverse(route.evidence),
                !route.stands_for_the_job(),
            )
        });
        Some(Self {
            network,
            ports,
            routes,
        })
    }

    pub fn route(&self, stack: Stack) -> Option<&Route<'a>> {
        self.routes.iter().find(|route| route.stack == stack)
    }

    /// Without those that are there only so that their settings are judged.
    pub fn jobs_routes(&self) -> impl Iterator<Item = &Route<'a>> {
        self.routes
            .iter()
            .filter(|route| route.stands_for_the_job())
    }

    /// The routes from whose ports a need may be met. One library's list takes no port from another.
    pub fn routes_for_needs(&self) -> Vec<&Route<'a>> {
        match self
            .route(Stack::Nccl)
            .filter(|nccl| nccl.evidence >= Evidence::Configured)
        {
            Some(nccl) => vec![nccl],
            None => self.routes.iter().collect(),
        }
    }
}
