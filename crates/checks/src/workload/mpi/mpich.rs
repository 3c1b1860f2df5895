//! Identifies MPICH and its derivatives.

use super::{Banner, Bootstrap, Derivative, Family, Mpi, is_version};
use crate::files::noted;
use crate::workload::elf::{Constants, Elf, Symbols};
use crate::workload::launch::Launch;
use crate::workload::options::starts_with_any;

const MPICHS_MARKER: &str = "MPICH Version:";
const DERIVATIVES_MARKERS: [(&str, Derivative); 4] = [
    ("Intel(R) MPI", Derivative::Intel),
    ("CRAY MPICH", Derivative::Cray),
    ("MVAPICH", Derivative::Mvapich),
    ("ParaStation", Derivative::ParaStation),
];
const DEVICE_PREFIXES: [&str; 2] = ["ch3:", "ch4:"];
const LONGEST_DEVICE: usize = 23;

/// Fills in what an MPI that is no Open MPI shows of itself.
pub fn identify(elf: &Elf, symbols: &Symbols, launch: &Launch, banner: Banner, mpi: &mut Mpi) {
    if symbols.address("MPIR_Dup_fn").is_some() {
        mpi.family = Some(Family::Mpich);
    }
    if banner == Banner::Always || needs_banner(launch, mpi) {
        read_banner(elf, mpi);
    } else if banner == Banner::ForItsName {
        let mut named = mpi.clone();
        read_banner(elf, &mut named);
        mpi.full_name = Some(named.to_string());
    }
}

fn needs_banner(launch: &Launch, mpi: &Mpi) -> bool {
    if mpi.family.is_none() || launch.env.has_prefix("I_MPI_") {
        return true;
    }
    let expected = if mpi.has("libpmix.") {
        Bootstrap::Pmix
    } else {
        Bootstrap::Pmi2
    };
    let has_network_layer = mpi.has("libucp.") || mpi.has("libfabric.");
    let fits = Bootstrap::offered(&launch.env) == expected && has_network_layer;
    let has_peers = launch.tasks > 1 || launch.nodes > 1;
    has_peers && !fits
}

fn read_banner(elf: &Elf, mpi: &mut Mpi) {
    let mut wanted = DERIVATIVES_MARKERS.map(|(marker, _)| marker).to_vec();
    wanted.push(MPICHS_MARKER);
    wanted.extend(DEVICE_PREFIXES);
    let Some(constants) = noted(elf.constants_around(&wanted)) else {
        return;
    };
    mpi.derivative = derivative(&constants);
    if mpi.derivative.is_some() || constants.contains(MPICHS_MARKER) {
        mpi.family = Some(Family::Mpich);
    }
    mpi.device = device(&constants);
    if mpi.derivative.is_none()
        && let Some(device) = &mpi.device
    {
        mpi.version = version(&constants, device);
    }
}

fn derivative(constants: &Constants) -> Option<Derivative> {
    for (marker, derivative) in DERIVATIVES_MARKERS {
        if constants.contains(marker) {
            return Some(derivative);
        }
    }
    None
}

fn device(constants: &Constants) -> Option<String> {
    DEVICE_PREFIXES
        .iter()
        .flat_map(|prefix| constants.strings_with(prefix))
        .find(|text| text.len() <= LONGEST_DEVICE && starts_with_any(text, &DEVICE_PREFIXES))
        .map(String::from)
}

/// The version is a bare string, stored next to the device and the configure line.
fn version(constants: &Constants, device: &str) -> Option<String> {
    const REACH: usize = 8192;
    constants
        .strings_near(device, REACH)
        .find(|text| is_version(text) && text.starts_with(['3', '4', '5', '6']))
        .map(String::from)
}
