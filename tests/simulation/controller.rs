//! A model of slurmctld for one job. Any call may be refused or lost, and the job may be cancelled or
//! suspended between two of them.

use crate::node::MEMORY;
use crate::scenario::Random;
use protocol::finding::MIB;
use protocol::memory::{MemoryRequest, Per};
use protocol::report::hostlist;
use std::time::Duration;
use step::controller::{
    CallError, Change, Controller, Hold, LateLimits, NodeSize, Record, State, TestResult,
};

const LONGEST_COMMENT: usize = 1024;

/// What the site's job_submit does with a request for more than some size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobSubmit {
    Nothing,
    Rejects(u64),
    LowersInSilence(u64),
    SendsElsewhere(u64),
    /// It allows no change to a job that has been submitted.
    RefusesChanges,
}

/// What the site allows, and what goes wrong.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub node_memory: u64,
    /// A test job passes this limit, and the real job would stay pending above it.
    pub late_limit: u64,
    pub job_submit: JobSubmit,
    /// The nodes that the job could have besides its own.
    pub spare_nodes: usize,
    pub own_nodes_are_draining: bool,
    /// The owner may submit no further job, so each test job is rejected.
    pub is_at_submit_limit: bool,
    pub comment_length: usize,
    pub runs_on_a_sibling: bool,
    /// This happens only once the job is pending, so nothing can foresee it.
    pub refuses_late: bool,
    pub loses_answers: bool,
    pub is_cancelled_at_call: Option<u32>,
    pub is_suspended_at_call: Option<u32>,
}

impl Rules {
    pub const GENEROUS: Self = Self {
        node_memory: 1000 * MIB,
        late_limit: u64::MAX,
        job_submit: JobSubmit::Nothing,
        spare_nodes: 1000,
        own_nodes_are_draining: false,
        is_at_submit_limit: false,
        comment_length: 0,
        runs_on_a_sibling: false,
        refuses_late: false,
        loses_answers: false,
        is_cancelled_at_call: None,
        is_suspended_at_call: None,
    };

    /// The most memory with which the job can really run, and which the site would have let it ask for.
    pub fn most_memory(self) -> u64 {
        let by_job_submit = match self.job_submit {
            JobSubmit::Rejects(most)
            | JobSubmit::LowersInSilence(most)
            | JobSubmit::SendsElsewhere(most) => most,
            JobSubmit::Nothing | JobSubmit::RefusesChanges => u64::MAX,
        };
        self.node_memory.min(self.late_limit).min(by_job_submit)
    }
}

pub struct Job {
    pub record: Record,
    pub rules: Rules,
    /// The list that the job has again once it is pending.
    pub partitions: &'static str,
    pub was_cancelled: bool,
    pub is_away: bool,
    pub ignores_releases: bool,
    nodes: usize,
    calls: u32,
    random: Random,
}

impl Job {
    pub fn new(rules: Rules, nodes: usize, seed: u64) -> Self {
        let record = Record {
            is_batch: true,
            may_be_requeued: true,
            runs_on_a_sibling: rules.runs_on_a_sibling,
            comment: vec![b'x'; rules.comment_length],
            partition: "main".into(),
            nodes: format!("n[1-{nodes}]"),
            request: Some(MemoryRequest {
                per: Per::Node,
                bytes: MEMORY,
            }),
            memory_per_node: MEMORY,
            cpus_per_node: 1,
            ..Record::default()
        };
        Self {
            record,
            rules,
            partitions: "main",
            was_cancelled: false,
            is_away: false,
            ignores_releases: false,
            nodes,
            calls: 0,
            random: Random(seed),
        }
    }

    pub fn memory(&self) -> u64 {
        self.record.request.map_or(0, |request| request.bytes)
    }

    pub fn excluded(&self) -> Vec<String> {
        hostlist::expand(&self.record.excluded_nodes).unwrap_or_default()
    }

    pub fn is_active(&self) -> bool {
        matches!(self.record.state, State::Running | State::Suspended)
    }

    pub fn suspend(&mut self) {
        if self.record.state == State::Running {
            self.record.state = State::Suspended;
            self.record.hold = Hold::LeftBySuspend;
        }
    }

    pub fn resume(&mut self) {
        if self.record.state == State::Suspended {
            self.record.state = State::Running;
            self.record.hold = Hold::None;
        }
    }

