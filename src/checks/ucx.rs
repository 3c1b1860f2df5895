//! The devices and transports that UCX's settings leave it, by UCX's own rules.

use super::Scope;
use super::net::{slip, slips};
use crate::finding::text::list;
use crate::finding::{Finding, Id, Level};
use crate::probe::Network;
use crate::probe::rdma::Port;
use crate::probe::settings::Setting;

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
pub struct Devices<'a> {
    items: Vec<&'a str>,
    excludes: bool,
    port_is_optional: bool,
    has_ranges: bool,
}

impl<'a> Devices<'a> {
    pub fn parse(text: &'a str, version: Option<(u32, u32)>) -> Self {
        let since = |minor| version.is_none_or(|version| version >= (1, minor));
        let (excludes, text) =
            text.strip_prefix('^').filter(|_| since(21)).map_or((false, text), |rest| (true, rest));
        let items = text.split(',').filter(|item| !item.is_empty()).take(128).collect();
        Self { items, excludes, port_is_optional: since(21), has_ranges: since(22) }
    }

    fn item_matches(&self, item: &str, name: &str) -> bool {
        let in_range = || {
            let (before, rest) = item.split_once('[')?;
            let (range, after) = rest.split_once(']')?;
            let (first, last) = range.split_once('-')?;
            let number: u32 = name.strip_prefix(before)?.strip_suffix(after)?.parse().ok()?;
            Some((first.parse().ok()?..=last.parse().ok()?).contains(&number))
        };
        item == name || item == "all" || self.has_ranges && in_range() == Some(true)
    }

    fn item_matches_port(&self, item: &str, port: &Port) -> bool {
        self.item_matches(item, &port.to_string())
            || self.port_is_optional && self.item_matches(item, &port.device)
    }

    pub fn selects_port(&self, port: &Port) -> bool {
        self.items.iter().any(|item| self.item_matches_port(item, port)) != self.excludes
    }

    fn selects_interface(&self, name: &str) -> bool {
        self.items.iter().any(|item| self.item_matches(item, name)) != self.excludes
    }
}

fn devices(network: &Network) -> Option<(&Setting, Devices<'_>)> {
    let setting = network.ucx.get("UCX_NET_DEVICES")?;
    Some((setting, Devices::parse(&setting.value, network.ucx_version)))
}

/// For each item of `UCX_NET_DEVICES`, its ports.
pub fn named_ports(network: &Network) -> Vec<Vec<&Port>> {
    let Some((_, devices)) = devices(network).filter(|(_, devices)| !devices.excludes) else {
        return Vec::new();
    };
    let of_item = |item: &&str| {
        network.fabric.ports.iter().filter(|port| devices.item_matches_port(item, port)).collect()
    };
    devices.items.iter().filter(|item| **item != "all").map(of_item).collect()
}

/// Whether `UCX_TLS` leaves TCP, and whether it leaves anything else that reaches another node.
fn transports(list: &str) -> (bool, bool) {
    let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let names: Vec<_> = list
        .split(',')
        .filter(|name| !name.is_empty())
        .map(|name| name.trim_start_matches('\\').split(':').next().unwrap_or(name))
        .collect();
    let has = |name| names.contains(&name);
    if excludes {
        (!has("tcp"), !(has("ib") || has("rc") && has("ud") && has("dc")))
    } else {
        // The set of transports grows, so a word that we do not know may well be one.
        (
            has("tcp") || has("all"),
            names.is_empty() || names.iter().any(|name| *name != "tcp" && !LOCAL_TRANSPORTS.contains(name)),
        )
    }
}

/// The setting that keeps UCX off the fabric on purpose.
pub fn choice_of_tcp(network: &Network) -> Option<&Setting> {
    let by_transport = network.ucx.get("UCX_TLS").filter(|setting| !transports(&setting.value).1);
    by_transport.or_else(|| {
        let (setting, devices) = devices(network)?;
        let has_interface =
            network.interfaces.iter().flatten().any(|interface| devices.selects_interface(&interface.name));
        (has_interface && !network.fabric.ports.iter().any(|port| devices.selects_port(port)))
            .then_some(setting)
    })
}

