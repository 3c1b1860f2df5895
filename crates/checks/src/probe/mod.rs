//! Reads the node into `Facts`. Each source has a file, and no judgement is made here.

pub mod bundle;
pub mod cgroup;
pub mod disk;
mod facts;
mod file_owners;
pub mod gpu;
pub mod gpu_driver;
pub mod jobs;
pub mod meeting;
pub mod memlock;
pub mod nccl_interface;
pub mod net;
mod network;
pub mod node_tmp;
pub mod pmix;
pub mod process;
pub mod rdma;
pub mod settings;
pub mod shm;
pub mod surroundings;
pub mod tmpdir;
pub mod verbs;

pub use facts::{Basics, Facts, Vantage};
pub use network::Network;
