//! What the watcher's readings mean. The watcher reads the node, and the thresholds, diagnoses and words are here.
//!
//! Where a reading is needed only in some cases, a function takes a closure that makes it.

pub mod complaints;
pub mod counters;
pub mod crashes;
pub mod duties;
pub mod gpus;
pub mod inspections;
pub mod kills;
pub mod levels;
pub mod room;
pub mod shm;
pub mod step_notes;
pub mod tasks;
pub mod throttle;
pub mod tmpfs;
pub mod vetting;
pub mod waits;

/// Returns step 7.0 with the default policy.
#[cfg(test)]
fn test_step() -> crate::facts::Step {
    use protocol::policy::{Options, Policy, Site};
    let origin = protocol::report::logfmt::Origin {
        step: protocol::report::StepId { job: 7, step: 0 },
        array_task: None,
        uid: 1000,
        node: "n1".into(),
    };
    let policy = Policy::resolve(&Site::default(), &Options::default());
    crate::facts::Step::alone(origin, policy)
}

#[cfg(test)]
const BATCH_STEP: protocol::report::StepId = protocol::report::StepId {
    job: 7,
    step: 0xffff_fffb,
};
