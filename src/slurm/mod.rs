//! All that we ask of Slurm. Nothing else knows its C API.

pub mod api;
pub mod controller;
pub mod fault;
pub mod health;
mod limits;
pub mod more_memory;
pub mod requeue;
