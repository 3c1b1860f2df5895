//! Whether a refused job is requeued without the nodes at fault, and why any job is not requeued.

use crate::finding::Id;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Each try adds a line to the job's Comment, which Slurm keeps short.
pub const MOST_TRIES: u32 = 8;
pub const USUAL_TRIES: u32 = 3;
/// A script that has run for longer before the step may have done real work.
const NO_REAL_WORK_WITHIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Requeue {
    pub tries: u32,
    /// A user who asks has accepted that the script runs again from the top.
    pub is_the_users: bool,
}

/// What a refused task asks of its watcher.
#[derive(Debug, Serialize, Deserialize)]
pub struct RequeueRequest {
    pub id: Id,
    /// A host list.
    pub nodes: String,
    /// Nothing is broken, so the job may just require more than any node has.
    pub is_a_shortage: bool,
}

/// As slurmctld has it.
#[derive(Clone, Debug, Default)]
pub struct Situation {
    pub is_batch: bool,
    pub may_be_requeued: bool,
    pub is_heterogeneous: bool,
    pub earlier_tries: u32,
    pub had_an_earlier_step: bool,
    pub ran_before_this_step: Duration,
    pub requires_a_bad_node: bool,
    pub had_this_shortage_before: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoRequeue {
    #[error("a fault may come from the job or the site, so other nodes may not help")]
    NotTheNodes,
    #[error("all nodes of the step have the fault, so others would probably have it too")]
    Shared,
    #[error("this node could not ask srun whether the other nodes have the fault too")]
    NoGate,
    #[error("only a batch job can be requeued")]
    NotBatch,
    #[error("the job has --no-requeue, or the site has JobRequeue=0; submit it with --requeue")]
    Forbidden,
    #[error("it is a heterogeneous job")]
    Heterogeneous,
    #[error("it has reached its limit of requeues, which is {0}")]
    OutOfTries(u32),
    #[error(
        "its script may have done real work, which would be repeated; to accept that, add --preflight-requeue"
    )]
    HasWorked,
    #[error("its --nodelist names a node that is at fault")]
    Required,
    #[error("another node failed the same requirement, so the job may require more than the nodes have")]
    RequiresTooMuch,
    #[error("too few of the other nodes could run it")]
    NoOtherNodes,
    #[error("the limit that was reached is not the job's own, so more memory cannot help")]
    NotItsLimit,
    #[error("it is not known which limit was reached")]
    UnknownLimit,
    #[error("srun's own {0} sets the step's limit, and would stay the same; leave that option out")]
    StepsOwnLimit(&'static str),
    #[error("it has all the memory of its nodes")]
    HasWholeNodes,
    #[error("it has {0} on a node, and --oom-requeue allows no more")]
    AtMost(String),
    #[error("its partition, QOS or association allows no more memory")]
    AtTheSitesLimit,
    #[error("no node or partition allows {0}")]
    TooLarge(String),
    #[error("Slurm refused {0}, so the job was cancelled, and will not run again with the same memory")]
    Cancelled(String),
    #[error("Slurm did not requeue it ({0})")]
    Slurm(String),
}

impl From<std::io::Error> for NoRequeue {
    fn from(error: std::io::Error) -> Self {
        Self::Slurm(error.to_string())
    }
}

impl NoRequeue {
    pub fn line(&self, job: impl std::fmt::Display) -> String {
        format!("job {job} was not requeued: {self}")
    }
}

impl Requeue {
    pub fn check(self, job: &Situation) -> Result<(), NoRequeue> {
        let has_worked = job.had_an_earlier_step || job.ran_before_this_step > NO_REAL_WORK_WITHIN;
        let obstacles = [
            (!job.is_batch, NoRequeue::NotBatch),
            (!job.may_be_requeued, NoRequeue::Forbidden),
            (job.is_heterogeneous, NoRequeue::Heterogeneous),
            (job.requires_a_bad_node, NoRequeue::Required),
            (job.had_this_shortage_before, NoRequeue::RequiresTooMuch),
            (job.earlier_tries >= self.tries, NoRequeue::OutOfTries(self.tries)),
            (has_worked && !self.is_the_users, NoRequeue::HasWorked),
        ];
        obstacles.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, obstacle)| Err(obstacle))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_user_can_accept_that_work_is_repeated_and_nobody_that_it_loops() {
        let fresh = Situation { is_batch: true, may_be_requeued: true, ..Situation::default() };
        let [site, user] = [false, true].map(|is_the_users| Requeue { tries: 2, is_the_users });
        assert_eq!(site.check(&Situation { earlier_tries: 1, ..fresh.clone() }), Ok(()));
        for worked in [
            Situation { had_an_earlier_step: true, ..fresh.clone() },
            Situation { ran_before_this_step: Duration::from_secs(61), ..fresh.clone() },
        ] {
            assert_eq!((site.check(&worked), user.check(&worked)), (Err(NoRequeue::HasWorked), Ok(())));
        }
        assert_eq!(user.check(&Situation { earlier_tries: 2, ..fresh }), Err(NoRequeue::OutOfTries(2)));
    }
}
