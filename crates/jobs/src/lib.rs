//! A job after the fact. Slurm's record and the output come in; `why` is pure.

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
