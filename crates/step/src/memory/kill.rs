//! What is known of one OOM kill.

use crate::facts::Step;
use crate::kernel_log::kills::{Holder, Usage};
use crate::prelude::*;
use protocol::memory::MemoryRequest;
use protocol::size_argument::SizeArgument;

/// Whose limit was reached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Step,
    Job,
    /// A cgroup inside the step, such as a container's.
    Inner,
    /// The site's limit for the job, which is below what the job asked for.
    Cap,
    /// A cgroup above the job, which all jobs on the node share.
    Ancestor,
    Node,
    /// The NUMA nodes that the job is bound to.
    Numa,
}

/// A directory whose files count against the memory limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tmpfs {
    Shm,
    Tmp,
    Tmpdir,
}

/// The process that was killed.
#[derive(Clone, Debug)]
pub struct Victim {
    pub name: String,
    pub pid: i32,
    pub held: Option<u64>,
    pub rank: Option<u32>,
    /// Whether it is a task itself, and not a child of one. It is `None` where the kernel's pids are not ours.
    pub is_task: Option<bool>,
}

/// The facts for the report of a kill. Whatever is `None` could not be established, and is left unsaid.
#[derive(Clone, Debug, Default)]
pub struct Details {
    pub kills: u64,
    pub victim: Option<Victim>,
    pub scope: Option<Scope>,
    pub limit: Option<u64>,
    /// The job's limit has been lowered since the step started, as by `--mem-update`.
    pub was_lowered: bool,
    pub usage: Option<Usage>,
    /// The size of the tmpfs files, from the counters. Unlike process memory, files outlast the kill.
    pub tmpfs: Option<u64>,
    /// The part of the job's files that other steps wrote.
    pub leftover: u64,
    /// The largest ranks, each with its peak. The largest comes first.
    pub largest: Vec<(u32, u64)>,
    pub ends_step: bool,
    /// The largest processes under that limit, and the name of the one that asked for more.
    pub holders: Vec<Holder>,
    pub asker: Option<String>,
    /// The process memory of the job's other steps.
    pub of_other_steps: u64,
    /// If the node itself has run out: its shared memory and tmpfs files that are not the job's.
    pub shared_by_others: u64,
    /// It is a batch script, and is known to have started no step, as srun or mpirun would.
    pub works_alone: bool,
    /// How the victim was started, and whether that is certain.
    pub command: Option<(String, bool)>,
    /// Where the files are.
    pub holder: Option<Tmpfs>,
    /// From how much to how much, and in what time, if memory grew steadily.
    pub growth: Option<(u64, u64, Duration)>,
}

impl Details {
    /// Returns the scope, with the site's cap told apart from the job's own limit.
    pub fn true_scope(&self, step: &Step) -> Option<Scope> {
        // Only a limit that was low from the start is the site's.
        if self.scope != Some(Scope::Job) || self.was_lowered {
            return self.scope;
        }
        let nearly_all_of_its_memory = step.job_memory / 100 * 98;
        if self
            .limit
            .is_some_and(|limit| limit < nearly_all_of_its_memory)
        {
            return Some(Scope::Cap);
        }
        self.scope
    }

    /// Returns the option that has set the limit.
    pub fn request(&self, step: &Step) -> Option<MemoryRequest> {
        if self.was_lowered {
            return None;
        }
        match self.scope? {
            Scope::Step => step.step_request.or(step.job_request),
            Scope::Job => step.job_request.or(step.step_request),
            _ => None,
        }
    }

    /// Returns a size in the victim's command line that leaves it no room within the limit, as in `-Xmx2g`.
    pub fn size_argument(&self) -> Option<SizeArgument> {
        /// A size far above the limit is more likely that of a file or a data set.
        const MOST_TIMES_THE_LIMIT: u64 = 16;
        let limit = self.limit?;
        let (command, _) = self.command.as_ref()?;
        let near_the_limit = limit / 5 * 4..=limit.saturating_mul(MOST_TIMES_THE_LIMIT);
        let mut arguments = SizeArgument::all_in(command);
        arguments.retain(|argument| near_the_limit.contains(&argument.bytes));
        arguments.into_iter().max_by_key(|argument| argument.bytes)
    }

    /// Says whether `files` is mostly memory that processes share, and not files in a directory.
    ///
    /// Files outlast the kill, and shared memory that is only mapped does not.
    pub fn is_shared_memory(&self) -> bool {
        let Some(usage) = self.usage else {
            return false;
        };
        self.holder.is_none() && usage.mapped >= usage.shmem / 2
    }

    pub fn place_of_files(&self) -> &'static str {
        match self.holder {
            Some(Tmpfs::Shm) => "/dev/shm",
            Some(Tmpfs::Tmp) => "/tmp (a tmpfs)",
            Some(Tmpfs::Tmpdir) => "TMPDIR (a tmpfs)",
            None => "a tmpfs, or shared memory",
        }
    }

    /// Returns the bytes in tmpfs files and shared memory.
    pub fn files(&self) -> u64 {
        match self.usage {
            Some(usage) => usage.shmem,
            None => self.tmpfs.unwrap_or(0),
        }
    }
}
