//! What happened to a job: Slurm's record of it, joined with our own lines in its output.

pub mod array;
pub mod explanation;
mod from_comment;
mod from_state;
pub mod job_history;
pub mod job_id;
pub mod output_file;
mod own_limit;
pub mod record;
pub mod slurm;
