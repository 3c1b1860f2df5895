//! What a node and srun say to each other: a frame each way before the start, and events after it.
//!
//! A frame is the magic with the version, the step's token, a length, and that much JSON. The token
//! comes before the body, so that a stranger never gets more than a header's worth of our memory.

use crate::finding::{Finding, Id};
use crate::inspection::Topic;
use crate::memory::{Need, StepNeed};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::io::{self, Read};
use std::time::Duration;

const MAGIC: &[u8; 8] = b"PFGATE/3";
pub const HEADER: usize = MAGIC.len() + size_of::<Token>() + size_of::<u32>();
pub const LARGEST_BODY: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token(pub [u8; 16]);

impl Token {
    /// In the same time wherever the first wrong byte is.
    fn matches(&self, bytes: &[u8]) -> bool {
        std::hint::black_box(
            self.0
                .iter()
                .zip(bytes)
                .fold(0, |difference, (a, b)| difference | (a ^ b)),
        ) == 0
    }
}

/// What srun tells the nodes through the environment: `PORT:TOKEN`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Invitation {
    pub port: u16,
    pub token: Token,
}

impl Invitation {
    /// `--export=NONE` lets through what starts with `SLURM_`.
    pub const VARIABLE: &str = "SLURM_PREFLIGHT_GATE";

    pub fn parse(text: &str) -> Option<Self> {
        let (port, token) = text.split_once(':')?;
        Some(Self {
            port: port.parse().ok()?,
            token: Token(u128::from_str_radix(token, 16).ok()?.to_be_bytes()),
        })
    }
}

impl fmt::Display for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}:{:032x}",
            self.port,
            u128::from_be_bytes(self.token.0)
        )
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub node: String,
    /// The first rank of its component of a heterogeneous step.
    pub component: u32,
    pub local_tasks: u32,
    pub step_tasks: u32,
    /// Under strict, how long the node will wait for the others.
    pub wait_ms: Option<u64>,
    pub shows_differences: bool,
    pub user_may_skip: bool,
    /// What this node's user should see.
    pub findings: Vec<Finding>,
    pub refuses_for: Vec<Id>,
    /// As the probe gave it.
    pub fabric: Option<String>,
    /// It will send `NodeEvent` for as long as its tasks run.
    pub stays: bool,
    /// It refuses, and every FAIL is certainly its own fault.
    pub is_at_fault: bool,
}

/// Whose fault a refusal is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Blame {
    /// A host list.
    Nodes(String),
    /// That of all nodes of a step that has several.
    Shared,
    NotTheNodes,
    /// This node is at fault, and has not heard of the others.
    Unknown,
    /// One of the refusing nodes acts for all.
    LeftToAnother,
}

/// From a node's watcher. srun answers each with `Reply::Heard`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeEvent {
    Finding(Finding),
    /// After each inspection, while nothing moves on this node. The step has stalled only if that is so on all.
    Stalled(Stall),
    /// Of an `inspection::Suspicion`.
    Suspects(Topic, u64),
    /// The node is about to end the step for this finding.
    Ends(Id),
    Kills(Kills),
    Failed(Failed),
    Over(Over),
    /// The node has a line for the job's AdminComment. srun lets the first one write.
    HasComment,
    /// The node would requeue the job with more memory. srun lets the first one.
    WantsRequeue,
    /// The node requeues the job as soon as srun has confirmed that it has printed this line.
    Requeuing(String),
    /// Why there is no requeue, and the fix that the report of the kill has left out for it.
    NotRequeued {
        line: String,
        fix: Option<String>,
    },
    Needed(Need),
    /// A line that is printed once, however many nodes say it.
    Remark(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kills {
    /// `None` in a storm, or if the user has skipped it.
    pub report: Option<Finding>,
    pub count: u64,
    /// What to say if the step survives.
    pub outlook: Option<String>,
    pub ends_step: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// `None` if it is only for the log.
    pub finding: Option<Finding>,
    /// For how long nothing has moved, and how long is too long.
    pub still: Duration,
    pub limit: Duration,
    /// MPI or NCCL ties the step's nodes together.
    pub is_coupled: bool,
}

/// The first of a node's tasks to fail.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failed {
    pub finding: Finding,
    pub has_crashed: bool,
    /// How long it had run.
    pub life: Duration,
}

