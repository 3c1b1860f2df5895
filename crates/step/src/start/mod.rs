//! The start of a step: whether it is refused, whose fault that is, and whether the job moves on.
//!
//! A `NodeStart` runs in each node's first task, and a `Gate` beside srun. SPANK has no barrier, so the nodes
//! agree through the gate. A node that gets no answer from it decides for itself.

mod blame;
mod gate;
mod node;
mod remarks;
mod tally;
mod task;

pub use gate::{Gate, GateInput, GateOutput};
pub use node::{Action, Event, Next, NodeStart, Surroundings, Turn};
pub use remarks::{
    IdleOptions, RESTARTED, memlock_was_raised, ping_failed, ping_needs_srun, start_of_a_new_run,
};
pub use tally::{Difference, Fabrics};
pub use task::{QUESTION_TO_ROOT, delay_before_refusing, longest_ping, longest_wait, tasks_wait};
