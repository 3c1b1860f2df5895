//! The devices and transports that UCX's settings leave it, by UCX's own rules.

use super::libraries;
use super::route::{Chosen, Layer, Obstacle, Route, Start, Transport};
use super::ucx_lists::{Devices, Transports};
use crate::probe::Network;
use crate::probe::rdma::{Link, Port};

const EFA_TRANSPORTS: [&str; 3] = ["srd", "ib", "ud"];

fn devices(network: &Network) -> Option<Devices<'_>> {
    let setting = network.ucx.settings.get("UCX_NET_DEVICES")?;
    Some(Devices::parse(&setting.value, network.ucx.version))
}

/// Returns `UCX_NET_DEVICES` if it lists the devices to use, and not those to leave out.
fn included_devices(network: &Network) -> Option<Devices<'_>> {
    devices(network).filter(|devices| !devices.excludes)
}

/// Returns the ports of each item of `UCX_NET_DEVICES`.
pub fn named_ports(network: &Network) -> Vec<Vec<&Port>> {
    let Some(devices) = included_devices(network) else {
        return Vec::new();
    };
    let mut named = Vec::new();
    for item in devices.items.iter().filter(|item| **item != "all") {
        let is_named = |port: &&Port| devices.item_matches_port(item, port);
        named.push(network.fabric.ports.iter().filter(is_named).collect());
    }
    named
}

/// Spells out the ports of the devices that `UCX_NET_DEVICES` names without a port number.
pub fn with_ports(network: &Network) -> Option<String> {
    let devices = included_devices(network)?;
    let mut ports = Vec::new();
    for port in &network.fabric.ports {
        if devices.items.contains(&port.device.as_str()) {
            ports.push(port.to_string());
        }
    }
    if ports.is_empty() {
        return None;
    }
    Some(ports.join(","))
}

/// Tells whether `UCX_NET_DEVICES` is unset, or selects an RDMA port.
pub fn selects_a_port(network: &Network) -> bool {
    let Some(devices) = devices(network) else {
        return true;
    };
    network
        .fabric
        .ports
        .iter()
        .any(|port| devices.selects_port(port))
}

/// Tells whether `UCX_NET_DEVICES` may leave an interface for TCP.
fn may_have_an_interface(network: &Network) -> bool {
    let Ok(interfaces) = &network.interfaces else {
        return true;
    };
    let devices = devices(network);
    let is_selected = |name: &str| {
        devices
            .as_ref()
            .is_none_or(|devices| devices.selects_interface(name))
    };
    interfaces
        .iter()
        .any(|interface| !interface.is_loopback() && is_selected(&interface.name))
}

/// UCX rejects iWARP.
pub fn can_drive(port: &Port) -> bool {
    port.link.is_plain_verbs() && !port.is_iwarp
}

/// UCX drives EFA only from 1.19 on, so EFA counts only if a setting asks for it.
fn wants_efa(network: &Network) -> bool {
    let settings = &network.ucx.settings;
    if settings.get("UCX_NET_DEVICES").is_some() {
        return true;
    }
    let Some(tls) = settings.get("UCX_TLS") else {
        return false;
    };
    EFA_TRANSPORTS.iter().any(|name| tls.value.contains(name))
}

fn over_selected_ports<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let wants_efa = wants_efa(start.network);
    let drives = |port: &Port| can_drive(port) || (wants_efa && port.link == Link::Efa);
    let Some(devices) = devices(start.network) else {
        return start.over(Layer::Ucx, drives, Chosen::ByDefault);
    };
    let names_ports = !devices.excludes && !devices.items.contains(&"all");
    let chosen = if names_ports {
        Chosen::OnPurpose
    } else {
        Chosen::ByDefault
    };
    let selects = |port: &Port| drives(port) && devices.selects_port(port);
    start.over(Layer::Ucx, selects, chosen)
}

/// UCX takes RDMA if its settings leave it that, and otherwise TCP.
pub(super) fn route<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let network = start.network;
    let device_list = network.ucx.settings.get("UCX_NET_DEVICES");
    let transport_list = network.ucx.settings.get("UCX_TLS");
    let allowed = match transport_list {
        Some(setting) => Transports::parse(&setting.value),
        None => Transports::ALL,
    };

    let mut route = over_selected_ports(start);
    let may_have_a_port =
        !route.counts_on.is_empty() || !route.takes().is_empty() || network.fabric.hidden_ports > 0;
    if allowed.rdma && may_have_a_port {
        libraries::follow(&mut route, network.libraries.verbs.as_ref());
        return route;
    }

    let has_interface = may_have_an_interface(network);
    if allowed.tcp && has_interface {
        let at_fault = if allowed.rdma {
            device_list
        } else {
            transport_list
        };
        return match at_fault {
            Some(setting) => start.over_tcp(Layer::Ucx, Obstacle::ChoseTcp(setting.clone())),
            None => route,
        };
    }

    // If the list of devices would leave TCP, it is the transports that leave nothing.
    let devices_leave_nothing = !has_interface && (allowed.rdma || allowed.tcp);
    let at_fault = if devices_leave_nothing {
        device_list.or(transport_list)
    } else {
        transport_list
    };
    if let Some(setting) = at_fault {
        route = start.over(Layer::Ucx, can_drive, Chosen::ByDefault);
        route.block(Obstacle::LeavesNothing(setting), Transport::Nothing);
    }
    route
}
