//! Why a job is not requeued, in the words that its user reads.

use crate::prelude::*;
use protocol::finding::Bytes;
use protocol::memory::MemoryRequest;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoRequeue {
    #[error("only a batch job can be requeued")]
    NotBatch,
    #[error("the job has --no-requeue, or the site has JobRequeue=0; submit it with --requeue")]
    Forbidden,
    #[error("it is a heterogeneous job")]
    Heterogeneous,
    #[error(
        "it was submitted to another cluster of the federation, and cannot be changed from this one"
    )]
    OnASibling,
    #[error("it is on hold, so it would not start again")]
    Held,
    #[error("it is suspended, and Slurm would leave it on hold")]
    Suspended,
    #[error("it is no longer running")]
    NoLongerRuns,
    #[error(
        "its --comment leaves no room for the note that its next run needs; make the comment shorter"
    )]
    CommentTooLong,
    #[error("slurmctld did not answer in time")]
    NoAnswer,
    #[error("Slurm did not allow it ({0})")]
    Slurm(String),

    #[error("--preflight-requeue acts only with --preflight=strict")]
    NotStrict,
    #[error("a fault may come from the job or the site, so other nodes may not help")]
    NotTheNodes,
    #[error("all nodes of the step have the fault, so others would probably have it too")]
    Shared,
    #[error("this node could not ask srun whether the other nodes have the fault too")]
    NoGate,
    #[error("it has reached its limit of requeues, which is {0}")]
    OutOfTries(u32),
    #[error(
        "its script may have done real work, which would be repeated; to accept that, add --preflight-requeue"
    )]
    HasWorked,
    #[error("its --nodelist names a node that is at fault")]
    Required,
    #[error(
        "another node failed the same requirement, so the job may require more than the nodes have"
    )]
    RequiresTooMuch,
    #[error("too few of the other nodes could run it")]
    NoOtherNodes,

    #[error("the limit that was reached is not the job's own, so more memory cannot help")]
    NotItsLimit,
    #[error("it is not known which limit was reached")]
    UnknownLimit,
    #[error("srun's own {0} sets the step's limit, and would stay the same; leave that option out")]
    StepsOwnLimit(&'static str),
    #[error(
        "the size in the program's argument has grown with the job's memory, so more would not help"
    )]
    ArgumentGrows,
    #[error("it has all the memory of its nodes")]
    HasWholeNodes,
    #[error("it has {} on a node, and --oom-requeue allows no more", Bytes(*.0))]
    AtMost(u64),
    #[error("its partition, QOS or association allows no more memory")]
    AtTheSitesLimit,
    #[error("no node that it may use has room for {0}")]
    FitsNoNode(MemoryRequest),
    #[error("Slurm would not accept {request} for it ({words})")]
    SizeRejected {
        request: MemoryRequest,
        words: String,
    },
    #[error(
        "the site changes the memory that jobs ask for, so it is not known how much this job may have"
    )]
    SiteChangesSizes,
}

impl NoRequeue {
    pub fn line(&self, job: &str) -> String {
        format!("job {job} was not requeued: {self}")
    }

    /// Whether Slurm has just turned down a larger request, so that none must be advised either.
    pub fn rules_out_more_memory(&self) -> bool {
        matches!(self, Self::FitsNoNode(_) | Self::SizeRejected { .. })
    }
}
