//! The one reader of the kernel's log, and a parser for each kind of record that a step cares about.

pub mod crashes;
pub mod gpu_errors;
pub mod kills;
mod reader;
pub mod record;

pub use reader::KernelLog;
