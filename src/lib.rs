//! A Slurm SPANK plugin, and its companion command, that check a step before it starts, watch
//! it run and explain a bad ending. `docs/architecture.md` is the map. The crate has no Rust API to build on.

#![deny(unsafe_code)]
// The plugin and the command each use a part of the shared code. Linting both finds what is dead.
#![cfg_attr(not(all(feature = "cli", feature = "plugin")), allow(dead_code, unused_imports))]

mod checks;
mod debug;
mod files;
mod finding;
mod forecast;
mod gate;
mod inspect;
mod kernel_log;
mod look;
mod policy;
mod probe;
mod report;
#[allow(unsafe_code)]
mod sys;
mod watch;
mod workload;

#[cfg(feature = "plugin")]
#[allow(unsafe_code)]
mod spank;

#[cfg(feature = "cli")]
mod binds;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod pmi;
#[cfg(feature = "cli")]
mod site;

#[cfg(any(feature = "harness", all(test, feature = "cli")))]
#[doc(hidden)]
pub mod harness;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::run_command;