/// All of a node's tasks have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Over {
    pub failed_tasks: u32,
    pub life: Duration,
    /// For how long nothing had moved. Zero unless that was long.
    pub stillness: Duration,
}

/// The first two answer a `NodeReport`, and also mean that srun has taken over the printing of the node's findings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// The node is on its own.
    Noted,
    Verdict {
        refused: bool,
        /// Every node has heard it, so none has started.
        is_unanimous: bool,
        /// For this node's log: how it differs from the others.
        differences: Vec<Finding>,
        /// `None` unless it is refused.
        blame: Option<Blame>,
    },
    Heard,
    /// The node's stall has been told. It is certain if every node is known to have had it.
    Stalled {
        is_certain: bool,
    },
    /// What the node suspects is a fault.
    Clashes(Topic),
    /// Another node ends the step. This reaches the rest even while slurmctld is down.
    End,
    MayComment,
    MayRequeue,
}

/// What a job's steps tell its batch step.
#[derive(Debug, Serialize, Deserialize)]
pub enum StepNote {
    /// From srun.
    HasNodes(u32),
    /// From the step's first task on its first node.
    RunsHere,
    Needed(StepNeed),
}

/// A slow slurmctld must not hold the report up.
pub const FATE_TIMEOUT: Duration = Duration::from_secs(1);

/// What slurmctld says of the job. It is asked only when there is something to tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum JobFate {
    #[default]
    Other,
    /// Both have how long ago that was.
    TimedOut(Duration),
    /// Also preempted or requeued.
    Cancelled(Duration),
}

/// `None` if the message is too large.
pub fn encode(token: Token, message: &impl Serialize) -> Option<Vec<u8>> {
    let body = serde_json::to_vec(message)
        .ok()
        .filter(|body| body.len() <= LARGEST_BODY)?;
    Some(
        [
            MAGIC,
            &token.0[..],
            &(body.len() as u32).to_be_bytes(),
            &body,
        ]
        .concat(),
    )
}

#[derive(Debug, PartialEq)]
pub enum Frame<T> {
    Lacks(usize),
    Whole(T),
    /// From a stranger, or another version.
    Foreign,
}

pub fn decode<T: DeserializeOwned>(token: Token, bytes: &[u8]) -> Frame<T> {
    let Some((header, body)) = bytes.split_first_chunk::<HEADER>() else {
        return Frame::Lacks(HEADER - bytes.len());
    };
    let length = header
        .last_chunk()
        .map_or(usize::MAX, |length| u32::from_be_bytes(*length) as usize);
    match () {
        () if !header.starts_with(MAGIC)
            || !token.matches(&header[MAGIC.len()..])
            || length > LARGEST_BODY =>
        {
            Frame::Foreign
        }
        () if body.len() < length => Frame::Lacks(length - body.len()),
        () => serde_json::from_slice(&body[..length]).map_or(Frame::Foreign, Frame::Whole),
    }
}

/// Reads what a non-blocking `stream` has of a frame into `received`, and no byte more.
pub fn receive<T: DeserializeOwned>(
    token: Token,
    mut stream: impl Read,
    received: &mut Vec<u8>,
) -> Frame<T> {
    let mut chunk = [0; 4096];
    loop {
        let frame = decode(token, received);
        let Frame::Lacks(lacking) = frame else {
            return frame;
        };
        match stream.read(&mut chunk[..lacking.min(4096)]) {
            Ok(length @ 1..) => received.extend_from_slice(&chunk[..length]),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                return frame;
            }
            _ => return Frame::Foreign,
        }
    }
}
