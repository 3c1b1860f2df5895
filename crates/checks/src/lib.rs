//! Reads a node and a program, before the start or while it runs, and judges them. Only the command links this.

pub mod files;
pub mod forecast;
pub mod inspection;
pub mod manual;
pub mod pipeline;
pub mod probe;
pub mod rules;
pub mod workload;

#[allow(unsafe_code)]
mod clock;
#[allow(unsafe_code)]
mod names;
