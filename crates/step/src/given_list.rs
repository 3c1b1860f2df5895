//! How the values of a list option add up, and how their sum reaches the nodes.

use crate::prelude::*;

/// Where a value of a list option stood, weakest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    #[default]
    Inherited,
    Script,
    CommandLine,
}

/// A list option that may be given many times. Values of one source add up, and replace a weaker source's.
#[derive(Debug, Default)]
pub struct GivenList {
    source: Source,
    values: Vec<String>,
    last: String,
}

impl GivenList {
    /// An empty value drops the earlier ones.
    pub fn add(&mut self, source: Source, value: &str) {
        self.last = value.into();
        if source < self.source {
            return;
        }
        if source > self.source || source == Source::Inherited || value.is_empty() {
            self.values.clear();
        }
        // Slurm reads the options again for each component of a heterogeneous job.
        self.values.retain(|earlier| earlier != value);
        self.values.push(value.into());
        self.source = source;
    }

    /// Returns the values that count, as one list.
    pub fn sum(&self) -> String {
        self.values.join(",")
    }

    pub fn is_inherited(&self) -> bool {
        self.source == Source::Inherited && !self.sum().is_empty()
    }

    /// Returns what the nodes need besides the last value, which is all that Slurm forwards.
    pub fn supplement(&self) -> Option<String> {
        let sum = self.sum();
        if sum == self.last {
            return None;
        }
        Some(format!("{};{sum}", self.last))
    }

    /// Returns the sum that a node finds in `supplement`.
    pub fn sum_in<'a>(&self, supplement: &'a str) -> Option<&'a str> {
        let (last, sum) = supplement.split_once(';')?;
        // An older srun may pass on a supplement that was made for another step.
        if self.values.is_empty() || last != self.last {
            return None;
        }
        Some(sum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use protocol::policy::Needs;

    fn list(values: &[(Source, &str)]) -> GivenList {
        let mut list = GivenList::default();
        for (source, value) in values {
            list.add(*source, value);
        }
        list
    }

    #[test]
    fn values_of_one_source_add_up_and_replace_a_weaker_sources() {
        use Source::{CommandLine, Inherited, Script};
        assert_eq!(
            list(&[(Inherited, "a"), (CommandLine, "b"), (CommandLine, "c")]).sum(),
            "b,c"
        );
        assert_eq!(
            list(&[(Script, "a"), (Script, "b"), (Inherited, "c")]).sum(),
            "a,b"
        );
        assert_eq!(list(&[(Script, "a"), (CommandLine, "b")]).sum(), "b");
        assert_eq!(
            list(&[(Script, "a"), (Script, "b"), (Script, "a")]).sum(),
            "b,a"
        );
        assert_eq!(list(&[(CommandLine, "a"), (CommandLine, "")]).sum(), "");
        assert!(list(&[(Inherited, "a")]).is_inherited());
        assert!(!list(&[(Inherited, "")]).is_inherited());
        assert!(!list(&[(Inherited, "a"), (Script, "a")]).is_inherited());
        let needs: Needs = list(&[(Script, "gpus=8,rdma"), (Script, "gpus=2")])
            .sum()
            .parse()
            .unwrap();
        assert_eq!((needs.gpus, needs.rdma), (Some(2), true));
    }

    #[test]
    fn a_node_takes_only_the_sum_that_belongs_to_the_forwarded_value() {
        let own = Source::CommandLine;
        assert_eq!(list(&[(own, "a")]).supplement(), None);
        let supplement = list(&[(own, "a"), (own, "b")]).supplement().unwrap();
        assert_eq!(list(&[(own, "b")]).sum_in(&supplement), Some("a,b"));
        assert_eq!(list(&[(own, "c")]).sum_in(&supplement), None);
        assert_eq!(list(&[]).sum_in(&supplement), None);
    }
}
