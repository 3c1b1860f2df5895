//! RDMA ports and their device nodes, from sysfs. No device is opened.

mod addressing;
mod port;
mod sysfs;

pub use addressing::{read_gids, usual_gid_index, usual_key_index};
pub use port::{DeviceFile, Fabric, Link, Port, State};
pub use sysfs::{parse_rate, read};
