//! A look at a running step, as the job's user. The plugin has only what srun and the watcher share with it.

pub mod census;
#[cfg(feature = "cli")]
mod disks;
pub mod file_io;
#[cfg(feature = "cli")]
mod idle;
#[cfg(feature = "cli")]
mod peers;
#[cfg(feature = "cli")]
mod ports;
#[cfg(feature = "cli")]
pub mod program;
#[cfg(feature = "cli")]
mod progress;
pub mod protocol;
#[cfg(feature = "cli")]
mod sockets;
#[cfg(feature = "cli")]
mod survey;
#[cfg(feature = "cli")]
mod tcp_meter;
#[cfg(feature = "cli")]
mod traffic;

#[cfg(feature = "cli")]
pub use survey::look;
