//! Finds the commands that a shell script will start. This is no shell: what it does not understand
//! only weakens the evidence.

mod builtins;
mod cursor;
mod effects;
mod state;
pub mod syntax;
mod variables;

pub use builtins::HARMLESS;
pub use effects::{Started, commands};
pub use state::Command;
