//! A parser for each kind of record in the kernel's log that a step cares about.

pub mod crashes;
mod dump;
pub mod gpu_errors;
pub mod kills;
pub mod record;
