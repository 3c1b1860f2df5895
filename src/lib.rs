//! The SPANK plugin: all that runs inside srun and slurmstepd. `docs/root.md` says what it does as root.

// Without Slurm's headers there are no hooks, and the rest is built only for its tests.
#![cfg_attr(not(feature = "plugin"), allow(dead_code, unused_imports))]

mod channel;
#[allow(unsafe_code)]
mod os;
mod prepared;
mod questions;
mod shared_page;
#[cfg(feature = "plugin")]
#[allow(unsafe_code)]
mod slurm;
#[cfg(feature = "plugin")]
#[allow(unsafe_code)]
mod spank;
#[cfg(feature = "plugin")]
mod watch;
