//! Everything that runs a command or opens a file.

pub mod command;
pub mod gather;
mod output_file;
mod output_paths;
mod own_limit;
mod row;
pub mod sacct;
pub mod slurm;
pub mod squeue;
