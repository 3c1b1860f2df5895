//! The command, on made-up trees and files. What needs real Slurm is in `tests/cluster`.

#[path = "../common/run.rs"]
mod run;

mod made_up_jobs;
mod parts;
mod pythons;
mod scenarios;
mod tree;
mod verdict;

mod bad_input;
mod binds;
mod broken_nodes;
mod doctor;
mod fabric;
mod first_release;
mod formats;
mod gpu_jobs;
mod gpus_and_cgroups;
mod healthy_nodes;
mod imports;
mod launches;
mod log;
mod mpi;
mod pmi;
mod properties;
mod resolver;
mod save;
mod settings;
mod snapshots;
mod usage;
mod why;
mod why_arrays;
mod why_errors;
mod why_without_slurm;
mod working_jobs;
