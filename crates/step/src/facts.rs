//! What a node knows of its step when it starts.

use crate::controller::Ceiling;
use crate::prelude::*;
use protocol::memory::MemoryRequest;
use protocol::policy::Policy;
use protocol::report::fields;
use protocol::report::logfmt::Origin;
use protocol::wire::Invitation;

/// A step, as one of its nodes sees it.
#[derive(Clone, Debug)]
pub struct Step {
    pub origin: Origin,
    pub nodes: u32,
    pub tasks: u32,
    pub local_tasks: u32,
    pub is_heterogeneous: bool,
    /// The step is in a heterogeneous job, but not in its first component. Slurm lets only the first end the others.
    pub is_later_job_component: bool,
    pub node_index: u32,
    /// srun has opened a port for the nodes of this step.
    pub invitation: Option<Invitation>,
    /// The tasks are the daemons of Open MPI's mpirun, which kills srun soon after a rank has died.
    pub is_under_open_mpi: bool,
    /// srun prints the step's errors on a terminal.
    pub prints_on_a_terminal: bool,
    /// `--preflight-usage` was given to this step, and not to its job.
    pub asks_for_usage_itself: bool,
    pub policy: Policy,
    /// Slurm has `--oom-kill-step`, which sees a kill if it comes before the node's first exit.
    pub slurm_has_option: bool,
    /// What Slurm gave the job on this node. It is 0 if that is not known.
    pub job_memory: u64,
    pub job_nodes: u32,
    /// The partitions, as in `small,large`, if sbatch was given several. Slurm names only the one in which a job runs.
    pub submitted_partitions: String,
    /// What Slurm would accept for this job. It is asked for only when more memory is to be advised.
    pub ceiling: Option<Ceiling>,
    /// All the memory that the node has.
    pub node_memory: u64,
    pub stack_limit: Option<u64>,
    pub job_request: Option<MemoryRequest>,
    pub step_request: Option<MemoryRequest>,
}

impl Step {
    /// Returns a step with one task on one node, of which nothing else is known.
    pub fn alone(origin: Origin, policy: Policy) -> Self {
        Self {
            origin,
            nodes: 1,
            tasks: 1,
            local_tasks: 1,
            is_heterogeneous: false,
            is_later_job_component: false,
            node_index: 0,
            invitation: None,
            is_under_open_mpi: false,
            prints_on_a_terminal: false,
            asks_for_usage_itself: false,
            policy,
            slurm_has_option: false,
            job_memory: 0,
            job_nodes: 1,
            submitted_partitions: String::new(),
            ceiling: None,
            node_memory: u64::MAX,
            stack_limit: None,
            job_request: None,
            step_request: None,
        }
    }

    /// Returns what to print of `text`. A terminal gets no line of fields.
    pub fn for_its_reader(&self, text: String) -> String {
        if self.prints_on_a_terminal {
            return fields::removed_from(&text);
        }
        text
    }

    pub fn job_has_other_nodes(&self) -> bool {
        self.job_nodes > 1
    }

    /// The partitions in which the job could run again, starting with the one that it is in.
    pub fn partitions<'a>(&'a self, present: &'a str) -> Vec<&'a str> {
        const MOST_PARTITIONS: usize = 8;
        let mut partitions = vec![present];
        let submitted = self.submitted_partitions.split(',');
        // A list without the present partition has been replaced since, as by the site's job_submit.
        if submitted.clone().any(|name| name == present) {
            let others = submitted.filter(|name| *name != present);
            partitions.extend(others.take(MOST_PARTITIONS));
        }
        partitions
    }

    /// How long a node that acts for the whole step waits before it calls slurmctld.
    ///
    /// A few nodes do not wait, and the number whose turn has come doubles every half second. The first
    /// call kills the tasks on the nodes that still wait, so those make none.
    pub fn turn(&self) -> Duration {
        const AT_ONCE: u64 = 4;
        const DOUBLING_MS: u64 = 500;
        // Multiples of the golden ratio spread evenly, so that a rack of bad nodes gets different turns.
        const GOLDEN_FRACTION: u32 = 0x9e37_79b9;
        let fraction = self.node_index.wrapping_mul(GOLDEN_FRACTION);
        let place = (u64::from(fraction) * u64::from(self.nodes)) >> u32::BITS;
        let groups = (place / AT_ONCE).max(1);
        let doublings = groups.ilog2();
        // Between two doublings, the turns are evenly spaced.
        let since_last_doubling_ms = ((DOUBLING_MS * groups) >> doublings) - DOUBLING_MS;
        Duration::from_millis(DOUBLING_MS * u64::from(doublings) + since_last_doubling_ms)
    }
}
