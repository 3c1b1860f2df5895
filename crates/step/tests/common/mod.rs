//! The step that these tests start from.

use preflight_step::facts::Step;
use protocol::policy::{Options, Policy, Site};
use protocol::report::StepId;
use protocol::report::logfmt::Origin;

/// Returns step `number` of job 7, alone on n1, at a site that has no settings.
pub fn step_of_job_7(number: u32, options: &Options) -> Step {
    let origin = Origin {
        step: StepId {
            job: 7,
            step: number,
        },
        array_task: None,
        uid: 1000,
        node: "n1".into(),
    };
    Step::alone(origin, Policy::resolve(&Site::default(), options))
}
