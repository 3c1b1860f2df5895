//! What will run, and which stacks it uses. Nothing is run or loaded to find out.
//!
//! Thousands of nodes may ask one file server for the same library. So only a library's headers are read, a missing
//! directory is never searched twice, and libc is left out. An MPI's constants are read only if the launch does not fit it.

pub mod apptainer;
pub mod command;
pub mod elf;
pub mod env;
pub mod launch;
pub mod launchers;
pub mod ld_cache;
pub mod live;
pub mod loader;
mod model;
pub mod mpi;
pub mod mpirun;
pub mod nccl_list;
pub mod options;
pub mod program;
pub mod python;
pub mod ranks;
pub mod sbatch;
pub mod settings;
pub mod shell;
pub mod walk;
mod wrappers;

pub use env::Env;
pub use launch::{Change, Front, Launch};
pub use model::{Blind, Cuda, Evidence, Stack, Workload};
