//! Reading files that may be missing, damaged or hostile, on this machine or in a saved tree.

mod access;
mod attributes;
mod journal;
mod packed;
mod reading;
mod root;

pub use access::Access;
pub use attributes::Attributes;
pub use journal::{Answers, Journal};
pub use packed::{Metadata, Packed};
pub use reading::{Reading, Unreadable, Why, noted, optional, read_text};
pub use root::Root;
