//! What `why` and `usage` share: which cluster and which time they ask about, and in which form they answer.

use super::common::{Failure, TextOrJson};
use super::{progress, since};
use jiff::{SignedDuration, Timestamp};
use jobs::read::slurm::{Answer, Slurm, Wanted};
use nix::unistd::getuid;
use std::time::Duration;

/// After this, no further output is opened, and only the two ends of an open one are read.
pub const TIME_TO_READ: Duration = Duration::from_millis(1200);
const ONE_WEEK: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(clap::Args)]
pub struct JobOptions {
    /// Without a job: how far back to look, as in 1h, 7d or 2026-03-01 [default: 7d]
    #[arg(long, value_name = "TIME", value_parser = since::parse, conflicts_with = "job")]
    since: Option<Timestamp>,
    /// The cluster that ran the job
    #[arg(short = 'M', long, alias = "clusters", value_name = "CLUSTER")]
    cluster: Option<String>,
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    pub format: TextOrJson,
}

impl JobOptions {
    pub fn slurm(&self) -> Slurm {
        Slurm::of(self.cluster.as_deref())
    }

    /// Returns the start of the time that is asked about, in seconds since 1970.
    pub fn since(&self) -> u64 {
        let since = self.since.unwrap_or(Timestamp::now() - ONE_WEEK);
        since.as_second().max(0).unsigned_abs()
    }

    pub fn ask(&self, wanted: &Wanted) -> Result<Answer, String> {
        progress::showing("asking Slurm", || self.slurm().records(wanted))
    }

    pub fn recent_jobs(&self) -> Result<Answer, Failure> {
        let wanted = Wanted::RecentOf {
            uid: getuid().as_raw(),
            since: self.since(),
        };
        Ok(self
            .ask(&wanted)
            .map_err(|why| format!("Slurm cannot be asked ({why})"))?)
    }
}
