//! Which of the watcher's optional duties a step needs.

use crate::facts::Step;

pub fn is_inspected(step: &Step) -> bool {
    step.policy.inspects && !step.origin.step.is_extern()
}

/// Says whether we make one kill take the whole step. Before Slurm 24.11 we stand in for its option.
pub fn sets_oom_group(step: &Step) -> bool {
    step.policy.oom_kill_step && !step.slurm_has_option && !step.origin.step.is_extern()
}

/// A batch step hears its job's other steps in order to add up their memory, to wait for their requeue, or to find
/// idle nodes.
pub fn hears_other_steps(step: &Step) -> bool {
    let looks_for_idle_nodes = step.job_has_other_nodes() && step.policy.inspects;
    // A step leaves its line to a batch step that listens, so one that only logs must not listen for it.
    let may_tell_usage = step.policy.tells_usage || step.policy.oom_requeue.is_some();
    step.origin.step.is_batch() && (may_tell_usage || looks_for_idle_nodes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signs::{BATCH_STEP, test_step};

    #[test]
    fn the_oom_group_is_left_to_a_slurm_that_has_the_option() {
        let mut step = test_step();
        step.policy.oom_kill_step = true;
        assert!(sets_oom_group(&step));
        step.slurm_has_option = true;
        assert!(!sets_oom_group(&step));
    }

    #[test]
    fn only_a_batch_step_with_a_reason_hears_the_others() {
        let mut step = test_step();
        step.policy.inspects = true;
        step.policy.measures_usage = true;
        step.policy.tells_usage = false;
        step.policy.oom_requeue = None;
        step.job_nodes = 2;
        assert!(!hears_other_steps(&step));
        step.origin.step = BATCH_STEP;
        assert!(hears_other_steps(&step));
        step.job_nodes = 1;
        assert!(!hears_other_steps(&step));
        step.policy.tells_usage = true;
        assert!(hears_other_steps(&step));
    }
}
