//! All that we ask of Slurm. Nothing else knows its C API.

pub mod api;
mod cluster;
pub mod controller;
mod error;
pub mod fault;
pub mod health;
mod job;
mod limits;
pub mod own_job;
mod test_job;
