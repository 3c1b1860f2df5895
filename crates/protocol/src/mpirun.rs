//! The names of MPI's own launchers, and of the daemons that they start through srun.

pub const LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "orterun", "prterun"];
pub const OPEN_MPI_DAEMONS: [&str; 2] = ["prted", "orted"];
pub const HYDRA_DAEMONS: [&str; 3] = ["hydra_pmi_proxy", "hydra_bstrap_proxy", "pmi_proxy"];
