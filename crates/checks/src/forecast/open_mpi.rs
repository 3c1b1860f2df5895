//! The way that Open MPI will take, by its components and its MCA parameters.

use super::mpi_layers::{names_only_tcp, tcp_provider, through_other, through_psm2};
use super::route::{Layer, Obstacle, Route, Start};
use super::ucx;
use crate::workload::Launch;
use crate::workload::mpi::Mpi;
use crate::workload::settings::Setting;

/// From this version on, Open MPI takes UCX by itself only on Mellanox's adapters.
const CHOOSES_BY_ADAPTER: [u32; 3] = [4, 1, 1];
/// With any of these parameters, Open MPI may take UCX on other adapters too.
const UCX_PARAMETERS: [&str; 3] = [
    "pml_ucx_devices",
    "opal_common_ucx_devices",
    "pml_ucx_priority",
];

/// Open MPI tries UCX, PSM2 and libfabric, and then its own transports.
pub fn route<'a>(start: &Start<'a, '_>, mpi: &Mpi, launch: &Launch) -> Route<'a> {
    let mut why_tcp = match through_ucx(start, mpi) {
        Ok(route) => return route,
        Err(obstacle) => obstacle,
    };
    if can_use_mtl(mpi, "psm2", "libpsm2.")
        && let Some(route) = through_psm2(start)
    {
        return route;
    }
    if can_use_mtl(mpi, "ofi", "libfabric.") {
        match keeps_libfabric_on_tcp(mpi, launch) {
            Some(setting) => why_tcp = Obstacle::ChoseTcp(setting),
            None => return through_other(start),
        }
    }
    let is_fully_seen = mpi.components.is_some() || mpi.major() >= Some(5);
    if has_a_fast_btl(mpi) || !is_fully_seen || mpi.derivative.is_some() {
        return through_other(start);
    }
    start.over_tcp(Layer::Sockets, why_tcp)
}

/// Returns the route through UCX, or the reason why Open MPI will not take it.
fn through_ucx<'a>(start: &Start<'a, '_>, mpi: &Mpi) -> Result<Route<'a>, Obstacle<'a>> {
    if !mpi.has("libucp.") && !mpi.has("mca_pml_ucx") {
        return Err(Obstacle::BuiltForTcp);
    }
    if let Some(setting) = mpi.parameters.get("pml")
        && !allows(mpi, "pml", "ucx")
    {
        return Err(Obstacle::ChoseTcp(setting.clone()));
    }
    let mut route = ucx::route(start);
    let is_forced = !allows(mpi, "pml", "ob1") && !allows(mpi, "pml", "cm");
    if is_forced {
        return Ok(route);
    }
    if let Some(index) = route.obstacles.iter().position(Obstacle::is_a_setting) {
        return Err(route.obstacles.swap_remove(index));
    }
    if !prefers_ucx(mpi, &route) {
        return Err(Obstacle::PassesOverUcx);
    }
    Ok(route)
}

fn prefers_ucx(mpi: &Mpi, ucx: &Route) -> bool {
    let is_told = UCX_PARAMETERS
        .iter()
        .any(|name| mpi.parameters.get(name).is_some());
    let is_old = mpi.version.is_some() && mpi.version_numbers()[..] < CHOOSES_BY_ADAPTER[..];
    let has_mellanox = ucx
        .selected
        .iter()
        .any(|port| port.is_mellanox() && (port.usable() || ucx.counts_on.contains(port)));
    is_told || is_old || has_mellanox
}

/// An MTL is either linked in with its `library`, or a component of its own.
fn can_use_mtl(mpi: &Mpi, component: &str, library: &str) -> bool {
    let is_there = mpi.has(library) || mpi.has(&format!("mca_mtl_{component}"));
    is_there && allows(mpi, "pml", "cm") && allows(mpi, "mtl", component)
}

fn keeps_libfabric_on_tcp(mpi: &Mpi, launch: &Launch) -> Option<Setting> {
    if let Some(included) = mpi.parameters.get("mtl_ofi_provider_include")
        && names_only_tcp(&included.value)
    {
        return Some(included.clone());
    }
    tcp_provider(launch, "FI_PROVIDER")
}

fn has_a_fast_btl(mpi: &Mpi) -> bool {
    let uses_openib =
        mpi.has("mca_btl_openib") && allows(mpi, "btl", "openib") && allows(mpi, "pml", "ob1");
    let list = mpi.parameters.value("btl").unwrap_or_default();
    let is_asked_for = |btl: &str| list.contains(btl) && allows(mpi, "btl", btl);
    uses_openib || is_asked_for("ofi") || is_asked_for("uct")
}

/// Tells whether Open MPI's list for `framework` (`a,b` or `^a,b`) lets it use `component`.
fn allows(mpi: &Mpi, framework: &str, component: &str) -> bool {
    let list = mpi
        .parameters
        .value(framework)
        .unwrap_or_default()
        .trim_matches('"');
    let is_in = |names: &str| names.split(',').any(|name| name.trim() == component);
    match list.strip_prefix('^') {
        Some(excluded) => !is_in(excluded),
        None => list.is_empty() || is_in(list),
    }
}
