//! All that a requeue, or the advice after a kill, asks of slurmctld. The plugin answers with Slurm's API, and the simulation with a model.

use crate::prelude::*;
use protocol::memory::MemoryRequest;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Running,
    Suspended,
    Pending,
    Over,
}

/// Whether the job is kept from starting.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Hold {
    #[default]
    None,
    /// Its owner or an admin has asked for that.
    OnPurpose,
    /// A suspend takes a job's priority away, and a requeue does not give it back.
    LeftBySuspend,
}

/// The job, as slurmctld has it.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub state: State,
    pub hold: Hold,
    pub restarts: u32,
    pub is_batch: bool,
    pub may_be_requeued: bool,
    pub is_heterogeneous: bool,
    /// The job was submitted to another cluster of a federation, which keeps its request.
    pub runs_on_a_sibling: bool,
    pub ran_before_this_step: Duration,
    pub comment: Vec<u8>,
    /// A pending job has a list here, and a running one only the partition that it is in.
    pub partition: String,
    /// These three are host lists.
    pub nodes: String,
    pub required_nodes: String,
    pub excluded_nodes: String,
    /// `None` if the job has all the memory of each node.
    pub request: Option<MemoryRequest>,
    /// The job named no memory, so the request is the site's default.
    pub is_default_request: bool,
    /// These two are what the job has got on an average node.
    pub memory_per_node: u64,
    pub cpus_per_node: u32,
    pub cpus_per_task: u32,
}

/// How the next run is to differ from this one.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Memory(MemoryRequest),
    /// A host list, which replaces the job's own.
    Exclude(String),
}

/// Slurm's answer about a job that is only tested, as with `sbatch --test-only`.
#[derive(Clone, Debug, PartialEq)]
pub enum TestResult {
    /// The site's job_submit may have moved it to this partition.
    Runs {
        partition: String,
    },
    /// No node that is up can run it. Slurm does not say whether a node that is down or draining could.
    NoNodes,
    Rejected {
        words: String,
    },
}

/// The limits that Slurm applies only when it schedules a job, so that a test job passes them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LateLimits {
    pub memory_per_node: u64,
    /// Above this, Slurm gives the job more CPUs.
    pub memory_per_cpu: Option<u64>,
    /// A cautious bound for the limits that a test job does judge, for when no test job can pass.
    pub memory_if_untested: u64,
}

/// What jobs can have of a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodeSize {
    pub memory: u64,
    pub cpus: u32,
}

/// The most that Slurm would give a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ceiling {
    /// The job named no memory, so its limit is the site's default.
    pub is_default_request: bool,
    /// The limits of the most generous of the job's partitions, with its QOS and association.
    pub limits: LateLimits,
    pub node: NodeSize,
    pub cpus_per_node: u32,
    pub cpus_per_task: u32,
}

#[derive(Clone, Debug)]
pub enum CallError {
    /// The call may still have had its effect.
    NoAnswer(String),
    Refused(String),
}

/// slurmctld, for one job. The other calls are about the job as `record` last saw it.
pub trait Controller {
    fn record(&mut self) -> Result<Record, CallError>;
    fn late_limits(&mut self, partition: &str) -> Result<LateLimits, CallError>;
    fn node_size(&mut self, node: &str) -> Result<NodeSize, CallError>;
    /// Returns a host list.
    fn nodes_of(&mut self, partition: &str) -> Result<String, CallError>;
    /// How long Slurm keeps a requeued job waiting.
    fn requeue_delay(&mut self) -> Result<Duration, CallError>;
    /// Tests a job like this one, as its owner. Without a change, that is the control for the other tests.
    fn test_job(
        &mut self,
        partition: &str,
        change: Option<&Change>,
    ) -> Result<TestResult, CallError>;
    /// Asks whether the site's job_submit would let the owner make the change, and changes nothing.
    fn rehearse(&mut self, change: &Change) -> Result<(), CallError>;

    fn set_comment(&mut self, comment: &[u8]) -> Result<(), CallError>;
    fn add_admin_comment(&mut self, line: &str) -> Result<(), CallError>;
    /// It does nothing to a job that has ended, so that a cancelled job does not come back.
    fn requeue(&mut self) -> Result<(), CallError>;
    /// Only a pending job takes a change.
    fn apply(&mut self, change: &Change) -> Result<(), CallError>;
    fn release(&mut self) -> Result<(), CallError>;
}
