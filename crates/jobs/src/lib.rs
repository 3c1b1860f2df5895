//! A job after the fact. Slurm's record and the output come in; `why` and `usage` are pure.
//!
//! Only `read` runs commands and opens files. Nothing here knows how the plugin words things.

pub mod cause;
pub mod clock;
pub mod errors;
pub mod evidence;
pub mod history;
pub mod job_id;
pub mod logfmt;
pub mod marked;
pub mod read;
pub mod record;
pub mod resources;
pub mod runs;
mod shell;
pub mod state;
pub mod usage;
pub mod why;
