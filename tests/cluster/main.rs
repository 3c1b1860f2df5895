//! The plugin on real Slurm, in the guests that `tests/lab/cluster.sh` starts. A file per feature.
//!
//! An agreement test breaks the machine for real, shows that a real program suffers, and shows that
//! we said so beforehand. Its twin shows that on the healthy machine the program works and we are silent.

#[path = "../common/run.rs"]
mod run;

mod lab;

mod accounting;
mod binds;
mod cgroups;
mod command;
mod containers;
mod endings;
mod evidence;
mod faults;
mod gate;
mod gpu;
mod health_check;
mod inspections;
mod kernel;
mod launches;
mod mail;
mod manual;
mod memlock;
mod memory_advice;
mod mpi;
mod oom_kill_step;
mod oom_report;
mod oom_requeue;
mod options;
mod ping;
mod rdma;
mod reporting_a_bug;
mod requeue;
mod requeue_races;
mod running;
mod shm;
mod sizing;
mod thrashing;
mod trust;
mod usage;
mod why;

// These need other guests or much time, and have targets of their own in the Makefile.
mod apptainer_binds;
mod apptainer_flags;
mod cgroup_v1;
mod packages;
mod soak;
mod three_nodes;
mod torch;
