//! What the watcher knows of its step, and what it needs of Slurm.

use super::questions::{Answer, Question};
use crate::finding::EXIT_REFUSED;
use crate::gate::ending::JobFate;
use crate::gate::wire::Token;
use crate::policy::Policy;
use crate::report::logfmt::Origin;
use crate::sys::{Identity, Outside};
use nix::sys::resource::{Resource, getrlimit};
use std::io;
use std::path::PathBuf;

/// All that the watcher needs of Slurm.
pub trait Slurm: Send + Sync {
    /// To slurmd's log only.
    fn log(&self, line: &str);
    /// On every node. Can block for a minute when memory is short.
    fn end_step(&self) -> io::Result<()>;
    fn comment_once(&self, line: &str) -> io::Result<()>;
    fn fate(&self) -> JobFate;
    /// Makes several calls to slurmctld.
    fn answer(&self, question: Question) -> Answer;
    /// Returns the program, unless it has run within the last minute.
    fn run_health_check(&self, outside: &Outside) -> io::Result<Option<String>>;
    /// A place at which a test build can be made to fail. Returns whether it was asked to.
    fn fault(&self, place: &str) -> bool;
}

/// How the user asked for memory: `--mem-per-cpu` and `2G`.
#[derive(Clone, Debug, PartialEq)]
pub struct MemoryRequest {
    pub option: &'static str,
    pub bytes: u64,
}

impl MemoryRequest {
    pub const OPTIONS: [&'static str; 3] = ["--mem-per-gpu", "--mem-per-cpu", "--mem"];

    /// `stated` has each option's variable, or 0. sbatch passes them on from the job that calls it, so
    /// only one that fits what the job got is the job's own.
    pub fn explaining(allocated: u64, mut stated: [u64; 3], of_step: Option<&Self>) -> Option<Self> {
        // When srun 22.05 makes the job itself, it sets none of them.
        if let Some(request) = of_step.filter(|_| stated == [0; 3]) {
            stated = Self::OPTIONS.map(|option| if option == request.option { request.bytes } else { 0 });
        }
        let [per_gpu, per_cpu, per_node] =
            std::array::from_fn(|index| Self { option: Self::OPTIONS[index], bytes: stated[index] });
        let divides = |request: &Self| request.bytes > 0 && allocated.is_multiple_of(request.bytes);
        let whole = Self { bytes: allocated, ..per_node };
        if allocated == per_node.bytes {
            Some(whole)
        } else {
            [per_gpu, per_cpu, whole].into_iter().find(divides)
        }
        .filter(|_| allocated > 0)
    }
}

#[derive(Clone, Debug)]
pub struct Step {
    pub origin: Origin,
    pub nodes: u32,
    pub tasks: u32,
    pub local_tasks: u32,
    pub is_heterogeneous: bool,
    /// In a heterogeneous job, but not its first component. Slurm lets only the first end the others.
    pub is_later_job_component: bool,
    pub in_heterogeneous_job: bool,
    pub node_index: u32,
    /// As the job's environment has them, so only for the user's own looks.
    pub job_nodes: String,
    pub user: Identity,
    pub policy: Policy,
    /// The site's `command=`.
    pub command: Option<PathBuf>,
    /// What srun knows this step's nodes by.
    pub token: Option<Token>,
    /// Slurm has `--oom-kill-step`, which sees a kill if it comes before the node's first exit.
    pub slurm_has_option: bool,
    /// Slurm lacks it, and we were asked to stand in for it.
    pub sets_oom_group: bool,
    /// What Slurm gave the job on this node. 0 if that is not known.
    pub job_memory: u64,
    /// From the shell that submitted the step.
    pub copied_stack_limit: Option<u64>,
    pub job_request: Option<MemoryRequest>,
    pub step_request: Option<MemoryRequest>,
}

impl Step {
    /// `None` if there is none.
    pub fn stack_limit(&self) -> Option<u64> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_STACK).ok()?;
        Some(self.copied_stack_limit.map_or(soft, |copied| copied.min(hard)))
            .filter(|limit| *limit != libc::RLIM_INFINITY)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub pid: i32,
    pub local_id: u32,
    /// Within its component of a heterogeneous step.
    pub rank: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Exit {
    pub task: Task,
    /// Within the whole step.
    pub rank: u32,
    /// As `wait` gives it.
    pub status: i32,
}

impl Exit {
    /// A shell passes its child's signal on as 128 plus its number.
    pub fn signal(self) -> Option<i32> {
        match libc::WEXITSTATUS(self.status) {
            _ if libc::WIFSIGNALED(self.status) => Some(libc::WTERMSIG(self.status)),
            code @ 129..=159 => Some(code - 128),
            _ => None,
        }
    }

    /// It failed by itself. It was not cancelled, interrupted, killed or refused.
    pub fn is_a_failure(self) -> bool {
        const FROM_OUTSIDE: [i32; 7] = [
            libc::SIGKILL,
            libc::SIGTERM,
            libc::SIGINT,
            libc::SIGHUP,
            libc::SIGPIPE,
            libc::SIGUSR1,
            libc::SIGUSR2,
        ];
        match self.signal() {
            Some(signal) => !FROM_OUTSIDE.contains(&signal),
            None => ![0, EXIT_REFUSED.into()].contains(&libc::WEXITSTATUS(self.status)),
        }
    }
}

#[cfg(test)]
impl Step {
    pub fn made_up(nodes: u32, policy: Policy) -> Self {
        Self {
            origin: Origin {
                step: crate::report::StepId { job: 4182, step: 0 },
                array_task: None,
                uid: 1000,
                node: "gpu07".into(),
            },
            nodes,
            tasks: 8 * nodes,
            local_tasks: 8,
            is_heterogeneous: false,
            is_later_job_component: false,
            in_heterogeneous_job: false,
            node_index: 0,
            job_nodes: String::new(),
            user: Identity::default(),
            policy,
            command: None,
            token: None,
            slurm_has_option: false,
            sets_oom_group: false,
            job_memory: 0,
            copied_stack_limit: None,
            job_request: None,
            step_request: None,
        }
    }
}
