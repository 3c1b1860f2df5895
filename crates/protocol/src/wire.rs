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

/// The secret by which srun and the nodes of one step know each other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token(pub [u8; 16]);

impl Token {
    /// The comparison takes the same time wherever the first wrong byte is.
    fn matches(&self, bytes: &[u8]) -> bool {
        let mut difference = 0;
        for (ours, theirs) in self.0.iter().zip(bytes) {
            difference |= ours ^ theirs;
        }
        std::hint::black_box(difference) == 0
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

/// What a node tells srun before its tasks start.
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
    /// The node's fabric, as the probe gave it.
    pub fabric: Option<String>,
    /// It will send `NodeEvent` for as long as its tasks run.
    pub stays: bool,
    /// It refuses, and every FAIL is certainly its own fault.
    pub is_at_fault: bool,
}

/// Whose fault a refusal is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Blame {
    /// The nodes of this host list are at fault.
    Nodes(String),
    /// The step has several nodes, and all of them have the fault.
    Shared,
    NotTheNodes,
    /// This node is at fault, and has not heard of the others.
    Unknown,
    /// One of the refusing nodes acts for all.
    LeftToAnother,
}

/// What a node's watcher tells srun. srun answers each with `Reply::Heard`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeEvent {
    Finding(Finding),
    /// This follows each inspection, while nothing moves on this node. The step has stalled only if that is so on all.
    Stalled(Stall),
    /// The node has an `inspection::Suspicion` with this topic and value.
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
    /// Why there is no requeue, and the kill's report with the fix that was left out for it.
    NotRequeued {
        line: String,
        advice: Option<Finding>,
    },
    Needed(Need),
    /// A line that is printed once, however many nodes say it.
    Remark(String),
}

/// New OOM kills on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kills {
    /// There is no report in a storm, or if the user has skipped it.
    pub report: Option<Finding>,
    pub count: u64,
    /// What to say if the step survives.
    pub outlook: Option<String>,
    pub ends_step: bool,
}

/// Nothing has moved on one node for a long time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// There is no finding if the stall is only for the log.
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
    /// For how long nothing had moved. It is zero unless that was long.
    pub stillness: Duration,
}

/// What srun says to a node.
///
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
        /// There is no blame unless the step is refused.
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
    /// srun says how many nodes its step has.
    HasNodes(u32),
    /// The step's first task says this on the step's first node.
    RunsHere,
    Needed(StepNeed),
    /// Under Open MPI, srun says that one of its nodes has begun to requeue the job, or has given that up.
    Requeue {
        is_under_way: bool,
    },
}

/// A slow slurmctld must not hold the report up.
pub const FATE_TIMEOUT: Duration = Duration::from_secs(1);

/// What slurmctld says of the job. It is asked only when there is something to tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum JobFate {
    #[default]
    Other,
    /// The job reached its time limit so long ago.
    TimedOut(Duration),
    /// The job was cancelled, preempted or requeued so long ago.
    Cancelled(Duration),
}

/// Returns the frame for `message`, or `None` if the message is too large.
pub fn encode(token: Token, message: &impl Serialize) -> Option<Vec<u8>> {
    let body = serde_json::to_vec(message).ok()?;
    if body.len() > LARGEST_BODY {
        return None;
    }
    let length = (body.len() as u32).to_be_bytes();
    Some([MAGIC, &token.0[..], &length, &body].concat())
}

/// What the bytes that have arrived so far amount to.
#[derive(Debug, PartialEq)]
pub enum Frame<T> {
    /// At least so many more bytes are needed.
    Lacks(usize),
    Whole(T),
    /// The bytes come from a stranger, or from another version.
    Foreign,
}

/// Reads the frame at the start of `bytes`.
pub fn decode<T: DeserializeOwned>(token: Token, bytes: &[u8]) -> Frame<T> {
    let Some((header, body)) = bytes.split_first_chunk::<HEADER>() else {
        return Frame::Lacks(HEADER - bytes.len());
    };
    let Some(length) = length_of_body(token, header) else {
        return Frame::Foreign;
    };
    if body.len() < length {
        return Frame::Lacks(length - body.len());
    }
    match serde_json::from_slice(&body[..length]) {
        Ok(message) => Frame::Whole(message),
        Err(_) => Frame::Foreign,
    }
}

/// Returns `None` unless the header is of this version and this step, and the length is allowed.
fn length_of_body(token: Token, header: &[u8; HEADER]) -> Option<usize> {
    let after_magic = header.strip_prefix(MAGIC)?;
    if !token.matches(after_magic) {
        return None;
    }
    let length = u32::from_be_bytes(*header.last_chunk()?) as usize;
    if length > LARGEST_BODY {
        return None;
    }
    Some(length)
}

/// Reads what a non-blocking `stream` has of a frame into `received`, and no byte more.
pub fn receive<T: DeserializeOwned>(
    token: Token,
    mut stream: impl Read,
    received: &mut Vec<u8>,
) -> Frame<T> {
    const CHUNK: usize = 4096;
    let mut chunk = [0; CHUNK];
    loop {
        let frame = decode(token, received);
        let Frame::Lacks(lacking) = frame else {
            return frame;
        };
        match stream.read(&mut chunk[..lacking.min(CHUNK)]) {
            Ok(0) => return Frame::Foreign,
            Ok(length) => received.extend_from_slice(&chunk[..length]),
            Err(error) if is_passing(&error) => return frame,
            Err(_) => return Frame::Foreign,
        }
    }
}

/// After such an error, a later read may still succeed.
fn is_passing(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
    )
}
