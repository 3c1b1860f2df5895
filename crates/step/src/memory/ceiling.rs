//! The most memory that Slurm would give a job, so that no size is advised which it would refuse.

use crate::controller::{CallError, Ceiling, Controller, LateLimits};
use crate::facts::Step;

/// Asks slurmctld for the ceiling, in the most generous of the job's partitions.
///
/// It only reads. Nobody has asked for a requeue, so no test job is sent through the site's job_submit.
pub fn ask(step: &Step, controller: &mut impl Controller) -> Result<Ceiling, CallError> {
    let record = controller.record()?;
    let mut limits = LateLimits {
        memory_per_node: 0,
        memory_per_cpu: None,
        memory_if_untested: 0,
    };
    for partition in step.partitions(&record.partition) {
        let of_partition = controller.late_limits(partition)?;
        if of_partition.memory_per_node > limits.memory_per_node {
            limits = of_partition;
        }
    }
    Ok(Ceiling {
        is_default_request: record.is_default_request,
        limits,
        node: controller.node_size(&step.origin.node)?,
        cpus_per_node: record.cpus_per_node,
        cpus_per_task: record.cpus_per_task,
    })
}
