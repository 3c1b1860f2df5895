//! The ports that NCCL will choose, by NCCL's own rules.

use super::libraries;
use super::roles::Role;
use super::route::{Layer, Obstacle, Route, Start, Transport};
use crate::probe::Network;

use crate::probe::rdma::{Link, Port};
use crate::workload::nccl_list::{Filter, leading_integer};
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

/// For each item of `NCCL_IB_HCA` that spells out a device, its ports.
pub fn named_ports(network: &Network) -> Vec<Vec<&Port>> {
    let filter = adapter_filter(network);
    let of_item = |(name, number): &(&str, Option<i64>)| {
        let is_named = |port: &&Port| {
            port.device == *name && number.is_none_or(|number| number == i64::from(port.number))
        };
        network.fabric.ports.iter().filter(is_named).collect()
    };
    filter
        .items
        .iter()
        .filter(|_| !filter.excludes)
        .map(of_item)
        .collect()
}

pub fn disabled_verbs(settings: &Settings) -> Option<&Setting> {
    settings
        .get("NCCL_IB_DISABLE")
        .filter(|disable| leading_integer(&disable.value) != 0 || disable.value.starts_with("0x1"))
}

/// NCCL tries a plugin, then verbs, then sockets. From a network that `NCCL_NET` names it has no fallback.
pub(super) fn route<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let named = start
        .network
        .nccl
        .get("NCCL_NET")
        .filter(|net| !net.value.is_empty());
    let has_plugin_fabric = start
        .ports
        .all()
        .any(|port| needs_plugin(port) && port.usable() && start.ports.role(port) == Role::Fabric);
    let plugin = start.network.libraries.nccl_plugin.as_ref();
    let (mut route, can_start) = match named {
        None if has_plugin_fabric => return through_plugin(start),
        None => return through_verbs(start),
        Some(net) if net.value.eq_ignore_ascii_case("socket") => {
            return start.over_tcp(Layer::Nccl, Obstacle::ChoseTcp(net.clone()));
        }
        Some(net) if net.value.eq_ignore_ascii_case("ib") => {
            let route = through_verbs(start);
            let can_start = route.transport != Transport::Tcp;
            (route, can_start)
        }
        Some(_) => {
            let route = if has_plugin_fabric {
                through_plugin(start)
            } else {
                start.over(Layer::Nccl, |_| true, false)
            };
            (route, plugin.is_none_or(|plugin| plugin.found.is_some()))
        }
    };
    if let Some(net) = named.filter(|_| !can_start) {
        route.block(Obstacle::LeavesNothing(net), Transport::Nothing);
    }
    route
}

fn through_plugin<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let libraries = &start.network.libraries;
    let mut route = start.over(Layer::Nccl, needs_plugin, true);
    let Some(link) = route.takes().first().map(|port| port.link) else {
        return route;
    };
    if libraries
        .nccl_plugin
        .as_ref()
        .is_some_and(|plugin| plugin.found.is_none())
    {
        route.block(Obstacle::NoPlugin(link), Transport::Tcp);
    }
    libraries::follow(&mut route, libraries.verbs.as_ref());
    route
}

fn through_verbs<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let (network, filter) = (start.network, adapter_filter(start.network));
    if let Some(disable) = disabled_verbs(&network.nccl) {
        return start.over_tcp(Layer::Nccl, Obstacle::ChoseTcp(disable.clone()));
    }
    let is_listed = !filter.excludes && !filter.items.is_empty();
    let mut route = start.over(
        Layer::Nccl,
        |port| can_drive(port) && filter.selects(&port.device, Some(port.number)),
        is_listed,
    );
    if route.selected.is_empty() && network.fabric.hidden_ports == 0 {
        // What is wrong with the fabric is worth knowing even so.
        route = start.over(
            Layer::Nccl,
            |port| can_drive(port) || needs_plugin(port),
            false,
        );
        route.transport = Transport::Tcp;
        let list = network
            .nccl
            .get("NCCL_IB_HCA")
            .filter(|_| start.fabric_works(can_drive));
        route.obstacles.extend(list.map(Obstacle::SelectsNoPort));
    }
    libraries::follow(&mut route, network.libraries.verbs.as_ref());
    route
}
