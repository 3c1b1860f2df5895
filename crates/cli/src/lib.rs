//! The `slurm-preflight` command: its subcommands, and what it does for the plugin.

pub mod gate;
pub mod ping;
pub mod report;
pub mod site;
mod subcommands;

pub use subcommands::run_command;
