//! What the site and the user asked for, and what follows from it for a finding.

mod decision;
mod needs;
mod options;
mod requeue;
mod resolved;
mod site;
mod skips;
mod time;
mod values;

pub use decision::{Decision, decide, shows};
pub use needs::Needs;
pub use options::{Flag, NeedsOrigin, Options};
pub use requeue::{Requeue, RequeueRequest};
pub use resolved::{Fix, Policy};
pub use site::{NEWEST_CHECKED_SLURM, Site};
pub use skips::{Skips, ids_named_by};
pub use time::{parse_duration, parse_time};
pub use values::{BadValue, Mode, SiteUsage, parse_size, parse_switch};