pub fn check(scope: &Scope) -> Vec<Finding> {
    let Some(network) = &scope.facts.network else { return Vec::new() };
    let settings = &network.ucx;
    let mut findings: Vec<_> =
        settings.unreadable.iter().map(|error| Finding::unknown(Id::UcxEnv, error)).collect();
    findings.extend(
        nothing_left(scope, network)
            .or_else(|| tcp_by_choice(scope, network))
            .or_else(|| needs_newer_ucx(scope, network)),
    );
    findings.extend(slips(scope, Id::UcxEnv, settings, "UCX", &findings));
    if settings.all().next().is_some() {
        let selects = |port: &&Port| {
            port.usable()
                && port.link.is_plain_verbs()
                && devices(network).is_none_or(|(_, devices)| devices.selects_port(port))
        };
        let ports: Vec<_> = network
            .fabric
            .ports
            .iter()
            .filter(selects)
            .filter(|_| choice_of_tcp(network).is_none())
            .collect();
        let picks = if ports.is_empty() { "no RDMA port".into() } else { list(ports) };
        findings.push(Finding::ok(
            Id::UcxEnv,
            format!("UCX would use {picks}; its settings: {}", list(settings.all())),
        ));
    }
    findings
}

fn nothing_left(scope: &Scope, network: &Network) -> Option<Finding> {
    // Within a node UCX gets by on shared memory, whatever the devices.
    let interfaces = network
        .interfaces
        .as_ref()
        .ok()
        .filter(|_| scope.spans_nodes() && network.fabric.unreadable.is_empty())?;
    let level = Level::fail_if(super::transport::mpi_tcp_reason(scope.facts).is_none());
    if let Some(setting) =
        network.ucx.get("UCX_TLS").filter(|setting| transports(&setting.value) == (false, false))
    {
        let finding = scope.about(
            Id::UcxEnv,
            level,
            setting,
            &network.ucx,
            format!("{setting} leaves UCX no transport that reaches another node"),
        );
        return Some(finding.fix("unset UCX_TLS"));
    }
    let (setting, devices) = devices(network)?;
    let has_interface = interfaces
        .iter()
        .any(|interface| !interface.is_loopback() && devices.selects_interface(&interface.name));
    if has_interface || network.fabric.ports.iter().any(|port| devices.selects_port(port)) {
        return None;
    }
    let mut finding = scope.about(
        Id::UcxEnv,
        level,
        setting,
        &network.ucx,
        format!("{setting} selects no device, so UCX cannot reach other nodes"),
    );
    finding.cause = slip(setting).map(String::from);
    Some(match (with_ports(network, &devices), network.ucx_version) {
        (Some(spelled_out), Some((major, minor))) => finding
            .cause(format!("UCX {major}.{minor} needs the port after the name"))
            .fix(format!("set UCX_NET_DEVICES={spelled_out}")),
        _ => {
            let ports = network.fabric.ports.iter().filter(|port| port.usable()).map(ToString::to_string);
            let others = interfaces
                .iter()
                .filter(|interface| interface.running && !interface.is_loopback())
                .map(|interface| interface.name.clone());
            finding.fix(format!("unset UCX_NET_DEVICES, or choose from {}", list(ports.chain(others))))
        }
    })
}

/// The ports of the devices that the list names without one.
fn with_ports(network: &Network, devices: &Devices) -> Option<String> {
    let ports: Vec<_> = network
        .fabric
        .ports
        .iter()
        .filter(|port| devices.items.contains(&&*port.device))
        .map(ToString::to_string)
        .collect();
    (!ports.is_empty()).then(|| ports.join(","))
}

fn needs_newer_ucx(scope: &Scope, network: &Network) -> Option<Finding> {
    let (setting, devices) =
        devices(network).filter(|_| network.ucx_version.is_none() && scope.spans_nodes())?;
    let spelled_out = with_ports(network, &devices).filter(|_| !devices.excludes)?;
    let finding = scope.about(
        Id::UcxEnv,
        Level::Warn,
        setting,
        &network.ucx,
        format!("{setting} names no port, which selects nothing before UCX 1.21"),
    );
    Some(finding.fix(format!("set UCX_NET_DEVICES={spelled_out}")))
}

fn tcp_by_choice(scope: &Scope, network: &Network) -> Option<Finding> {
    let wasted = scope.spans_nodes()
        && scope.may_use_ucx()
        && network.fabric.ports.iter().any(|port| port.usable() && port.link.is_plain_verbs());
    let setting = choice_of_tcp(network).filter(|_| wasted)?;
    let mut finding = scope.about(
        Id::UcxEnv,
        Level::Warn,
        setting,
        &network.ucx,
        format!("{setting} makes UCX use TCP, although RDMA works here"),
    );
    finding.cause = (setting.name == "UCX_NET_DEVICES")
        .then(|| "an interface name, even ib0, means TCP; RDMA devices look like mlx5_0:1".into());
    Some(finding.fix(format!("unset {}", setting.name)))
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
