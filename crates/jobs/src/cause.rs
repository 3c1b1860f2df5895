//! Something that has gone wrong in a job, and what to do about it.

use protocol::finding::{Id, Level};
use protocol::memory::{MemoryRequest, Per};
use serde::{Serialize, Serializer};
use std::time::Duration;
use step::history::Entry;

/// Only the order of the lines is known, so each finding is taken to come well after the one before.
const SECONDS_BETWEEN_FINDINGS: u64 = 60;

/// A cause is a finding of the plugin, or what Slurm's state tells.
#[derive(Clone, Debug, Serialize)]
pub struct Cause {
    /// There is no id if only Slurm's state tells of it.
    pub id: Option<Id>,
    #[serde(skip)]
    pub level: Level,
    /// The step is as in `4182.0`, if the lines name one.
    pub step: Option<String>,
    pub nodes: String,
    pub message: String,
    pub details: Vec<String>,
    pub fix: Option<Fix>,
    /// The step was refused or ended for it.
    #[serde(skip)]
    pub was_fatal: bool,
    #[serde(skip)]
    pub is_the_nodes_fault: bool,
    /// It was printed after Slurm had begun to end the job.
    #[serde(skip)]
    pub follows_the_cancel: bool,
    /// This limit on memory was reached, in bytes.
    pub limit: Option<u64>,
}

/// A fix has the words for the user, and what they ask for as data. JSON shows only the words.
#[derive(Clone, Debug, Default)]
pub struct Fix {
    pub text: String,
    /// It names the memory that the job itself should ask for.
    pub job_memory: Option<MoreMemory>,
    /// It is the step that needs more memory, so sbatch's options do not help.
    pub is_for_the_step: bool,
    /// It names the time limit that the job should ask for, in seconds.
    pub time: Option<u64>,
    pub excludes_the_nodes: bool,
}

/// This is a larger request for memory.
#[derive(Clone, Copy, Debug)]
pub struct MoreMemory {
    pub request: MemoryRequest,
    /// sbatch would reject the request together with the job's `--oom-requeue`.
    pub ends_requeues: bool,
}

impl Fix {
    /// Makes a fix that asks for nothing that we could act on.
    pub fn plain(text: &str) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    /// Takes what the fix asks for from the fields of its line, in an output or in a comment.
    pub fn take_request_from<'a>(&mut self, field: impl Fn(&str) -> Option<&'a str>) {
        let per = field("option").and_then(Per::from_option);
        let bytes = field("next").and_then(|bytes| bytes.parse().ok());
        let (Some(per), Some(bytes)) = (per, bytes) else {
            return;
        };
        let askers = field("for").unwrap_or("job");
        self.is_for_the_step = askers.contains("step");
        if !askers.contains("job") {
            return;
        }
        self.job_memory = Some(MoreMemory {
            request: MemoryRequest { per, bytes },
            ends_requeues: field("oom_requeue") == Some("0"),
        });
    }
}

impl Serialize for Fix {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

impl Cause {
    /// Makes a cause that has no id, step or nodes.
    pub fn plain(message: impl Into<String>, fix: Option<Fix>) -> Self {
        Self {
            id: None,
            level: Level::Fail,
            step: None,
            nodes: String::new(),
            message: message.into(),
            details: Vec::new(),
            fix,
            was_fatal: false,
            is_the_nodes_fault: false,
            follows_the_cancel: false,
            limit: None,
        }
    }

    /// Makes a cause with a fix that asks for nothing that we could act on.
    pub fn with_fix(message: impl Into<String>, fix: &str) -> Self {
        Self::plain(message, Some(Fix::plain(fix)))
    }

    pub fn known_as(self, id: Id) -> Self {
        Self {
            id: Some(id),
            ..self
        }
    }

    /// It was seen, and not just predicted.
    pub fn has_happened(&self) -> bool {
        self.entry(0)
            .is_some_and(|entry| entry.is_harm() || entry.id == Id::TaskFailed)
    }

    /// It makes a step slow or stuck, and does not make it fail.
    pub fn is_a_delay(&self) -> bool {
        self.entry(0).is_some_and(|entry| entry.is_a_delay())
    }

    /// Returns the finding as the plugin's history has it. `place` is its place among the findings of its run.
    pub(crate) fn entry(&self, place: usize) -> Option<Entry> {
        Some(Entry {
            id: self.id?,
            level: self.level,
            at: Duration::from_secs(SECONDS_BETWEEN_FINDINGS * place as u64),
            // A failure that was printed before a kill was a crash.
            has_crashed: true,
        })
    }

    /// Returns the id, the nodes and the message on one line.
    pub fn summary(&self) -> String {
        let Some(id) = self.id else {
            return self.message.clone();
        };
        if self.nodes.is_empty() {
            return format!("{id}: {}", self.message);
        }
        format!("{id} on {}: {}", self.nodes, self.message)
    }

    pub fn summary_with_fix(&self) -> String {
        match &self.fix {
            Some(fix) => format!("{}; {}", self.summary(), fix.text),
            None => self.summary(),
        }
    }
}
