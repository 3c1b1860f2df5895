//! The devices and transports that UCX's settings leave it, by UCX's own rules.

use super::libraries;
use super::route::{Layer, Obstacle, Route, Start, Transport};
use crate::probe::Network;
use crate::probe::rdma::{Link, Port};
use crate::workload::settings::Setting;

const LOCAL_TRANSPORTS: [&str; 17] = [
    "self",
    "sm",
    "shm",
    "mm",
    "posix",
    "sysv",
    "xpmem",
    "knem",
    "cma",
    "cuda",
    "cuda_copy",
    "cuda_ipc",
    "gdr_copy",
    "rocm",
    "rocm_copy",
    "rocm_ipc",
    "ze",
];

/// `UCX_NET_DEVICES`. An unknown version gets the newest, most lenient syntax.
struct Devices<'a> {
    items: Vec<&'a str>,
    excludes: bool,
    port_is_optional: bool,
    has_ranges: bool,
}

impl<'a> Devices<'a> {
    fn parse(text: &'a str, version: Option<(u32, u32)>) -> Self {
        let since = |minor| version.is_none_or(|version| version >= (1, minor));
        let (excludes, text) = text
            .strip_prefix('^')
            .filter(|_| since(21))
            .map_or((false, text), |rest| (true, rest));
        let items = text
            .split(',')
            .filter(|item| !item.is_empty())
            .take(128)
            .collect();
        Self {
            items,
            excludes,
            port_is_optional: since(21),
            has_ranges: since(22),
        }
    }

    fn item_matches(&self, item: &str, name: &str) -> bool {
        let in_range = || {
            let (before, rest) = item.split_once('[')?;
            let (range, after) = rest.split_once(']')?;
            let (first, last) = range.split_once('-')?;
            let number: u32 = name
                .strip_prefix(before)?
                .strip_suffix(after)?
                .parse()
                .ok()?;
            Some((first.parse().ok()?..=last.parse().ok()?).contains(&number))
        };
        item == name || item == "all" || self.has_ranges && in_range() == Some(true)
    }

    fn item_matches_port(&self, item: &str, port: &Port) -> bool {
        self.item_matches(item, &port.to_string())
            || self.port_is_optional && self.item_matches(item, &port.device)
    }

    fn selects_port(&self, port: &Port) -> bool {
        self.items
            .iter()
            .any(|item| self.item_matches_port(item, port))
            != self.excludes
    }

    fn selects_interface(&self, name: &str) -> bool {
        self.items.iter().any(|item| self.item_matches(item, name)) != self.excludes
    }
}

fn devices(network: &Network) -> Option<(&Setting, Devices<'_>)> {
    let setting = network.ucx.settings.get("UCX_NET_DEVICES")?;
    Some((setting, Devices::parse(&setting.value, network.ucx.version)))
}

/// For each item of `UCX_NET_DEVICES`, its ports.
pub fn named_ports(network: &Network) -> Vec<Vec<&Port>> {
    let Some((_, devices)) = devices(network).filter(|(_, devices)| !devices.excludes) else {
        return Vec::new();
    };
    let of_item = |item: &&str| {
        network
            .fabric
            .ports
            .iter()
            .filter(|port| devices.item_matches_port(item, port))
            .collect()
    };
    devices
        .items
        .iter()
        .filter(|item| **item != "all")
        .map(of_item)
        .collect()
}

/// Whether `UCX_TLS` leaves TCP, and whether it leaves anything else that reaches another node.
fn transports(list: &str) -> (bool, bool) {
    let (excludes, list) = list
        .strip_prefix('^')
        .map_or((false, list), |rest| (true, rest));
    let names: Vec<_> = list
        .split(',')
        .filter(|name| !name.is_empty())
        .map(|name| {
            name.trim_start_matches('\\')
                .split(':')
                .next()
                .unwrap_or(name)
        })
        .collect();
    let has = |name| names.contains(&name);
    if excludes {
        (
            !has("tcp"),
            !(has("ib") || has("rc") && has("ud") && has("dc")),
        )
    } else {
        // The set of transports grows, so a word that we do not know may well be one.
        (
            has("tcp") || has("all"),
            names.is_empty()
                || names
                    .iter()
                    .any(|name| *name != "tcp" && !LOCAL_TRANSPORTS.contains(name)),
        )
    }
}

