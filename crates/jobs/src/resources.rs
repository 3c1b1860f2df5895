//! What Slurm has given a job, and what it has seen a step use.

use protocol::policy::parse_size;

/// These are the totals of all nodes, from a list such as `cpu=2,mem=200M,node=1`. What is not known is 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resources {
    pub cpus: u32,
    pub nodes: u32,
    pub memory: u64,
    /// Many sites do not record GPUs.
    pub gpus: u32,
}

impl Resources {
    pub fn parse(list: &str) -> Self {
        let count = |name| item_of(list, name)?.parse().ok();
        Self {
            cpus: count("cpu").unwrap_or(0),
            nodes: count("node").unwrap_or(0),
            memory: item_of(list, "mem").and_then(bytes_in).unwrap_or(0),
            gpus: count("gres/gpu").unwrap_or_else(|| gpus_of_all_models(list)),
        }
    }

    pub fn memory_per_node(&self) -> u64 {
        self.memory / u64::from(self.nodes.max(1))
    }

    pub fn cpus_per_node(&self) -> u32 {
        self.cpus.div_ceil(self.nodes.max(1))
    }
}

/// A site may record only the models, as in `gres/gpu:a100=2`.
fn gpus_of_all_models(list: &str) -> u32 {
    let items = list.split(',').filter_map(|item| item.split_once('='));
    let models = items.filter(|(name, _)| name.starts_with("gres/gpu:"));
    let counts = models.filter_map(|(_, count)| count.parse().ok());
    counts.fold(0, u32::saturating_add)
}

pub fn item_of<'a>(list: &'a str, name: &str) -> Option<&'a str> {
    let mut items = list.split(',').filter_map(|item| item.split_once('='));
    let (_, value) = items.find(|(key, _)| *key == name)?;
    Some(value)
}

/// In Slurm's records a bare number is bytes.
pub fn bytes_in(size: &str) -> Option<u64> {
    if let Ok(bytes) = size.parse() {
        return Some(bytes);
    }
    parse_size(size).ok()?.bytes()
}

/// Only a site with a `JobAcctGatherType` has these figures.
#[derive(Clone, Debug, Default)]
pub struct StepUse {
    pub cpu_seconds: f64,
    /// This is Slurm's MaxRSS.
    pub largest_task: u64,
    pub all_tasks: u64,
    pub tasks: u32,
    pub nodes: u32,
}

impl StepUse {
    /// Returns the most that the step can have held on one node.
    pub fn memory_per_node(&self) -> u64 {
        let if_all_are_largest = self.if_all_are_largest();
        if self.all_tasks < self.largest_task {
            return if_all_are_largest;
        }
        if_all_are_largest.min(self.all_tasks)
    }

    /// Returns what a node would hold if each of its tasks were as large as the largest.
    pub fn if_all_are_largest(&self) -> u64 {
        let tasks_per_node = self.tasks.max(1).div_ceil(self.nodes.max(1));
        self.largest_task.saturating_mul(tasks_per_node.into())
    }
}

/// This is what the site's accounting can miss.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accounting {
    /// Slurm looks at a job's memory only every so many seconds, and not at the kernel's own peak.
    pub sample_interval: Option<u64>,
    /// The cluster has GPUs, and does not record which jobs have them.
    pub hides_gpus: bool,
}

/// This is the most that a job's partition allows: its time limit in seconds, and the bytes of its largest node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ceiling {
    pub time: Option<u64>,
    pub memory: Option<u64>,
}

impl Ceiling {
    pub fn limit_time(self, seconds: u64) -> u64 {
        seconds.min(self.time.unwrap_or(u64::MAX))
    }

    pub fn limit_memory(self, bytes: u64) -> u64 {
        bytes.min(self.memory.unwrap_or(u64::MAX))
    }
}
