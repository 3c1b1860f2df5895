//! What will run, and which stacks it uses. Nothing is run or loaded to find out.

pub mod command;
pub mod elf;
pub mod env;
pub mod launch;
pub mod ld_cache;
pub mod loader;
mod model;
pub mod mpi;
pub mod program;
pub mod settings;

pub use env::Env;
pub use launch::{Front, Launch};
pub use model::{Blind, Evidence, Stack, Workload};
