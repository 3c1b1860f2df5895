//! A node's tasks and its state machine, with what the kernel and an inspection would say of them.

use crate::scenario::{Link, Plan, SECOND, Scenario, Time};
use protocol::finding::{GIB, MIB};
use protocol::inspection::Answer;
use protocol::report::StepId;
use protocol::report::logfmt::Origin;
use protocol::wire::{Invitation, Token};
use std::ops::Range;
use std::time::Duration;
use step::facts::Step;
use step::memory::kill::{Details, Scope};
use step::node::{NodeStep, Schedule};

pub const MEMORY: u64 = 100 * MIB;

pub struct Node {
    pub machine: NodeStep,
    pub plan: Plan,
    pub running_tasks: u32,
    /// When the last task ended, or the node died.
    pub ended: Option<Time>,
    pub is_dead: bool,
    pub is_finished: bool,
    pub is_connected: bool,
    pub reads_kills: bool,
    /// A connection keeps its order: the latest arrival towards srun, and from it.
    pub arrivals: [Time; 2],
    pub timer: Option<Time>,
    /// Its first task has asked for a requeue, and waits for the answer.
    pub task_waits: bool,
    pub step: Step,
}

pub fn name(index: usize) -> String {
    format!("n{}", index + 1)
}

pub fn kill(scope: Option<Scope>, ends_step: bool) -> Details {
    Details {
        kills: 1,
        scope,
        limit: scope.map(|_| MEMORY),
        ends_step,
        ..Details::default()
    }
}

pub fn overlap(one: &Range<Time>, other: &Range<Time>) -> Time {
    one.end
        .min(other.end)
        .saturating_sub(one.start.max(other.start))
}

impl Node {
    pub fn new(scenario: &Scenario, index: usize) -> Self {
        let policy = scenario.policy();
        let nodes = scenario.nodes.len() as u32;
        let plan = scenario.nodes[index].clone();
        let schedule = Schedule {
            started: Duration::from_millis(scenario.seed),
            stall: policy.stall,
            is_fast: false,
        };
        let origin = Origin {
            step: StepId { job: 7, step: 0 },
            array_task: None,
            uid: 1000,
            node: name(index),
        };
        let step = Step {
            nodes,
            tasks: nodes * scenario.tasks_per_node,
            local_tasks: scenario.tasks_per_node,
            node_index: index as u32,
            invitation: Some(Invitation {
                port: 1,
                token: Token([0; 16]),
            }),
            slurm_has_option: scenario.slurm_has_option,
            job_memory: MEMORY,
            submitted_partitions: scenario.partitions.into(),
            node_memory: 64 * GIB,
            ..Step::alone(origin, policy)
        };
        Self {
            machine: NodeStep::new(step.clone(), Some(schedule)),
            running_tasks: scenario.tasks_per_node,
            ended: None,
            is_dead: false,
            is_finished: false,
            is_connected: plan.link != Link::NeverReached,
            reads_kills: true,
            arrivals: [0; 2],
            timer: None,
            task_waits: false,
            step,
            plan,
        }
    }

    pub fn inspection(&self, scenario: &Scenario, now: Time) -> Answer {
        let still = if self.plan.still.contains(&now) {
            self.plan.still.start..now
        } else {
            0..0
        };
        let still_seconds =
            (still.end - still.start - overlap(&still, &scenario.suspended)) / SECOND;
        Answer {
            still_seconds,
            is_coupled: scenario.is_coupled,
            ..Answer::default()
        }
    }
}
