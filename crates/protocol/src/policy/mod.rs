//! What the site and the user asked for, and what follows from it for a finding.

mod decision;
mod options;
mod requeue;
mod resolved;
mod site;
mod values;

pub use decision::{Decision, decide, shows};
pub use options::{Flag, GivenList, NeedsOrigin, Options, Source};
pub use requeue::{Requeue, RequeueRequest};
pub use resolved::{Fix, Policy};
pub use site::{NEWEST_CHECKED_SLURM, Site};
pub use values::{
    BadValue, Mode, Needs, Skips, parse_duration, parse_size, parse_switch, parse_time,
};
