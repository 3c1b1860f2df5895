//! What a node's first task asks of the probe, and what it makes of the answers.

use crate::command::Failure;
use crate::finding::{Finding, Id};
use crate::policy::Policy;
use serde::{Deserialize, Serialize};

/// What only slurmstepd knows. After it come the task's arguments and then its variables, each ended by a NUL.
/// Of the limits in those variables, Slurm will set all.
#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub policy: Policy,
    pub arguments: usize,
    pub nodes: u32,
    pub tasks: u32,
    pub local_tasks: u32,
    pub is_shell: bool,
    pub is_heterogeneous: bool,
    pub has_task_prolog: bool,

    /// The probe does not get that socket, since it may hang with it.
    pub pmi_fd_is_open: bool,
    /// An open descriptor of the cgroup file system, and the step's path in it. A container may hide both.
    pub step_cgroup: Option<(i32, String)>,
    pub node_mounts: NodeMounts,
    pub in_use: InUse,
    /// The number of a `log::LevelFilter`.
    pub log_level: usize,
}

/// What was in use before any task of the step existed. The tasks may be running while the probe reads.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InUse {
    /// The file systems of /dev/shm and /tmp, as slurmstepd sees them.
    pub file_systems: Vec<FreeRoom>,
    /// The job's cgroup and those above it.
    pub cgroups: Vec<CgroupUse>,
}

impl InUse {
    pub fn room_on(&self, device: u64) -> Option<FreeRoom> {
        self.file_systems
            .iter()
            .find(|room| room.device == device)
            .copied()
    }
}

/// The free bytes and inodes of one file system.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FreeRoom {
    pub device: u64,
    pub bytes: u64,
    pub inodes: u64,
}

/// The memory and the pids that one cgroup has in use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CgroupUse {
    pub path: String,
    pub memory: Option<MemoryUse>,
    pub pids: Option<u64>,
}

/// The contents of `memory.current` and `memory.stat`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MemoryUse {
    pub current: u64,
    pub stat: String,
}

/// Which directories `PLACES` are, as device and inode. A task with other ones is in a container.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NodeMounts(pub [Option<(u64, u64)>; 3]);

impl NodeMounts {
    pub const PLACES: [&str; 3] = ["/", "/dev", "/dev/shm"];
}

/// What the probe has found. The plugin only passes `fabric` and `ping` on. They are JSON, for the command.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub findings: Vec<Finding>,
    /// Nodes are compared by this. It is `None` where the fabric does not matter or could not be read.
    pub fabric: Option<String>,
    /// The numbers of the step's GPUs, for the watcher.
    pub gpus: Vec<u32>,
    /// The ports, if a ping is to be sent.
    pub ping: Option<String>,
    /// The watcher then follows /dev/shm closely.
    pub has_little_shm: bool,
    /// The programs that it will start and whose arguments matter, each with its arguments.
    pub commands: Vec<String>,
}

/// One line from the probe. The probe answers as it goes, so that a stalled home directory does not hide a full /dev/shm.
#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// The outcome so far, with words for what is left unchecked, if no more comes.
    Partial(String, Outcome),
    Whole(Outcome),
    /// A line for the log, and its `log::Level`.
    Log(String, usize),
}

/// Returns the outcome of all `answers`. `failure` is how the probe has ended, if its answer is not whole.
pub fn conclude(answers: &[u8], failure: &Failure, policy: &Policy) -> Outcome {
    let mut outcome = Outcome::default();
    let mut unchecked = "nothing was checked".to_owned();
    for line in answers.split(|byte| *byte == b'\n') {
        let Ok(answer) = serde_json::from_slice(line) else {
            continue;
        };
        match answer {
            Answer::Whole(outcome) => return outcome,
            Answer::Partial(left, partial) => {
                outcome = partial;
                unchecked = left;
            }
            Answer::Log(line, level) => log_for_the_probe(&line, level),
        }
    }
    // The admin must learn of a stuck probe whatever is skipped.
    if matches!(failure, Failure::Stuck(_)) || !policy.skips.contains(Id::ProbeFailed) {
        outcome
            .findings
            .insert(0, probe_failed(&unchecked, failure));
    }
    outcome
}

fn log_for_the_probe(line: &str, number_of_level: usize) {
    let level = log::Level::iter().find(|level| *level as usize == number_of_level);
    log::log!(level.unwrap_or(log::Level::Debug), "{line}");
}

fn probe_failed(unchecked: &str, failure: &Failure) -> Finding {
    let why = why_it_failed(failure);
    let finding = Finding::unknown(Id::ProbeFailed, format!("{unchecked}: {why}"));
    if failure.is_of_the_installation() {
        return finding.fix("admins: run `slurm-preflight doctor` on this node");
    }
    finding
}

fn why_it_failed(failure: &Failure) -> String {
    if failure.is_of_the_installation() {
        return format!("the slurm-preflight command {failure}");
    }
    match failure {
        Failure::Late(time) => format!("a file system or a driver did not answer within {time:?}"),
        Failure::Stuck(time) => format!(
            "a file system or a driver did not answer within {time:?}, and the probe is stuck in the kernel. \
             If it is still there when the step ends, Slurm may drain this node"
        ),
        _ => format!("the probe crashed: it {failure}"),
    }
}
