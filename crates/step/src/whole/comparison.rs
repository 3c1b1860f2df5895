//! Whether what one node sees clashes with what the others see.

use crate::prelude::*;
use alloc::collections::BTreeMap;
use protocol::inspection::Topic;

/// The values that the nodes have for one topic. Nodes go by their key in `WholeStep`.
#[derive(Default)]
pub struct Comparison {
    value_of: BTreeMap<u64, u64>,
    node_with: BTreeMap<u64, u64>,
    has_clashed: bool,
}

impl Comparison {
    /// Returns the nodes whose suspicion is now known to be a fault.
    pub fn add(&mut self, topic: Topic, node: u64, value: u64) -> Vec<u64> {
        if let Some(earlier) = self.value_of.insert(node, value) {
            self.node_with.remove(&earlier);
        }
        let is_a_copy = self.node_with.insert(value, node).is_some();
        let clashes = if topic == Topic::GroupId {
            self.node_with.len() > 1
        } else {
            is_a_copy
        };
        if clashes || self.has_clashed {
            self.confirm()
        } else {
            Vec::new()
        }
    }

    /// Takes the clash as proven, and returns the nodes that have waited for that.
    ///
    /// A node with several ranks can prove it alone, when it has seen copies among its own.
    pub fn confirm(&mut self) -> Vec<u64> {
        self.has_clashed = true;
        self.node_with.clear();
        core::mem::take(&mut self.value_of).into_keys().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn confirmed(topic: Topic, values: &[(u64, u64)]) -> Vec<Vec<u64>> {
        let mut comparison = Comparison::default();
        values
            .iter()
            .map(|(node, value)| comparison.add(topic, *node, *value))
            .collect()
    }

    #[test]
    fn a_clash_is_a_fault_on_both_nodes_and_on_later_ones() {
        let expected = [vec![], vec![1, 2], vec![3]];
        assert_eq!(
            confirmed(Topic::Work, &[(1, 70), (2, 70), (3, 70)]),
            expected
        );
        assert_eq!(
            confirmed(Topic::GroupId, &[(1, 70), (2, 71), (3, 70)]),
            expected
        );
    }

    #[test]
    fn a_farm_is_no_fault_even_if_work_moves_or_repeats_and_nor_is_one_id() {
        assert!(
            confirmed(Topic::Work, &[(1, 70), (2, 71), (1, 70), (1, 72), (2, 70)])
                .concat()
                .is_empty()
        );
        assert!(
            confirmed(Topic::GroupId, &[(1, 70), (2, 70), (1, 70)])
                .concat()
                .is_empty()
        );
    }
}
