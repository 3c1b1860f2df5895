//! Tells from its variables how a launcher lets tasks find each other.

use crate::workload::env::Env;

/// A way for tasks to find each other, named as `srun --mpi=` names it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bootstrap {
    None,
    Pmi2,
    Pmix,
    CrayShasta,
}

impl Bootstrap {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Pmi2 => "pmi2",
            Self::Pmix => "pmix",
            Self::CrayShasta => "cray_shasta",
        }
    }

    /// The way that the launcher offers to a task with these variables.
    pub fn offered(env: &Env) -> Self {
        // MPICH's mpiexec may itself run in a step with PMIx.
        let is_under_hydra =
            env.has("MPI_LOCALNRANKS") && env.has("PMI_FD") && !env.has("OMPI_COMM_WORLD_SIZE");
        if is_under_hydra {
            Self::Pmi2
        } else if env.has("PMIX_NAMESPACE") {
            Self::Pmix
        } else if env.has("PMI_FD") || env.has("PMI_PORT") {
            Self::Pmi2
        } else if env.has("PMI_CONTROL_PORT") || env.has("PALS_APID") {
            Self::CrayShasta
        } else {
            Self::None
        }
    }
}