    fn call<T>(
        &mut self,
        effect: impl FnOnce(&mut Self) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        if self.is_away {
            return Err(CallError::NoAnswer("away".into()));
        }
        self.calls += 1;
        if self.rules.is_cancelled_at_call == Some(self.calls) {
            self.record.state = State::Over;
            self.was_cancelled = true;
        }
        if self.rules.is_suspended_at_call == Some(self.calls) {
            self.suspend();
        }
        let answer = effect(self);
        if self.rules.loses_answers && self.random.below(12) == 0 {
            return Err(CallError::NoAnswer("lost".into()));
        }
        answer
    }

    /// The checks come in the order in which slurmctld makes them.
    fn judge(&self, partition: &str, change: Option<&Change>) -> TestResult {
        let mut memory = MEMORY;
        let mut excluded = 0;
        match change {
            Some(Change::Memory(request)) => memory = request.bytes,
            Some(Change::Exclude(nodes)) => excluded = hostlist::expand(nodes).unwrap().len(),
            None => {}
        }
        let mut partition = partition;
        match self.rules.job_submit {
            JobSubmit::Rejects(most) if memory > most => {
                return TestResult::Rejected {
                    words: "too much".into(),
                };
            }
            JobSubmit::LowersInSilence(most) => memory = memory.min(most),
            JobSubmit::SendsElsewhere(most) if memory > most => partition = "large",
            _ => {}
        }
        if self.rules.is_at_submit_limit {
            return TestResult::Rejected {
                words: "too many jobs".into(),
            };
        }
        let own_nodes = if self.rules.own_nodes_are_draining {
            0
        } else {
            self.nodes - excluded
        };
        if memory > self.rules.node_memory || own_nodes + self.rules.spare_nodes < self.nodes {
            return TestResult::NoNodes;
        }
        TestResult::Runs {
            partition: partition.into(),
        }
    }
}

impl Controller for Job {
    fn record(&mut self) -> Result<Record, CallError> {
        self.call(|job| Ok(job.record.clone()))
    }

    fn late_limits(&mut self, partition: &str) -> Result<LateLimits, CallError> {
        let memory_per_node = if partition == "main" {
            self.rules.late_limit
        } else {
            u64::MAX
        };
        self.call(|_| {
            Ok(LateLimits {
                memory_per_node,
                memory_per_cpu: None,
                memory_if_untested: u64::MAX,
            })
        })
    }

    fn node_size(&mut self, _: &str) -> Result<NodeSize, CallError> {
        self.call(|job| {
            Ok(NodeSize {
                memory: job.rules.node_memory,
                cpus: 2,
            })
        })
    }

    fn nodes_of(&mut self, _: &str) -> Result<String, CallError> {
        self.call(|job| Ok(format!("n[1-{}]", job.nodes + job.rules.spare_nodes)))
    }

    fn requeue_delay(&mut self) -> Result<Duration, CallError> {
        self.call(|_| Ok(Duration::from_secs(120)))
    }

    fn test_job(
        &mut self,
        partition: &str,
        change: Option<&Change>,
    ) -> Result<TestResult, CallError> {
        self.call(|job| Ok(job.judge(partition, change)))
    }

    fn rehearse(&mut self, _: &Change) -> Result<(), CallError> {
        self.call(|job| match job.rules.job_submit {
            JobSubmit::RefusesChanges => Err(CallError::Refused("no changes".into())),
            _ => Ok(()),
        })
    }

    fn set_comment(&mut self, comment: &[u8]) -> Result<(), CallError> {
        self.call(|job| {
            if comment.len() > LONGEST_COMMENT {
                return Err(CallError::Refused("Pathname too long".into()));
            }
            job.record.comment = comment.into();
            Ok(())
        })
    }

    fn add_admin_comment(&mut self, _: &str) -> Result<(), CallError> {
        self.call(|_| Ok(()))
    }

    fn requeue(&mut self) -> Result<(), CallError> {
        self.call(|job| {
            if job.is_active() {
                job.record.state = State::Pending;
                job.record.restarts += 1;
                job.record.partition = job.partitions.into();
            }
            Ok(())
        })
    }

    fn apply(&mut self, change: &Change) -> Result<(), CallError> {
        self.call(|job| {
            if job.record.state != State::Pending || job.rules.refuses_late {
                return Err(CallError::Refused("no".into()));
            }
            match change {
                Change::Memory(request) => job.record.request = Some(*request),
                Change::Exclude(nodes) => job.record.excluded_nodes = nodes.clone(),
            }
            Ok(())
        })
    }

    fn release(&mut self) -> Result<(), CallError> {
        self.call(|job| {
            if !job.ignores_releases {
                job.record.hold = Hold::None;
            }
            Ok(())
        })
    }
}
