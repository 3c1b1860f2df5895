//! Requeues a job, either with more memory or without its bad nodes.
//!
//! A requeue has two stages. Planning only asks questions. Carrying the plan out changes the job, in an order
//! that can be taken up again after any call, since any answer of slurmctld may be lost.
//!
//! A test job asks Slurm whether the change is allowed. If that fails, the same job without the change is the control:
//! the change is at fault only if the two answers differ. A job that Slurm accepts can still be above a limit of its
//! partition, QOS or association, and stay pending for ever. Those limits are the only ones that the plugin reads itself.

mod bad_nodes;
mod carry_out;
mod more_memory;
pub mod next_run;
mod plan;
mod planning;
mod refusal;
mod stages;
pub mod submission;

pub use more_memory::would_help;
pub use plan::{Plan, Reason};
pub use refusal::NoRequeue;
pub use stages::{Delay, Progress, Stage};

use crate::controller::Controller;
use crate::facts::Step;
use stages::Stop;

/// Makes the calls of one stage. Each of them can block, so the caller gives this a thread of its own.
pub fn advance(stage: &Stage, step: &Step, controller: &mut impl Controller) -> Progress {
    let result = match stage {
        Stage::Plan(reason) => planning::make(reason, step, controller),
        Stage::CarryOut(plan) => carry_out::requeue(plan, step, controller),
        Stage::Withdraw(plan) => carry_out::withdraw(plan, step, controller),
    };
    match result {
        Ok(progress) => progress,
        Err(Stop::Postponed(delay)) => Progress::Postponed(delay),
        Err(Stop::Refused(why)) => Progress::NotRequeued(why),
    }
}
