//! Tells from a program's symbols how it uses its MPI.

use super::Family;
use crate::files::{Root, noted};
use crate::workload::elf;
use std::path::Path;

const INIT_SYMBOLS: [&str; 10] = [
    "MPI_Init",
    "MPI_Init_thread",
    "mpi_init_",
    "mpi_init_thread_",
    "mpi_init_f08_",
    "mpi_init_thread_f08_",
    "mpi_init__",
    "mpi_init",
    "mpi_init_thread",
    "MPI_INIT",
];
/// Open MPI's handles are addresses in its library, where MPICH's are plain numbers.
const OPEN_MPI_HANDLES: [&str; 3] = [
    "ompi_mpi_comm_world",
    "ompi_mpi_comm_self",
    "mpi_fortran_in_place_",
];

/// What the file that links the MPI shows of its use.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub calls_init: bool,
    pub calls_ucx: bool,
    pub calls_verbs: bool,
    pub(super) built_for: Option<Family>,
}

/// Reads the symbols of `file`. One that cannot be read seems to call nothing.
pub fn read_caller(root: &Root, file: &Path) -> Caller {
    let Some(symbols) = noted(elf::open_native(root, file).and_then(|elf| elf.symbols())) else {
        return Caller::default();
    };
    let imports = |name: &str| symbols.mentions(name) && symbols.address(name).is_none();
    let mut caller = Caller {
        calls_init: INIT_SYMBOLS.into_iter().any(imports),
        calls_ucx: imports("ucp_init_version"),
        calls_verbs: imports("ibv_open_device"),
        built_for: None,
    };
    if OPEN_MPI_HANDLES.iter().any(|name| symbols.mentions(name)) {
        caller.built_for = Some(Family::OpenMpi);
    }
    caller
}
