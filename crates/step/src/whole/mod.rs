//! What the user is told of a running step. srun has one for all nodes, and a node without srun has its own.

mod comparison;
mod ending;
mod hearing;
mod machine;
mod members;
pub mod merged;
mod storm;
mod telling;

pub use ending::OUTLIVED;
pub use machine::{Input, Output, Settings, WholeStep};