/// The ports of the devices that `UCX_NET_DEVICES` names without one, as it should have them.
pub fn with_ports(network: &Network) -> Option<String> {
    let (_, devices) = devices(network).filter(|(_, devices)| !devices.excludes)?;
    let ports = network
        .fabric
        .ports
        .iter()
        .filter(|port| devices.items.contains(&&*port.device));
    let ports: Vec<_> = ports.map(ToString::to_string).collect();
    (!ports.is_empty()).then(|| ports.join(","))
}

pub fn selects_a_port(network: &Network) -> bool {
    devices(network).is_none_or(|(_, devices)| {
        network
            .fabric
            .ports
            .iter()
            .any(|port| devices.selects_port(port))
    })
}

/// UCX rejects iWARP.
pub fn can_drive(port: &Port) -> bool {
    port.link.is_plain_verbs() && !port.is_iwarp
}

pub(super) fn route<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let network = start.network;
    let (list, devices) = devices(network).unzip();
    let tls = network.ucx.settings.get("UCX_TLS");
    let (allows_tcp, allows_rdma) = tls.map_or((true, true), |tls| transports(&tls.value));
    let has_interface = network.interfaces.as_ref().map_or(true, |interfaces| {
        let mut names = interfaces
            .iter()
            .filter(|interface| !interface.is_loopback());
        names.any(|interface| {
            devices
                .as_ref()
                .is_none_or(|devices| devices.selects_interface(&interface.name))
        })
    });
    // It drives EFA only from 1.19 on, so that counts only if a setting asks for it.
    let wants_efa = list.is_some()
        || tls.is_some_and(|tls| {
            ["srd", "ib", "ud"]
                .iter()
                .any(|name| tls.value.contains(name))
        });
    let selects = |port: &Port| {
        (can_drive(port) || wants_efa && port.link == Link::Efa)
            && devices
                .as_ref()
                .is_none_or(|devices| devices.selects_port(port))
    };
    let is_listed = devices
        .as_ref()
        .is_some_and(|devices| !devices.excludes && !devices.items.contains(&"all"));
    let mut route = start.over(Layer::Ucx, selects, is_listed);
    let has_port =
        !route.counts_on.is_empty() || !route.takes().is_empty() || network.fabric.hidden_ports > 0;
    if allows_rdma && has_port {
        libraries::follow(&mut route, network.libraries.verbs.as_ref());
        return route;
    }
    let at_fault = if allows_rdma || allows_tcp && !has_interface {
        list
    } else {
        tls
    };
    if allows_tcp && has_interface {
        return at_fault.map_or(route, |setting| {
            start.over_tcp(Layer::Ucx, Obstacle::ChoseTcp(setting.clone()))
        });
    }
    // If the list would leave TCP, it is the transports that leave nothing.
    if let Some(setting) = at_fault.filter(|_| !has_interface).or(tls) {
        route = start.over(Layer::Ucx, can_drive, false);
        route.block(Obstacle::LeavesNothing(setting), Transport::Nothing);
    }
    route
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_syntax_of_device_lists_depends_on_the_version() {
        for (text, minor, selected) in [
            ("eth0", 18, true),
            ("eth", 22, false),
            ("^eth1", 20, false),
            ("^eth1", 21, true),
            ("eth[0-2]", 21, false),
            ("eth[0-2]", 22, true),
        ] {
            assert_eq!(
                Devices::parse(text, Some((1, minor))).selects_interface("eth0"),
                selected,
                "{text} on 1.{minor}"
            );
        }
    }

    #[test]
    fn an_unknown_transport_gets_the_benefit_of_the_doubt() {
        assert_eq!(transports("tcp,self"), (true, false));
        assert_eq!(transports("sm,self"), (false, false));
        assert_eq!(transports("^ib"), (true, false));
        assert_eq!(transports("^tcp"), (false, true));
        assert_eq!(transports("warp,self"), (false, true));
    }
}
