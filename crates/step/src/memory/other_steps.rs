//! What a batch step has heard of the memory of its job's other steps, and whether that is all of them.

use crate::facts::Step;
use crate::prelude::*;
use alloc::collections::BTreeSet;
use protocol::finding::text::excerpt;
use protocol::memory::{Need, StepNeed};
use protocol::report::hostlist;

/// The names come from the user, so their number needs a bound.
const MOST_NODES: usize = 1 << 16;

/// The job's other steps, as its batch step knows them.
#[derive(Debug, Default)]
pub struct OtherSteps {
    fullest: Option<Need>,
    /// These two count a node once for each step that ran on it.
    nodes_started: u64,
    nodes_reported: u64,
    measured: BTreeSet<String>,
}

impl OtherSteps {
    pub fn started(&mut self, nodes: u32) {
        self.nodes_started += u64::from(nodes);
    }

    pub fn reported(&mut self, report: StepNeed) {
        let nodes = hostlist::expand(&report.nodes).unwrap_or_default();
        self.nodes_reported += nodes.len() as u64;
        let room = MOST_NODES.saturating_sub(self.measured.len());
        self.measured.extend(nodes.into_iter().take(room));
        // Whether the job is complete is judged here, for all its steps together.
        let need = Need {
            node: excerpt(&report.need.node),
            is_complete: true,
            ..report.need
        };
        self.fullest = Some(need.with(self.fullest.take()));
    }

    /// Returns the need of the whole job. `own` covers everything on the batch step's node.
    pub fn added_to(mut self, own: Need, step: &Step) -> Need {
        self.measured.insert(step.origin.node.clone());
        let has_every_step = self.nodes_reported >= self.nodes_started;
        let has_every_node = self.measured.len() >= step.job_nodes as usize;
        Need {
            is_complete: has_every_step && has_every_node,
            ..own.with(self.fullest)
        }
    }
}
