//! Which of the limits of a job's partition, QOS and association apply to it.

use crate::controller::LateLimits;
use protocol::finding::MIB;

/// Slurm's "no limit" and "not set" are above this.
const LARGEST: u64 = 1 << 56;

/// `MaxMemPerNode` or `MaxMemPerCPU`, of a partition or of the whole cluster.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct MostMemory {
    pub mib: u64,
    pub is_per_cpu: bool,
}

/// What one QOS or association allows of one resource.
#[derive(Default)]
pub struct Limits {
    pub per_node: Option<u64>,
    pub per_job: Option<u64>,
    pub minutes_per_job: Option<u64>,
    pub for_all_jobs: Option<u64>,
    /// Only a QOS has these two.
    pub per_user: Option<u64>,
    pub per_account: Option<u64>,
}

impl Limits {
    fn tighten(&mut self, other: &Self) {
        tighten(&mut self.per_node, other.per_node);
        tighten(&mut self.per_job, other.per_job);
        tighten(&mut self.minutes_per_job, other.minutes_per_job);
        tighten(&mut self.for_all_jobs, other.for_all_jobs);
        tighten(&mut self.per_user, other.per_user);
        tighten(&mut self.per_account, other.per_account);
    }
}

fn tighten(limit: &mut Option<u64>, other: Option<u64>) {
    if let Some(value) = other
        && value < limit.unwrap_or(LARGEST)
    {
        *limit = Some(value);
    }
}

/// The limits on one resource, by where they come from.
#[derive(Default)]
pub struct Resource {
    of_qos: Limits,
    of_association: Limits,
}

impl Resource {
    pub fn add_qos(&mut self, limits: &Limits) {
        self.of_qos.tighten(limits);
    }

    pub fn add_association(&mut self, limits: &Limits, is_the_users: bool) {
        if is_the_users {
            self.of_association.tighten(limits);
            return;
        }
        // A user's association has inherited the account's other limits, or has replaced them.
        tighten(&mut self.of_association.for_all_jobs, limits.for_all_jobs);
    }

    fn most_on_a_node(&self, job: &Allocation) -> u64 {
        let nodes = u64::from(job.nodes.max(1));
        let minutes = u64::from(job.minutes.max(1));
        let share = |limit: Option<u64>, parts: u64| limit.map_or(u64::MAX, |limit| limit / parts);
        // A QOS's limit replaces the association's limit of the same kind.
        let (qos, association) = (&self.of_qos, &self.of_association);
        let minutes_per_job = qos.minutes_per_job.or(association.minutes_per_job);
        share(qos.per_node.or(association.per_node), 1)
            .min(share(qos.per_job.or(association.per_job), nodes))
            .min(share(qos.for_all_jobs.or(association.for_all_jobs), nodes))
            .min(share(minutes_per_job, nodes * minutes))
            .min(share(qos.per_user, nodes))
            .min(share(qos.per_account, nodes))
    }
}

/// The limits of a job's QOS and associations. Memory is in MiB.
#[derive(Default)]
pub struct Accounting {
    pub memory: Resource,
    pub billing: Resource,
    /// Slurm then rejects a job that is above a limit, so a test job tells.
    pub denies_on_limit: bool,
}

/// What a job has got.
pub struct Allocation {
    pub nodes: u32,
    pub minutes: u32,
    /// It is `None` if the partition does not bill for memory.
    pub memory_per_billing: Option<u64>,
}

impl LateLimits {
    /// A partition's limit replaces the cluster's.
    pub fn of_partition(partitions: MostMemory, clusters: MostMemory) -> Self {
        let mut limits = Self {
            memory_per_node: u64::MAX,
            memory_per_cpu: None,
            memory_if_untested: u64::MAX,
        };
        let is_set = partitions != MostMemory::default();
        let most = if is_set { partitions } else { clusters };
        if !(1..LARGEST).contains(&most.mib) {
            return limits;
        }
        let bytes = most.mib.saturating_mul(MIB);
        if most.is_per_cpu {
            limits.memory_per_cpu = Some(bytes);
        } else {
            limits.memory_per_node = bytes;
        }
        limits
    }

    pub fn add_accounting(&mut self, accounting: &Accounting, job: &Allocation) {
        let memory = accounting.memory.most_on_a_node(job).saturating_mul(MIB);
        self.memory_per_node = self.memory_per_node.min(memory);
        if let Some(memory_per_billing) = job.memory_per_billing {
            // Whatever the weights are, the billing grows no faster than the memory does.
            let billing = accounting.billing.most_on_a_node(job);
            self.memory_if_untested = billing.saturating_mul(memory_per_billing);
        }
        if !accounting.denies_on_limit {
            self.memory_per_node = self.memory_per_node.min(self.memory_if_untested);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn per_job(limit: u64) -> Limits {
        Limits {
            per_job: Some(limit),
            ..Limits::default()
        }
    }

    fn memory_on_each_of_two_nodes(accounting: &Accounting) -> u64 {
        let job = Allocation {
            nodes: 2,
            minutes: 10,
            memory_per_billing: Some(MIB),
        };
        let mut limits = LateLimits::of_partition(MostMemory::default(), MostMemory::default());
        limits.add_accounting(accounting, &job);
        limits.memory_per_node
    }

    #[test]
    fn a_partitions_limit_replaces_the_clusters() {
        let clusters = MostMemory {
            mib: 100,
            is_per_cpu: false,
        };
        let partitions = MostMemory {
            mib: 500,
            is_per_cpu: true,
        };
        let limits = LateLimits::of_partition(MostMemory::default(), clusters);
        assert_eq!(limits.memory_per_node, 100 * MIB);
        let limits = LateLimits::of_partition(partitions, clusters);
        assert_eq!(limits.memory_per_node, u64::MAX);
        assert_eq!(limits.memory_per_cpu, Some(500 * MIB));
    }

    #[test]
    fn a_qos_replaces_the_users_limit_only_if_it_sets_one() {
        let mut accounting = Accounting::default();
        accounting.memory.add_association(&per_job(100), false);
        accounting.memory.add_association(&per_job(200), true);
        accounting.memory.add_qos(&per_job(u64::MAX));
        assert_eq!(memory_on_each_of_two_nodes(&accounting), 100 * MIB);
        accounting.memory.add_qos(&per_job(800));
        assert_eq!(memory_on_each_of_two_nodes(&accounting), 400 * MIB);
    }

    #[test]
    fn billing_is_left_to_a_test_job_where_slurm_would_reject_it() {
        let mut accounting = Accounting::default();
        accounting.billing.add_qos(&per_job(60));
        assert_eq!(memory_on_each_of_two_nodes(&accounting), 30 * MIB);
        accounting.denies_on_limit = true;
        assert_eq!(memory_on_each_of_two_nodes(&accounting), u64::MAX);
    }
}
