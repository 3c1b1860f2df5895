//! The ports that NCCL will choose, by NCCL's own rules.

use super::libraries;
use super::roles::Role;
use super::route::{Chosen, Layer, Obstacle, Route, Start, Transport};
use crate::probe::Network;
use crate::probe::rdma::{Link, Port};
use crate::workload::nccl_list::{Filter, parse_number};
use crate::workload::settings::{Setting, Settings};

fn adapter_filter(network: &Network) -> Filter<'_> {
    Filter::of_adapters(network.nccl.value("NCCL_IB_HCA").unwrap_or_default())
}

/// NCCL lists iWARP ports, but cannot connect over them.
pub fn can_drive(port: &Port) -> bool {
    port.link.is_plain_verbs() && !port.is_iwarp
}

fn needs_plugin(port: &Port) -> bool {
    matches!(port.link, Link::Efa | Link::Slingshot)
}

/// Returns the ports of each item of `NCCL_IB_HCA` that spells out a device.
pub fn named_ports(network: &Network) -> Vec<Vec<&Port>> {
    let filter = adapter_filter(network);
    if filter.excludes {
        return Vec::new();
    }
    let mut named = Vec::new();
    for (name, number) in &filter.items {
        let is_named = |port: &&Port| {
            port.device == *name && number.is_none_or(|number| number == i64::from(port.number))
        };
        named.push(network.fabric.ports.iter().filter(is_named).collect());
    }
    named
}

/// Returns `NCCL_IB_DISABLE`, if NCCL reads it as true.
pub fn disabled_verbs(settings: &Settings) -> Option<&Setting> {
    let disable = settings.get("NCCL_IB_DISABLE")?;
    if parse_number(&disable.value)? == 0 {
        return None;
    }
    Some(disable)
}

/// NCCL tries a plugin, then verbs, then sockets, unless `NCCL_NET` names a network.
pub(super) fn route<'a>(start: &Start<'a, '_>) -> Route<'a> {
    if let Some(net) = start.network.nccl.get("NCCL_NET")
        && !net.value.is_empty()
    {
        return through_named_network(start, net);
    }
    if has_plugin_fabric(start) {
        through_plugin(start)
    } else {
        through_verbs(start)
    }
}

/// From a network that `NCCL_NET` names, NCCL has no fallback.
fn through_named_network<'a>(start: &Start<'a, '_>, net: &'a Setting) -> Route<'a> {
    if net.value.eq_ignore_ascii_case("socket") {
        return start.over_tcp(Layer::Nccl, Obstacle::ChoseTcp(net.clone()));
    }
    if net.value.eq_ignore_ascii_case("ib") {
        let mut route = through_verbs(start);
        if route.transport == Transport::Tcp {
            route.block(Obstacle::LeavesNothing(net), Transport::Nothing);
        }
        return route;
    }
    let mut route = if has_plugin_fabric(start) {
        through_plugin(start)
    } else {
        start.over_any_port(Layer::Nccl)
    };
    if is_plugin_missing(start.network) {
        route.block(Obstacle::LeavesNothing(net), Transport::Nothing);
    }
    route
}

fn has_plugin_fabric(start: &Start) -> bool {
    let mut fabric = start.ports.with_role(Role::Fabric);
    fabric.any(|port| needs_plugin(port) && port.usable())
}

/// A plugin counts as missing only if it was looked for.
fn is_plugin_missing(network: &Network) -> bool {
    let plugin = network.libraries.nccl_plugin.as_ref();
    plugin.is_some_and(|plugin| plugin.found.is_none())
}

fn through_plugin<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let mut route = start.over(Layer::Nccl, needs_plugin, Chosen::OnPurpose);
    let Some(link) = route.takes().first().map(|port| port.link) else {
        return route;
    };
    if is_plugin_missing(start.network) {
        route.block(Obstacle::NoPlugin(link), Transport::Tcp);
    }
    libraries::follow(&mut route, start.network.libraries.verbs.as_ref());
    route
}

fn through_verbs<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let network = start.network;
    if let Some(disable) = disabled_verbs(&network.nccl) {
        return start.over_tcp(Layer::Nccl, Obstacle::ChoseTcp(disable.clone()));
    }
    let filter = adapter_filter(network);
    let names_ports = !filter.excludes && !filter.items.is_empty();
    let chosen = if names_ports {
        Chosen::OnPurpose
    } else {
        Chosen::ByDefault
    };
    let selects = |port: &Port| can_drive(port) && filter.selects(&port.device, Some(port.number));
    let mut route = start.over(Layer::Nccl, selects, chosen);
    if route.selected.is_empty() && network.fabric.hidden_ports == 0 {
        route = without_an_adapter(start);
    }
    libraries::follow(&mut route, network.libraries.verbs.as_ref());
    route
}

/// NCCL falls back to TCP. The route keeps the fabric's ports, since what is wrong with them is
/// worth knowing even so.
fn without_an_adapter<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let could_use = |port: &Port| can_drive(port) || needs_plugin(port);
    let mut route = start.over(Layer::Nccl, could_use, Chosen::ByDefault);
    route.transport = Transport::Tcp;
    if let Some(list) = start.network.nccl.get("NCCL_IB_HCA")
        && start.fabric_works(can_drive)
    {
        route.obstacles.push(Obstacle::SelectsNoPort(list));
    }
    route
}
