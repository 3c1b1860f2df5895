//! Follows a route through libibverbs and its provider, where a missing piece means TCP and no error.

use super::route::{Layer, Obstacle, Route, Start, Transport};
use crate::probe::rdma::Link;
use crate::probe::verbs::{Provider, Verbs};
use crate::workload::Evidence;

/// For a program that calls libibverbs itself.
pub fn verbs_route<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let mut route = start.over(Layer::Verbs, |port| port.link != Link::Slingshot, false);
    route.opens_devices = start.evidence >= Evidence::Called;
    follow(&mut route, start.network.libraries.verbs.as_ref());
    route
}

pub fn follow<'a>(route: &mut Route<'a>, verbs: Option<&'a Verbs>) {
    let ports = route.takes();
    let Some(verbs) = verbs.filter(|_| route.transport == Transport::Unknown) else {
        return;
    };
    let has_link = |links: &[Link]| ports.iter().any(|port| links.contains(&port.link));
    // libfabric may have EFA's provider built in, and then needs no libibverbs.
    let through_libfabric = has_link(&[Link::Efa]) && verbs.library.is_ok();
    let through_verbs =
        has_link(&[Link::InfiniBand, Link::Ethernet]) && route.layer != Layer::Unknown;
    if !through_libfabric && !through_verbs {
        return;
    }
    if let Err(name) = &verbs.library {
        return route.block(Obstacle::NoLibibverbs(name), Transport::Tcp);
    }
    if let (Layer::Ucx, Some(Err(name))) = (route.layer, &verbs.ucx_module) {
        return route.block(Obstacle::NoUcxModule(name), Transport::Tcp);
    }
    let layout = match &verbs.layout {
        Some(Ok(layout)) => layout,
        Some(Err(error)) => return route.doubt = Some(error),
        None => return,
    };
    let provider = |name: Option<&str>| verbs.providers.get_key_value(name?);
    let Some(states) = ports
        .iter()
        .map(|port| provider(port.provider))
        .collect::<Option<Vec<_>>>()
    else {
        return;
    };
    let loads = |state: &Provider| matches!(state, Provider::Loads(_));
    if let Some((name, _)) = states.iter().find(|(_, state)| loads(state)) {
        let served = ports
            .iter()
            .zip(&states)
            .filter(|(_, (_, state))| loads(state));
        route.provider = Some(name);
        if route.layer != Layer::Unknown {
            route.transport = Transport::Rdma(served.map(|(port, _)| *port).collect());
        }
    } else if let Some((name, state)) = states.first() {
        route.block(
            Obstacle::NoProvider {
                name,
                state,
                layout,
            },
            Transport::Tcp,
        );
    }
}
