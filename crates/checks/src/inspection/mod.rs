//! An inspection of a running step, as the job's user.

pub mod census;
mod crowding;
mod disks;
pub mod file_io;
pub mod hidden_work;
mod idle;
mod launchers;
mod notes;
mod peers;
mod ports;
pub mod program;
mod progress;
mod singletons;
mod sockets;
mod survey;
mod tcp_meter;
mod threads;
mod traffic;

pub use survey::inspect;
