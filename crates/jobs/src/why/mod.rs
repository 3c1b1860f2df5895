//! Explains what happened to a job. Nothing here runs a command, opens a file or reads the clock.

pub mod array;
mod earlier_run;
pub mod explanation;
mod from_comment;
mod from_findings;
mod from_output_path;
mod from_script;
mod from_state;
mod from_text;
mod from_time_limit;
pub mod job;
pub mod pending;
pub mod recent;
pub mod rerun;
mod sbatch_line;
mod ulimit;
