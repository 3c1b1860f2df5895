//! What Slurm knows of a job.

use protocol::report::hostlist;
use step::exit::Status;

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Without sacct's "by 1000".
    pub state: String,
    pub status: Option<Status>,
    /// Before Slurm 25.11, sacct takes 128 off an exit code that is at least as large.
    pub may_lack_128: bool,
    pub nodes: String,
    /// Only sacct knows that.
    pub cancelled_by: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct Record {
    /// `4182`, `4182_7`, `4182+1`, or `4182_[1-9]` for tasks that have never started.
    pub id: String,
    /// The number by which `%j` and the steps know it.
    pub number: String,
    pub outcome: Outcome,
    /// Of the latest run, by their names. Only sacct knows them.
    pub steps: Vec<(String, Outcome)>,
    /// The run before the latest, if sacct knows it.
    pub earlier_run: Option<Box<Record>>,
    pub restarts: u32,
    pub time_limit: String,
    /// In seconds since 1970.
    pub end: Option<u64>,
    pub uid: Option<u32>,
    pub user: String,
    pub name: String,
    pub is_batch: bool,
    pub work_dir: String,
    /// Patterns, for standard output and standard error. Empty for the default, or if sacct is too old to know.
    pub output: [String; 2],
    pub admin_comment: String,
    pub comment: String,
    /// squeue knows the script, and sacct the whole command line.
    pub script: String,
    pub submit_line: String,
}

impl Outcome {
    pub fn is_bad(&self) -> bool {
        ![
            "COMPLETED",
            "COMPLETING",
            "PENDING",
            "CONFIGURING",
            "RUNNING",
            "SUSPENDED",
            "REQUEUED",
        ]
        .contains(&&*self.state)
    }

    pub fn words(&self) -> String {
        let status = match self
            .status
            .filter(|_| !["CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"].contains(&&*self.state))
        {
            Some(Status::Code(code @ 1..)) => format!(" with exit code {code}"),
            Some(signal @ Status::Signal(_)) => signal.words().replace("was killed", ""),
            _ => String::new(),
        };
        let on = if self.nodes.is_empty() {
            String::new()
        } else {
            format!(" on {}", self.nodes)
        };
        format!("{}{status}{on}", self.state)
    }
}

impl Record {
    pub const FORGOTTEN: &str = "UNKNOWN";

    /// For a job of which Slurm knows nothing.
    pub fn forgotten(id: &str) -> Self {
        let outcome = Outcome {
            state: Self::FORGOTTEN.into(),
            ..Outcome::default()
        };
        Self {
            id: id.into(),
            number: id.into(),
            outcome,
            ..Self::default()
        }
    }

    /// The array's number, and which of its tasks this is.
    pub fn array(&self) -> Option<(&str, &str)> {
        self.id.split_once('_')
    }

    /// `step` is as in `4182.0` or `4182_7.batch`. Returns the part after the dot, if the step is this job's.
    pub fn own_step<'a>(&self, step: &'a str) -> Option<&'a str> {
        let (job, name) = step.split_once('.')?;
        // Of a job that Slurm has forgotten, it is not known whether it was an array.
        let is_a_task =
            self.outcome.state == Self::FORGOTTEN && job.split('_').next() == Some(&self.id);
        (job == self.id || job == self.number || is_a_task).then_some(name)
    }

    /// `nodes` is a host list. In doubt the job has.
    pub fn has_one_of(&self, nodes: &str) -> bool {
        let [own, named] =
            [&self.outcome.nodes, nodes].map(|list| hostlist::expand(list).unwrap_or_default());
        own.is_empty()
            || named.is_empty()
            || self.restarts > 0
            || named.iter().any(|node| own.contains(node))
    }

    /// The batch step only repeats its job, and a step that is cancelled was often just left running.
    pub fn first_bad_step(&self) -> Option<&(String, Outcome)> {
        let is_sruns = |name: &str| name.starts_with(|c: char| c.is_ascii_digit());
        let is_bad = |outcome: &Outcome| {
            ["OUT_OF_MEMORY", "FAILED", "TIMEOUT", "NODE_FAIL"].contains(&&*outcome.state)
        };
        // sacct lists the batch step first, although it ends last.
        let of_srun = self
            .steps
            .iter()
            .find(|(name, outcome)| is_sruns(name) && is_bad(outcome));
        of_srun.or_else(|| {
            self.steps
                .iter()
                .find(|(_, outcome)| outcome.state == "OUT_OF_MEMORY")
        })
    }
}
