//! The counters of a job and of its step at one moment. Sizes are in bytes.

/// The job's counters on this node, with those of the step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// All that is charged to the job on this node.
    pub charged: u64,
    /// The part of `charged` that the kernel could drop.
    pub cache: u64,
    pub mapped_files: u64,
    /// Files in /dev/shm and the like that no process has mapped.
    pub unmapped_tmpfs: u64,
    /// What is in swap and nowhere else.
    pub swapped: u64,
    /// The most of `charged` so far. It is `None` before Linux 5.19.
    pub peak: Option<u64>,
    /// The kernel has forgotten the peaks before the last sample, as it can from Linux 6.12.
    pub peak_was_reset: bool,
    /// How often the job or the step has been at its limit.
    pub limit_hits: u64,
    pub step: Paging,
}

/// The step's counters, which show whether it thrashes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Paging {
    /// The lower of the step's and the job's limit, and whether it is the step's.
    pub limit: Option<(u64, bool)>,
    /// The memory of processes and of tmpfs files, which the kernel cannot drop.
    pub pinned: u64,
    pub swapped: u64,
    /// The most that one process has mapped of files. It is read only when it is asked for.
    pub mappings: u64,
    pub faults: u64,
    pub major_faults: u64,
    /// Pages that were fetched again after they had been dropped.
    pub file_refaults: u64,
    pub swap_refaults: u64,
    pub user_microseconds: u64,
}
