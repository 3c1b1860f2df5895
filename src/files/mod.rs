//! Reading files that may be missing, damaged or hostile, on this machine or in a saved tree.

mod attributes;
mod journal;
mod packed;
mod reading;
mod root;

#[cfg(feature = "cli")]
mod compression;
#[cfg(feature = "cli")]
mod image;
#[cfg(feature = "cli")]
mod sif;
#[cfg(feature = "cli")]
mod span;
#[cfg(feature = "cli")]
mod squashfs;

pub use attributes::Attributes;
#[cfg(feature = "cli")]
pub use image::Image;
pub use journal::{Answers, Journal};
pub use reading::{Reading, Unreadable, Why, noted, optional, read_text};
pub use root::{Access, Root};
