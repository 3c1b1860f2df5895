//! Explains what happened to a job. Nothing here runs a command, opens a file or reads the clock.

pub mod array;
mod earlier_run;
pub mod explanation;
mod from_comment;
mod from_findings;
mod from_own_limit;
mod from_state;
pub mod job;
pub mod recent;
pub mod rerun;
mod sbatch_line;
mod shell;
