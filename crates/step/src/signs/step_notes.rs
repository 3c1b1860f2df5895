//! What a batch step makes of the notes that its job's other steps send.

use crate::memory::other_steps::OtherSteps;
use protocol::inspection::Usage;
use protocol::wire::StepNote;

/// A step sends one or two about its nodes. A job that sends this many is left alone.
const MOST_NOTES: u32 = 16;

/// The sum of the notes so far.
#[derive(Default)]
pub struct Tally {
    notes_about_nodes: u32,
    /// A short step falls between two inspections, so they would not see which nodes it used.
    used_nodes: Usage,
    has_given_used_nodes: bool,
    pub other_steps: OtherSteps,
    requeues_under_way: u32,
}

impl Tally {
    pub fn hear(&mut self, note: StepNote) {
        let used = &mut self.used_nodes;
        match note {
            StepNote::Needed(report) => {
                self.other_steps.reported(report);
                return;
            }
            StepNote::Requeue { is_under_way } => {
                let change = if is_under_way { 1 } else { -1 };
                self.requeues_under_way = self.requeues_under_way.saturating_add_signed(change);
                return;
            }
            StepNote::RunsHere => used.here = used.here.saturating_add(1),
            StepNote::HasNodes(nodes) => {
                self.other_steps.started(nodes);
                used.everywhere = used.everywhere.saturating_add(nodes);
            }
        }
        self.notes_about_nodes = self.notes_about_nodes.saturating_add(1);
    }

    /// Only the first call returns them.
    pub fn take_used_nodes(&mut self) -> Option<Usage> {
        if self.has_given_used_nodes || self.notes_about_nodes >= MOST_NOTES {
            return None;
        }
        self.has_given_used_nodes = true;
        Some(self.used_nodes)
    }

    pub fn has_heard_no_step(&self) -> bool {
        self.notes_about_nodes == 0
    }

    pub fn is_a_requeue_under_way(&self) -> bool {
        self.requeues_under_way > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_used_nodes_are_given_once() {
        let mut tally = Tally::default();
        assert!(tally.has_heard_no_step());
        tally.hear(StepNote::HasNodes(3));
        tally.hear(StepNote::RunsHere);
        assert!(!tally.has_heard_no_step());
        assert_eq!(tally.take_used_nodes().unwrap().elsewhere(), 2);
        assert!(tally.take_used_nodes().is_none());
    }

    #[test]
    fn a_requeue_is_under_way_until_each_step_has_given_its_own_up() {
        let mut tally = Tally::default();
        let mut after = |is_under_way| {
            tally.hear(StepNote::Requeue { is_under_way });
            tally.is_a_requeue_under_way()
        };
        assert!(after(true));
        assert!(after(true));
        assert!(after(false));
        assert!(!after(false));
    }

    #[test]
    fn a_job_with_many_steps_is_left_alone() {
        let mut tally = Tally::default();
        for _ in 0..MOST_NOTES {
            tally.hear(StepNote::RunsHere);
        }
        assert!(tally.take_used_nodes().is_none());
    }
}
