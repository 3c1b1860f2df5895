//! The ports and the interface that NCCL will choose, by NCCL's own rules.

use super::libraries;
use super::roles::Role;
use super::route::{Layer, Obstacle, Route, Start, Transport};
use crate::probe::Network;
use crate::probe::net::Interface;
use crate::probe::rdma::{Link, Port};
use crate::workload::settings::{Setting, Settings};

/// The list syntax of `NCCL_IB_HCA` and `NCCL_SOCKET_IFNAME`.
struct Filter<'a> {
    excludes: bool,
    exact: bool,
    items: Vec<(&'a str, Option<i64>)>,
}

impl<'a> Filter<'a> {
    fn parse(text: &'a str, most: usize) -> Self {
        let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let items = text.split(',').filter_map(|item| {
            let mut parts = item.split(':');
            let name = parts.next().filter(|name| !name.is_empty())?;
            Some((
                name,
                parts.next().filter(|port| !port.is_empty()).map(leading_integer).filter(|port| *port != -1),
            ))
        });
        Self { excludes, exact, items: items.take(most).collect() }
    }

    fn of_adapters(text: &'a str) -> Self {
        Self::parse(text, 32)
    }

    fn selects(&self, name: &str, port: Option<u32>) -> bool {
        let matches = |(item, item_port): &(&str, Option<i64>)| {
            (if self.exact { name == *item } else { name.starts_with(item) })
                && item_port.zip(port).is_none_or(|(wanted, port)| wanted == i64::from(port))
        };
        (self.items.is_empty() || self.items.iter().any(matches)) != self.excludes
    }

    fn selects_port(&self, port: &Port) -> bool {
        self.selects(&port.device, Some(port.number))
    }
}

/// As C's atoi: junk is 0.
fn leading_integer(text: &str) -> i64 {
    let text = text.trim_start();
    let length = text
        .char_indices()
        .take_while(|(at, c)| c.is_ascii_digit() || *at == 0 && matches!(c, '-' | '+'))
        .count();
    text[..length].parse().unwrap_or(0)
}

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
    filter.items.iter().filter(|_| !filter.excludes).map(of_item).collect()
}

pub fn disabled_verbs(settings: &Settings) -> Option<&Setting> {
    settings
        .get("NCCL_IB_DISABLE")
        .filter(|disable| leading_integer(&disable.value) != 0 || disable.value.starts_with("0x1"))
}

/// NCCL tries a plugin, then verbs, then sockets. From a network that `NCCL_NET` names it has no fallback.
pub(super) fn route<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let named = start.network.nccl.get("NCCL_NET").filter(|net| !net.value.is_empty());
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
    let Some(link) = route.takes().first().map(|port| port.link) else { return route };
    if libraries.nccl_plugin.as_ref().is_some_and(|plugin| plugin.found.is_none()) {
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
    let mut route = start.over(Layer::Nccl, |port| can_drive(port) && filter.selects_port(port), is_listed);
    if route.selected.is_empty() && network.fabric.hidden_ports == 0 {
        // What is wrong with the fabric is worth knowing even so.
        route = start.over(Layer::Nccl, |port| can_drive(port) || needs_plugin(port), false);
        route.transport = Transport::Tcp;
        let list = network.nccl.get("NCCL_IB_HCA").filter(|_| start.fabric_works(can_drive));
        route.obstacles.extend(list.map(Obstacle::SelectsNoPort));
    }
    libraries::follow(&mut route, network.libraries.verbs.as_ref());
    route
}

/// The interface on which the ranks first meet, whatever carries their data later.
pub fn pick_interface<'a>(settings: &Settings, interfaces: &'a [Interface]) -> Option<&'a Interface> {
    let has_address = |interface: &Interface| match settings.value("NCCL_SOCKET_FAMILY") {
        Some("AF_INET") => interface.ipv4,
        Some("AF_INET6") => interface.ipv6,
        _ => interface.ipv4 || interface.ipv6,
    };
    let first = |list: &str| {
        let filter = Filter::parse(list, 16);
        interfaces.iter().find(|interface| {
            interface.running && has_address(interface) && filter.selects(&interface.name, None)
        })
    };
    match settings.value("NCCL_SOCKET_IFNAME").filter(|list| list.len() > 1) {
        Some(list) => first(list),
        None => ["ib", "^docker,lo,virbr", "docker", "lo", "virbr"].into_iter().find_map(first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adapter_lists_match_as_in_nccl() {
        const ALL: &[&str] = &["mlx5_0", "mlx5_1", "mlx5_10"];
        for (lists, expected) in [
            (&["", "mlx5"][..], ALL),
            (&["mlx5_1", "mlx5_1:1", "mlx5_1:"], &["mlx5_1", "mlx5_10"]),
            (&["=mlx5_1"], &["mlx5_1"]),
            (&["^mlx5_1", "mlx5_0,mlx5_7", "mlx5_0, mlx5_1", "=mlx5_0,=mlx5_1"], &["mlx5_0"]),
            (&["^=mlx5_1"], &["mlx5_0", "mlx5_10"]),
            (&["^", "=^mlx5_1", "mlx5_0:2", "mlx5_0:x", "mlx5_*", "ib0", "MLX5"], &[]),
        ] {
            for text in lists {
                let filter = Filter::of_adapters(text);
                let selected: Vec<_> =
                    ALL.iter().copied().filter(|name| filter.selects(name, Some(1))).collect();
                assert_eq!(selected, expected, "{text}");
            }
        }
    }

    #[test]
    fn without_a_setting_the_first_tier_with_an_address_wins() {
        let interface =
            |name: &str, ipv4| Interface { name: name.into(), running: true, ipv4, ..Interface::default() };
        let mut interfaces = vec![
            interface("lo", true),
            interface("docker0", true),
            interface("ib0", false),
            interface("eth0", true),
        ];
        assert_eq!(pick_interface(&Settings::default(), &interfaces).unwrap().name, "eth0");
        interfaces[2].ipv4 = true;
        assert_eq!(pick_interface(&Settings::default(), &interfaces).unwrap().name, "ib0");
    }
}
