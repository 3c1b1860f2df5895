//! The commands that a shell script will start. This is no shell: what it does not understand only
//! weakens the evidence.

mod effects;
pub mod syntax;

pub use effects::{HARMLESS, Started, commands};
