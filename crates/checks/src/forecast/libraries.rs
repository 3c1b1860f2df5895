//! Follows a route through libibverbs and its provider, where a missing piece means TCP and no
//! error.

use super::route::{Chosen, Layer, Obstacle, Route, Start, Transport};
use crate::probe::rdma::{Link, Port};
use crate::probe::verbs::{Layout, Provider, Verbs};
use crate::workload::Evidence;

/// Makes the route of a program that calls libibverbs itself.
pub fn verbs_route<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let has_verbs = |port: &Port| port.link != Link::Slingshot;
    let mut route = start.over(Layer::Verbs, has_verbs, Chosen::ByDefault);
    route.opens_devices = start.evidence >= Evidence::Called;
    follow(&mut route, start.network.libraries.verbs.as_ref());
    route
}

/// Settles a transport that is still unknown, as far as the libraries tell it.
pub fn follow<'a>(route: &mut Route<'a>, verbs: Option<&'a Verbs>) {
    let Some(verbs) = verbs else {
        return;
    };
    if route.transport != Transport::Unknown || !goes_through_libibverbs(route, verbs) {
        return;
    }
    if let Err(name) = &verbs.library {
        route.block(Obstacle::NoLibibverbs(name), Transport::Tcp);
        return;
    }
    if route.layer == Layer::Ucx
        && let Some(Err(name)) = &verbs.ucx_module
    {
        route.block(Obstacle::NoUcxModule(name), Transport::Tcp);
        return;
    }
    match &verbs.layout {
        Some(Ok(layout)) => follow_providers(route, verbs, layout),
        Some(Err(error)) => route.doubt = Some(error),
        None => {}
    }
}

fn goes_through_libibverbs(route: &Route, verbs: &Verbs) -> bool {
    let ports = route.takes();
    let has_link = |link: Link| ports.iter().any(|port| port.link == link);
    // libfabric may have EFA's provider built in, and then needs no libibverbs.
    let through_libfabric = has_link(Link::Efa) && verbs.library.is_ok();
    let has_plain_verbs = has_link(Link::InfiniBand) || has_link(Link::Ethernet);
    through_libfabric || (has_plain_verbs && route.layer != Layer::Unknown)
}

/// A port, and the provider of libibverbs that drives it.
struct Driven<'a> {
    port: &'a Port,
    name: &'a str,
    state: &'a Provider,
}

/// Returns `None` if the provider of any port is unknown.
fn providers_of<'a>(ports: Vec<&'a Port>, verbs: &'a Verbs) -> Option<Vec<Driven<'a>>> {
    let mut driven = Vec::new();
    for port in ports {
        let (name, state) = verbs.providers.get_key_value(port.provider?)?;
        driven.push(Driven { port, name, state });
    }
    Some(driven)
}

fn follow_providers<'a>(route: &mut Route<'a>, verbs: &'a Verbs, layout: &'a Layout) {
    let Some(driven) = providers_of(route.takes(), verbs) else {
        return;
    };
    let served: Vec<_> = driven
        .iter()
        .filter(|driven| matches!(driven.state, Provider::Loads(_)))
        .collect();
    if let Some(first) = served.first() {
        route.provider = Some(first.name);
        if route.layer != Layer::Unknown {
            route.transport = Transport::Rdma(served.iter().map(|driven| driven.port).collect());
        }
    } else if let Some(&Driven { name, state, .. }) = driven.first() {
        let obstacle = Obstacle::NoProvider {
            name,
            state,
            layout,
        };
        route.block(obstacle, Transport::Tcp);
    }
}
