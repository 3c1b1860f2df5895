//! The I/O that the plugin and the command share.

pub mod batch_fifo;
#[allow(unsafe_code)]
pub mod child;
pub mod debug;
#[allow(unsafe_code)]
mod descriptors;
mod dir;
pub mod srun_client;
mod wait;

pub use descriptors::{close_all_but, inherited, inherited_socket};
pub use dir::Dir;
pub use wait::{poll_timeout, tell, wait_for};
