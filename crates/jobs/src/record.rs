//! What Slurm knows of a job.

use crate::history::Cancellation;
use crate::job_id::{JobId, Tasks};
use crate::resources::{Ceiling, Resources, StepUse};
use crate::state::State;
use checks::workload::sbatch::{self, Asked};
use protocol::memory::{MemoryRequest, Per};
use protocol::report::hostlist;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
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

#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The name is what follows the dot, such as `0` or `batch`.
    pub name: String,
    pub outcome: Outcome,
    /// These two are in seconds since 1970.
    pub start: Option<u64>,
    pub end: Option<u64>,
    pub allocated: Resources,
    pub used: Option<StepUse>,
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
    /// Slurm knows nothing of the job, so only its output does.
    pub is_forgotten: bool,
    /// Slurm has failed the job without giving it a node. It keeps a record even if sbatch gave no id.
    pub was_rejected: bool,
    /// These are the steps of the latest run. Only sacct knows them.
    pub steps: Vec<Step>,
    /// This is the run before the latest, if sacct knows it.
    pub earlier_run: Option<Box<Record>>,
    pub restarts: u32,
    /// These two are in seconds.
    pub time_limit: Option<u64>,
    pub elapsed: Option<u64>,
    /// These two are in seconds since 1970. A pending job's start is what Slurm expects.
    pub start: Option<u64>,
    pub end: Option<u64>,
    pub allocated: Resources,
    /// Slurm may give more than was requested, such as both threads of a core.
    pub requested: Resources,
    pub partition: String,
    /// It is asked for only if more of something may be advised.
    pub ceiling: Ceiling,
    /// Only squeue knows why a job is pending, and what it depends on.
    pub reason: String,
    pub dependency: String,
    /// This unique id is asked for only if the name of an output has it.
    pub sluid: String,
    pub uid: Option<u32>,
    pub user: String,
    pub name: String,
    pub is_batch: bool,
    pub work_dir: String,
    pub output: OutputPatterns,
    pub admin_comment: String,
    pub comment: String,
    /// squeue knows the script's path. Later it is looked for in the command line.
    pub script: String,
    /// The script is read only where it can matter. The tasks of an array share it.
    pub script_text: Option<Arc<str>>,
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
            State::Pending
                | State::Running
                | State::Cancelled
                | State::Timeout
                | State::OutOfMemory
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
            is_forgotten: true,
            ..Self::default()
        }
    }

    /// Of a job that Slurm has forgotten, its line in the output still tells how it was ended.
    pub fn learn_its_end_from(&mut self, cancellation: Option<&Cancellation>) {
        let Some(cancellation) = cancellation else {
            return;
        };
        let is_its_own = self.id.is_empty() || self.number == cancellation.job;
        if !self.is_forgotten || !is_its_own {
            return;
        }
        self.outcome.state = match cancellation.reason.as_str() {
            "TIME LIMIT" => State::Timeout,
            "PREEMPTION" => State::Preempted,
            reason if reason.starts_with("NODE FAILURE") => State::NodeFail,
            _ => State::Cancelled,
        };
    }

    /// Returns the array's number, or else the job's own id.
    pub fn family(&self) -> &str {
        self.array().map_or(&self.id, |array| array.number)
    }

    /// Returns the number of the whole array or heterogeneous job, or else the job's own.
    pub fn leaders_number(&self) -> &str {
        self.id.split(['_', '+']).next().unwrap_or_default()
    }

    /// slurmstepd passes its error number for a failed open on as a wait status, which then reads as signal 53.
    pub fn could_not_open_its_output(&self) -> bool {
        self.outcome.status == Some(Status::Signal(53))
    }

    /// Returns the options of the command line, which override those in the script.
    pub fn typed_options(&self) -> Vec<String> {
        let typed = self.submit_line.split(' ').skip(1);
        let is_an_option = |word: &&str| !word.starts_with("--wrap") && !self.is_its_script(word);
        typed.take_while(is_an_option).map(String::from).collect()
    }

    /// Says whether `id` stands for this job, among those that Slurm has listed for several ids.
    pub fn is_named_by(&self, id: &JobId) -> bool {
        let whole = self.leaders_number();
        // Only Slurm knows which job a SLUID or a pending task belongs to.
        let is_a_pending_task = self.id.contains('[') && id.job.starts_with(&format!("{whole}_"));
        let is_its = id.job.starts_with('s')
            || is_a_pending_task
            || [whole, &self.id, &self.number].contains(&id.job.as_str());
        is_its && (id.tasks.is_none() || !self.tasks(id.tasks.as_ref()).is_empty())
    }

    /// Returns its place in a heterogeneous job, whose components each have a request of their own.
    pub fn component(&self) -> Option<&str> {
        let (_, place) = self.id.split_once('+')?;
        Some(place)
    }

    /// scontrol does not take the `%5` with which squeue ends a list of tasks.
    pub fn id_for_scontrol(&self) -> String {
        match self.id.split_once('%') {
            Some((tasks, _)) => format!("{tasks}]"),
            None => self.id.clone(),
        }
    }

    pub fn has_started(&self) -> bool {
        !self.outcome.nodes.is_empty() && self.outcome.state != State::Pending
    }

    pub fn has_gone_badly(&self) -> bool {
        self.outcome.state.is_bad() || self.first_bad_step().is_some()
    }

    /// Returns the CPU time of all steps, if Slurm has recorded it.
    pub fn cpu_seconds(&self) -> Option<f64> {
        let mut total = None;
        for step in self.steps.iter().filter(|step| step.name != "extern") {
            total = Some(total.unwrap_or(0.0) + step.used.as_ref()?.cpu_seconds);
        }
        total
    }

    /// Says whether Slurm has started several tasks for the job, or given it several nodes.
    pub fn has_several_tasks(&self) -> bool {
        let mut uses = self.steps.iter().filter_map(|step| step.used.as_ref());
        self.allocated.nodes > 1 || uses.any(|used| used.tasks > 1)
    }

    /// Says whether this word of the command line is the job's script.
    pub fn is_its_script(&self, word: &str) -> bool {
        !self.script.is_empty() && self.path_of(word) == self.path_of(&self.script)
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        Path::new(&self.work_dir).join(name)
    }

    /// Returns the options in the script, and then those of the command line, which override them.
    pub fn sbatch_options(&self) -> Vec<String> {
        let mut words = sbatch::options_in(self.script_text.as_deref().unwrap_or_default());
        words.extend(self.typed_options());
        words
    }

    /// Returns what the job has got, in the form in which it has `asked`, or else in the form that was `seen`.
    pub fn memory_request(&self, asked: &Asked, seen: Option<Per>) -> Option<MemoryRequest> {
        let Some(typed) = asked.memory else {
            return self.memory_given(seen.unwrap_or(Per::Node));
        };
        let has_unrecorded_gpus = typed.per == Per::Gpu && self.allocated.gpus == 0;
        if self.memory_limit().is_some()
            && (has_unrecorded_gpus || self.got_more_cpus_for(typed, asked))
        {
            return Some(typed);
        }
        // A requeue or the site may have changed the size since it was typed.
        self.memory_given(typed.per)
    }

    /// Returns the memory that Slurm has given the job, counted `per` unit if Slurm has recorded that unit.
    pub fn memory_given(&self, per: Per) -> Option<MemoryRequest> {
        let limit = self.memory_limit()?;
        let given = &self.allocated;
        let (per, bytes) = match per {
            Per::Cpu => (Per::Cpu, given.memory / u64::from(given.cpus.max(1))),
            Per::Gpu if given.gpus > 0 => (Per::Gpu, given.memory / u64::from(given.gpus)),
            _ => (Per::Node, limit),
        };
        Some(MemoryRequest { per, bytes })
    }

    /// Above `MaxMemPerCPU`, Slurm spreads the same total over more CPUs. A smaller request would lose those.
    fn got_more_cpus_for(&self, typed: MemoryRequest, asked: &Asked) -> bool {
        let given = &self.allocated;
        let nodes = u64::from(given.nodes.max(1));
        let tasks = match (asked.tasks, asked.tasks_per_node) {
            (Some(tasks), _) => u64::from(tasks),
            (None, each) => nodes * u64::from(each.unwrap_or(1)),
        };
        let cpus = tasks.saturating_mul(asked.cpus_per_task.unwrap_or(1).into());
        // Slurm rounds the share of each CPU to whole MiB, and sacct rounds the total.
        let is_the_total =
            typed.bytes.saturating_mul(cpus).abs_diff(given.memory) <= given.memory / 100;
        typed.per == Per::Cpu && cpus < u64::from(given.cpus) && is_the_total
    }

    /// Returns the bytes that the job may use on each node.
    pub fn memory_limit(&self) -> Option<u64> {
        match self.allocated.memory_per_node() {
            0 => None,
            bytes => Some(bytes),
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
        let may_be_own_task = self.is_forgotten && job.split('_').next() == Some(&self.id);
        // An output that is explained by itself has no job to go by.
        if job == self.id || job == self.number || may_be_own_task || self.id.is_empty() {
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
