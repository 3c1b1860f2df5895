//! What the command prints, and the records that it reads for that.

pub mod digest;
pub mod formats;
pub mod log_line;
mod log_time;
