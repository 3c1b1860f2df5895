//! The way that an MPI will take: through UCX, PSM2 or libfabric, or over TCP.

use super::mpi_layers::{tcp_provider, through_other, through_psm2};
use super::route::{Layer, Obstacle, Route, Start};
use super::{open_mpi, ucx};
use crate::probe::Facts;
use crate::workload::mpi::{Derivative, Family, Mpi};
use crate::workload::settings::Setting;
use crate::workload::{Evidence, Launch};

pub fn route<'a>(start: &Start<'a, '_>, facts: &Facts) -> Route<'a> {
    let mut route = match facts.workload.known_mpi() {
        Some(mpi) if mpi.family == Some(Family::OpenMpi) => {
            open_mpi::route(start, mpi, &facts.launch)
        }
        Some(mpi) => mpich(start, mpi, &facts.launch),
        None => through_other(start),
    };
    // Without a device, UCX gets by on shared memory.
    route.opens_devices = route.layer == Layer::Ucx
        && start.evidence >= Evidence::Called
        && !route.takes().is_empty();
    route
}

fn mpich<'a>(start: &Start<'a, '_>, mpi: &Mpi, launch: &Launch) -> Route<'a> {
    let env = &launch.env;
    let netmod = env
        .get("MPIR_CVAR_CH4_NETMOD")
        .or(env.get("MPICH_CH4_NETMOD"));
    let has_libfabric = mpi.has("libfabric.");
    let prefers_libfabric = has_libfabric && netmod == Some("ofi");
    if mpi.has("libucp.") && !prefers_libfabric {
        return ucx::route(start);
    }
    let is_plain = mpi.derivative.is_none() && !has_libfabric && !mpi.has("libibverbs.");
    let is_ch3 = mpi
        .device
        .as_deref()
        .is_some_and(|device| device.starts_with("ch3:"));
    if is_plain && is_ch3 {
        return start.over_tcp(Layer::Sockets, Obstacle::BuiltForTcp);
    }
    if let Some(setting) = keeps_mpich_on_tcp(mpi, launch) {
        return start.over_tcp(Layer::Sockets, Obstacle::ChoseTcp(setting));
    }
    if mpi.has("libpsm2.")
        && !has_libfabric
        && let Some(route) = through_psm2(start)
    {
        return route;
    }
    through_other(start)
}

fn keeps_mpich_on_tcp(mpi: &Mpi, launch: &Launch) -> Option<Setting> {
    let is_intels = mpi.derivative == Some(Derivative::Intel);
    if is_intels
        && let Some(fabrics) = Setting::from_env(launch, "I_MPI_FABRICS")
        && fabrics.value.ends_with("tcp")
    {
        return Some(fabrics);
    }
    let own_variable = if is_intels {
        "I_MPI_OFI_PROVIDER"
    } else {
        "MPIR_CVAR_OFI_USE_PROVIDER"
    };
    tcp_provider(launch, own_variable).or_else(|| tcp_provider(launch, "FI_PROVIDER"))
}
