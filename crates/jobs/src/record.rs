//! What Slurm knows of a job.

use crate::job_id::Tasks;
use crate::state::State;
use protocol::report::hostlist;
use std::collections::HashSet;
use step::exit::Status;

/// This is Slurm's own limit on the size of an array.
const MOST_TASKS: usize = 4_000_001;

/// An outcome says how a job or a step has ended, or how far it has come.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub state: State,
    pub status: Option<Status>,
    /// Before Slurm 25.11, sacct takes 128 off an exit code that is at least as large.
    pub may_lack_128: bool,
    pub nodes: String,
    /// Only sacct knows this uid.
    pub cancelled_by: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Step {
    /// The name is what follows the dot, such as `0` or `batch`.
    pub name: String,
    pub outcome: Outcome,
}

/// A pattern is empty if the job has the default, or if sacct is too old to know it.
#[derive(Clone, Debug, Default)]
pub struct OutputPatterns {
    pub stdout: String,
    pub stderr: String,
}

/// A record joins what squeue and sacct say about one job.
#[derive(Clone, Debug, Default)]
pub struct Record {
    /// The id is `4182`, `4182_7`, `4182+1`, or `4182_[1-9]` for tasks that have never started.
    pub id: String,
    /// `%j` and the steps know the job by this number.
    pub number: String,
    pub outcome: Outcome,
    /// These are the steps of the latest run. Only sacct knows them.
    pub steps: Vec<Step>,
    /// This is the run before the latest, if sacct knows it.
    pub earlier_run: Option<Box<Record>>,
    pub restarts: u32,
    pub time_limit: String,
    /// The end is in seconds since 1970.
    pub end: Option<u64>,
    pub uid: Option<u32>,
    pub user: String,
    pub name: String,
    pub is_batch: bool,
    pub work_dir: String,
    pub output: OutputPatterns,
    pub admin_comment: String,
    pub comment: String,
    /// Only squeue knows the script's path.
    pub script: String,
    /// Only sacct knows the whole command line.
    pub submit_line: String,
}

/// These are the two halves of an id such as `4182_7` or `4182_[1-9]`.
#[derive(Clone, Copy)]
pub struct ArrayId<'a> {
    pub number: &'a str,
    pub tasks: &'a str,
}

/// This says who has cancelled a job or a step.
pub enum Canceller {
    Unknown,
    Owner,
    Root,
    OtherUser { uid: u32 },
}

impl Outcome {
    /// Returns a phrase such as `FAILED with exit code 1 on n1`.
    pub fn words(&self) -> String {
        let mut words = format!("{}{}", self.state, self.status_words());
        if !self.nodes.is_empty() {
            words += &format!(" on {}", self.nodes);
        }
        words
    }

    fn status_words(&self) -> String {
        if matches!(
            self.state,
            State::Cancelled | State::Timeout | State::OutOfMemory
        ) {
            return String::new();
        }
        match self.status {
            Some(Status::Code(code @ 1..)) => format!(" with exit code {code}"),
            Some(signal @ Status::Signal(_)) => signal.words().replace("was killed", ""),
            _ => String::new(),
        }
    }
}

impl Step {
    fn is_sruns(&self) -> bool {
        self.name.starts_with(|c: char| c.is_ascii_digit())
    }

    /// A cancelled step does not count, since it was often just left running.
    fn has_failed(&self) -> bool {
        matches!(
            self.outcome.state,
            State::OutOfMemory | State::Failed | State::Timeout | State::NodeFail
        )
    }
}

impl Record {
    /// Makes up the record of a job of which Slurm knows nothing.
    pub fn forgotten(id: &str) -> Self {
        let outcome = Outcome {
            state: State::Forgotten,
            ..Outcome::default()
        };
        Self {
            id: id.into(),
            number: id.into(),
            outcome,
            ..Self::default()
        }
    }

    /// Returns the job's place in its array, if it is in one.
    pub fn array(&self) -> Option<ArrayId<'_>> {
        let (number, tasks) = self.id.split_once('_')?;
        Some(ArrayId { number, tasks })
    }

    /// Returns this record's array tasks that are wanted. A record stands for many if they have never started.
    pub fn tasks(&self, wanted: Option<&Tasks>) -> Vec<u64> {
        let Some(tasks) = self.array().and_then(|array| Tasks::parse(array.tasks)) else {
            return Vec::new();
        };
        let all = tasks.iter().take(MOST_TASKS);
        all.filter(|task| wanted.is_none_or(|wanted| wanted.contains(*task)))
            .map(u64::from)
            .collect()
    }

    pub fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.name == name)
    }

    /// Returns the outcome of the named step, or the job's if there is no such step.
    pub fn outcome_of(&self, step: Option<&str>) -> &Outcome {
        match step.and_then(|name| self.step(name)) {
            Some(step) => &step.outcome,
            None => &self.outcome,
        }
    }

    /// `outcome` is that of this job, or of one of its steps.
    pub fn canceller(&self, outcome: &Outcome) -> Canceller {
        let Some(uid) = outcome.cancelled_by else {
            return Canceller::Unknown;
        };
        if Some(uid) == self.uid {
            return Canceller::Owner;
        }
        if uid == 0 {
            return Canceller::Root;
        }
        Canceller::OtherUser { uid }
    }

    /// `step` is as in `4182.0` or `4182_7.batch`. Returns the part after the dot, if the step is this job's.
    pub fn own_step<'a>(&self, step: &'a str) -> Option<&'a str> {
        let (job, name) = step.split_once('.')?;
        // Of a job that Slurm has forgotten, it is not known whether it was an array.
        let may_be_own_task =
            self.outcome.state == State::Forgotten && job.split('_').next() == Some(&self.id);
        if job == self.id || job == self.number || may_be_own_task {
            return Some(name);
        }
        None
    }

    /// Says whether the job ran on a node of this host list. In doubt, it did.
    pub fn has_one_of(&self, nodes: &str) -> bool {
        let own = hostlist::expand(&self.outcome.nodes).unwrap_or_default();
        let named = hostlist::expand(nodes).unwrap_or_default();
        if own.is_empty() || named.is_empty() || self.restarts > 0 {
            return true;
        }
        let own: HashSet<String> = own.into_iter().collect();
        named.iter().any(|node| own.contains(node))
    }

    /// The batch step counts only if it ran out of memory, since it otherwise just repeats its job.
    pub fn first_bad_step(&self) -> Option<&Step> {
        // sacct lists the batch step first, although it ends last.
        if let Some(step) = self
            .steps
            .iter()
            .find(|step| step.is_sruns() && step.has_failed())
        {
            return Some(step);
        }
        self.steps
            .iter()
            .find(|step| step.outcome.state == State::OutOfMemory)
    }
}
