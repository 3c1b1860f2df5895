//! The way that an MPI will take: through UCX, PSM2 or libfabric, or over TCP.

use super::route::{Layer, Obstacle, Route, Start, Transport};
use super::{libraries, ucx};
use crate::probe::Facts;
use crate::probe::rdma::Link;
use crate::workload::mpi::{Derivative, Family, Mpi};
use crate::workload::settings::Setting;
use crate::workload::{Evidence, Launch};

/// From this version on, Open MPI takes UCX by itself only on Mellanox's adapters.
const CHOOSES_BY_ADAPTER: [u32; 3] = [4, 1, 1];

pub fn route<'a>(start: &Start<'a, '_>, facts: &Facts) -> Route<'a> {
    let mut route = match facts.workload.known_mpi() {
        Some(mpi) if mpi.family == Some(Family::OpenMpi) => open_mpi(start, mpi, &facts.launch),
        Some(mpi) => mpich(start, mpi, &facts.launch),
        None => through_other(start),
    };
    // Without a device, UCX gets by on shared memory.
    route.opens_devices = route.layer == Layer::Ucx
        && start.evidence >= Evidence::Called
        && !route.takes().is_empty();
    route
}

fn through_other<'a>(start: &Start<'a, '_>) -> Route<'a> {
    let mut route = start.over(Layer::Unknown, |_| true, false);
    libraries::follow(&mut route, start.network.libraries.verbs.as_ref());
    route
}

/// libfabric's lists are `a,b` or `^a,b`, and a layered provider is `tcp;ofi_rxm`.
fn names_only_tcp(list: &str) -> bool {
    let providers = || {
        list.split(',')
            .filter_map(|name| name.trim().split(';').next())
    };
    let is_tcp = |name: &str| {
        ["tcp", "sockets", "net", "udp"]
            .iter()
            .any(|slow| name.eq_ignore_ascii_case(slow))
    };
    providers().any(is_tcp) && providers().all(|name| is_tcp(name) || name == "shm")
}

fn tcp_provider(launch: &Launch, own_variable: Option<&str>) -> Option<Setting> {
    let mut settings = own_variable
        .into_iter()
        .chain(["FI_PROVIDER"])
        .filter_map(|name| Setting::from_env(launch, name));
    settings.find(|setting| names_only_tcp(&setting.value))
}

fn mpich<'a>(start: &Start<'a, '_>, mpi: &Mpi, launch: &Launch) -> Route<'a> {
    let netmod = launch
        .env
        .get("MPIR_CVAR_CH4_NETMOD")
        .or(launch.env.get("MPICH_CH4_NETMOD"));
    let prefers_libfabric = mpi.has("libfabric.") && netmod == Some("ofi");
    if mpi.has("libucp.") && !prefers_libfabric {
        return ucx::route(start);
    }
    let chosen = match mpi.derivative {
        Some(Derivative::Intel) => {
            let fabrics = Setting::from_env(launch, "I_MPI_FABRICS");
            fabrics
                .filter(|fabrics| fabrics.value.ends_with("tcp"))
                .or(tcp_provider(launch, Some("I_MPI_OFI_PROVIDER")))
        }
        _ => tcp_provider(launch, Some("MPIR_CVAR_OFI_USE_PROVIDER")),
    };
    let is_plain = mpi.derivative.is_none() && !mpi.has("libfabric.") && !mpi.has("libibverbs.");
    if is_plain
        && mpi
            .device
            .as_deref()
            .is_some_and(|device| device.starts_with("ch3:"))
    {
        return start.over_tcp(Layer::Sockets, Obstacle::BuiltForTcp);
    }
    match chosen {
        Some(setting) => start.over_tcp(Layer::Sockets, Obstacle::ChoseTcp(setting)),
        None if mpi.has("libpsm2.") && !mpi.has("libfabric.") => {
            through_psm2(start).unwrap_or_else(|| through_other(start))
        }
        None => through_other(start),
    }
}

