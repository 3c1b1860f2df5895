//! What slurmstepd knows of its step before it forks the tasks. Each task has a copy.

use crate::os::{Command, Identity, StepCgroup};
use crate::shared_page::SharedPage;
use protocol::probe::{InUse, NodeMounts};
use std::sync::OnceLock;
use std::time::SystemTime;
use step::facts::Step;
use step::signs::complaints::CgroupError;

pub static PREPARED: OnceLock<Prepared> = OnceLock::new();

pub struct Prepared {
    pub step: Step,
    pub started: SystemTime,
    pub user: Identity,
    pub command: Command,
    pub page: SharedPage,
    pub in_use: InUse,
    /// As the job's environment has them, so only for the user's own inspections.
    pub job_nodes: String,
    pub in_heterogeneous_job: bool,
    pub has_task_prolog: bool,
    /// These two are also for the probe, since another plugin may move the task into a container.
    pub node_mounts: NodeMounts,
    pub cgroup: Result<StepCgroup, CgroupError>,
}
