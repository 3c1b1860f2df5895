//! libfabric and PSM2, which both families of MPI may send through.

use super::libraries;
use super::route::{Chosen, Layer, Obstacle, Route, Start, Transport};
use crate::probe::rdma::{Link, Port};
use crate::workload::Launch;
use crate::workload::settings::Setting;

/// These providers of libfabric go through the kernel's sockets.
const TCP_PROVIDERS: [&str; 4] = ["tcp", "sockets", "net", "udp"];

/// Returns the setting of `variable`, if it leaves libfabric only TCP.
pub fn tcp_provider(launch: &Launch, variable: &str) -> Option<Setting> {
    Setting::from_env(launch, variable).filter(|setting| names_only_tcp(&setting.value))
}

/// libfabric's lists are `a,b` or `^a,b`, and a layered provider is `tcp;ofi_rxm`.
pub fn names_only_tcp(list: &str) -> bool {
    let providers: Vec<_> = list
        .split(',')
        .filter_map(|name| name.trim().split(';').next())
        .collect();
    let is_tcp = |name: &&str| {
        TCP_PROVIDERS
            .iter()
            .any(|tcp| name.eq_ignore_ascii_case(tcp))
    };
    providers.iter().any(is_tcp) && providers.iter().all(|name| is_tcp(name) || *name == "shm")
}

/// Makes the route through a layer whose choice cannot be told from files.
pub fn through_other<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let mut route = start.over_any_port(Layer::Unknown);
    libraries::follow(&mut route, start.network.libraries.verbs.as_ref());
    route
}

/// Returns `None` on a node without Omni-Path.
pub fn through_psm2<'a>(start: &Start<'a, '_>) -> Option<Route<'a>> {
    let is_omni_path = |port: &Port| port.link == Link::OmniPath;
    let mut route = start.over(Layer::Psm2, is_omni_path, Chosen::OnPurpose);
    if route.selected.is_empty() {
        return None;
    }
    let ports = route.takes();
    if ports.iter().any(|port| may_open_native_device(port)) {
        route.transport = Transport::Rdma(ports);
    } else if !ports.is_empty() {
        route.block(Obstacle::NoNativeDevice, Transport::Tcp);
    }
    Some(route)
}

fn may_open_native_device(port: &Port) -> bool {
    port.native
        .as_ref()
        .is_some_and(|file| file.access.may_open())
}
