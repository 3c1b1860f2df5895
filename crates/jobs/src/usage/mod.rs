//! What jobs have asked for and used, and one request for next time. Nothing here runs a command or opens a file.

pub mod list;
mod next;
mod next_cpus;
mod next_memory;
mod next_time;
mod pending;
pub mod run;
pub mod summary;
pub mod table;
