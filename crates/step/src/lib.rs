//! Every decision about a step, as state machines. `NodeStart` and `Gate` decide whether it starts. Then
//! `NodeStep` follows it in each slurmstepd, and `WholeStep` beside srun.
//!
//! Each takes an event and the time, and returns what to do. Without `std` there is no I/O and no clock here.

#![no_std]
#![forbid(unsafe_code)]

#[macro_use]
extern crate alloc;

pub mod controller;
pub mod exit;
pub mod facts;
pub mod given_list;
pub mod history;
pub mod kernel_log;
pub mod late_limits;
pub mod memory;
pub mod node;
mod prelude;
pub mod requeue;
pub mod signs;
pub mod start;
pub mod whole;
