//! Whether ranks that run alone on several nodes are copies of each other, or a farm of separate programs.

use std::collections::HashMap;

/// Nodes go by their key in the server's epoll.
#[derive(Default)]
pub struct Copies {
    work_of: HashMap<u64, u64>,
    node_with: HashMap<u64, u64>,
    are_certain: bool,
}

impl Copies {
    /// Returns the nodes whose lone rank is now known to be a fault.
    pub fn add(&mut self, node: u64, work: u64) -> Vec<u64> {
        if let Some(earlier) = self.work_of.insert(node, work) {
            self.node_with.remove(&earlier);
        }
        let is_a_copy = self.node_with.insert(work, node).is_some();
        if is_a_copy || self.are_certain { self.confirm() } else { Vec::new() }
    }

    /// Also when a node with several ranks has seen copies among its own.
    pub fn confirm(&mut self) -> Vec<u64> {
        self.are_certain = true;
        self.node_with.clear();
        self.work_of.drain().map(|(node, _)| node).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_work_on_two_nodes_is_a_fault_there_and_on_later_nodes() {
        let mut copies = Copies::default();
        assert!(copies.add(1, 70).is_empty());
        let mut both = copies.add(2, 70);
        both.sort_unstable();
        assert_eq!((both, copies.add(3, 70)), (vec![1, 2], vec![3]));
    }

    #[test]
    fn a_farm_is_no_fault_even_if_work_moves_or_repeats() {
        let mut copies = Copies::default();
        for (node, work) in [(1, 70), (2, 71), (1, 70), (1, 72), (2, 70)] {
            assert!(copies.add(node, work).is_empty(), "node {node} with {work}");
        }
    }
}
