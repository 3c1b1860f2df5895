//! What one node does about its part of a running step. `machine` takes the events, and each other file has one concern.

mod calls;
mod deadline;
mod events;
mod exits;
mod findings;
mod inspections;
mod kills;
mod machine;
mod requeue;
mod samples;
mod schedule;
mod srun;
mod stalls;
mod state;

pub use events::{Action, Call, Event, Inspect, PeakMemory, Start, Verdict};
pub use schedule::Schedule;
pub use state::NodeStep;