/// Whether Open MPI's list for `framework` (`a,b` or `^a,b`) lets it use `component`.
fn allows(mpi: &Mpi, framework: &str, component: &str) -> bool {
    let list = mpi
        .parameters
        .value(framework)
        .unwrap_or_default()
        .trim_matches('"');
    let (excludes, names) = list
        .strip_prefix('^')
        .map_or((false, list), |rest| (true, rest));
    names.is_empty() || names.split(',').any(|name| name.trim() == component) != excludes
}

fn open_mpi<'a>(start: &Start<'a, '_>, mpi: &Mpi, launch: &Launch) -> Route<'a> {
    let has_ucx = mpi.has("libucp.") || mpi.has("mca_pml_ucx");
    let mut why_not_ucx = match mpi.parameters.get("pml") {
        Some(setting) if has_ucx => Obstacle::ChoseTcp(setting.clone()),
        _ => Obstacle::BuiltForTcp,
    };
    if has_ucx && allows(mpi, "pml", "ucx") {
        let mut route = ucx::route(start);
        let is_forced = !allows(mpi, "pml", "ob1") && !allows(mpi, "pml", "cm");
        let by_setting = route.obstacles.iter().position(|obstacle| {
            matches!(
                obstacle,
                Obstacle::ChoseTcp(_) | Obstacle::SelectsNoPort(_) | Obstacle::LeavesNothing(_)
            )
        });
        if is_forced || by_setting.is_none() && prefers_ucx(mpi, &route) {
            return route;
        }
        why_not_ucx = by_setting.map_or(Obstacle::PassesOverUcx, |index| {
            route.obstacles.swap_remove(index)
        });
    }
    let through = |component: &str, library: &str| {
        allows(mpi, "pml", "cm")
            && allows(mpi, "mtl", component)
            && (mpi.has(library) || mpi.has(&format!("mca_mtl_{component}")))
    };
    if through("psm2", "libpsm2.")
        && let Some(route) = through_psm2(start)
    {
        return route;
    }
    if through("ofi", "libfabric.") {
        let included = mpi
            .parameters
            .get("mtl_ofi_provider_include")
            .filter(|list| names_only_tcp(&list.value));
        match included.cloned().or(tcp_provider(launch, None)) {
            Some(setting) => why_not_ucx = Obstacle::ChoseTcp(setting),
            None => return through_other(start),
        }
    }
    let openib =
        mpi.has("mca_btl_openib") && allows(mpi, "btl", "openib") && allows(mpi, "pml", "ob1");
    let names_fast_btl = ["ofi", "uct"].iter().any(|btl| {
        allows(mpi, "btl", btl)
            && mpi
                .parameters
                .value("btl")
                .is_some_and(|list| list.contains(btl))
    });
    let is_fully_seen = mpi.components.is_some() || mpi.major() >= Some(5);
    if openib || names_fast_btl || !is_fully_seen || mpi.derivative.is_some() {
        return through_other(start);
    }
    start.over_tcp(Layer::Sockets, why_not_ucx)
}

fn prefers_ucx(mpi: &Mpi, ucx: &Route) -> bool {
    let is_told = [
        "pml_ucx_devices",
        "opal_common_ucx_devices",
        "pml_ucx_priority",
    ]
    .iter()
    .any(|name| mpi.parameters.get(name).is_some());
    let is_old = mpi.version.is_some() && mpi.version_numbers()[..] < CHOOSES_BY_ADAPTER[..];
    is_told
        || is_old
        || ucx
            .selected
            .iter()
            .any(|port| port.is_mellanox() && (port.usable() || ucx.counts_on.contains(port)))
}

/// `None` without Omni-Path.
fn through_psm2<'a>(start: &Start<'a, '_>) -> Option<Route<'a>> {
    let mut route = start.over(Layer::Psm2, |port| port.link == Link::OmniPath, true);
    let ports = route.takes();
    if ports.iter().any(|port| {
        port.native
            .as_ref()
            .is_some_and(|(_, access)| access.may_open())
    }) {
        route.transport = Transport::Rdma(ports);
    } else if !ports.is_empty() {
        route.block(Obstacle::NoNativeDevice, Transport::Tcp);
    }
    (!route.selected.is_empty()).then_some(route)
}
