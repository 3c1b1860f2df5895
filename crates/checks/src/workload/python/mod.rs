//! What a Python program imports, and the libraries that those imports will load. Nothing is
//! imported.

mod environment;
mod imports;
pub mod invocation;
mod libraries;
mod mpi4py;
pub mod source;
mod torch;

pub use libraries::{is_a_running_farm, read};
