//! The I/O that the plugin and the command share.

#[allow(unsafe_code)]
pub mod child;
pub mod debug;
#[allow(unsafe_code)]
mod descriptors;
mod dir;
pub mod job_socket;
pub mod srun_client;
mod wait;

pub use descriptors::{close_all_but, inherited, inherited_socket};
pub use dir::Dir;
pub use wait::{poll_timeout, tell, wait_for};
