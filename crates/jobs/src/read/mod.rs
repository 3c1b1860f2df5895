//! Everything that runs a command or opens a file.

pub mod command;
pub mod gather;
pub mod output_file;
mod output_paths;
pub mod row;
pub mod sacct;
pub mod script;
pub mod site;
pub mod slurm;
pub mod squeue;
pub mod sstat;
mod trial_write;
