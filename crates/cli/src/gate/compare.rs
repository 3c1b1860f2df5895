//! Names the nodes whose fabric differs from the rest's.

use checks::forecast::summary::{PortSummary, Summary};
use checks::probe::rdma::Link;
use protocol::finding::text::{count, excerpt, list};
use protocol::finding::{Finding, Id, Level, Owner, Subject};
use protocol::report::hostlist;
use std::collections::{BTreeMap, BTreeSet};

fn usable(summary: &Summary) -> impl Iterator<Item = &PortSummary> {
    summary.ports.iter().filter(|port| port.usable)
}

fn links(summary: &Summary) -> BTreeSet<Link> {
    usable(summary).map(|port| port.link).collect()
}

fn rates(summary: &Summary) -> Vec<(Link, Option<u32>)> {
    let mut rates: Vec<_> = usable(summary).map(|port| (port.link, port.gbps)).collect();
    rates.sort();
    rates
}

fn describe(summary: &Summary) -> String {
    let rates = rates(summary);
    let kinds = rates.chunk_by(PartialEq::eq).map(|same| {
        let (link, gbps) = same[0];
        format!(
            "{}{}",
            count(same.len(), &format!("{link} port")),
            gbps.map_or(String::new(), |gbps| format!(" at {gbps} Gb/s"))
        )
    });
    if rates.is_empty() {
        "no usable port".into()
    } else {
        list(kinds)
    }
}

/// The nodes of one component of the step, by their fabric.
pub type Groups = BTreeMap<Summary, Vec<String>>;

/// Each odd group of nodes, with its finding.
pub fn differences<'a>(
    components: impl Iterator<Item = &'a Groups>,
) -> Vec<(&'a [String], Finding)> {
    let mut odd: Vec<_> = components.flat_map(odd_groups).collect();
    // One option must be enough to get rid of all nodes that are as bad.
    for level in [Level::Warn, Level::Fail] {
        let nodes = odd
            .iter()
            .filter(|(_, finding)| finding.level >= level)
            .flat_map(|(nodes, _)| *nodes);
        let exclude = hostlist::compress(nodes.map(String::as_str));
        // A shell would take the brackets for a pattern.
        let quote = if exclude.contains('[') { "'" } else { "" };
        for (_, finding) in odd.iter_mut().filter(|(_, finding)| finding.level == level) {
            finding.fix = Some(format!("add --exclude={quote}{exclude}{quote}"));
        }
    }
    odd
}

fn odd_groups(groups: &Groups) -> Vec<(&[String], Finding)> {
    // The most common fabric is the norm; of two equally common ones, the better.
    let merit = |summary: &Summary| {
        (
            usable(summary).count(),
            usable(summary)
                .filter_map(|port| port.gbps)
                .map(u64::from)
                .sum::<u64>(),
        )
    };
    let Some((norm, _)) = groups
        .iter()
        .max_by_key(|(summary, nodes)| (nodes.len(), merit(summary)))
    else {
        return Vec::new();
    };
    groups
        .iter()
        .filter_map(|(summary, nodes)| Some((&nodes[..], difference(summary, norm)?)))
        .collect()
}

fn difference(here: &Summary, norm: &Summary) -> Option<Finding> {
    let same_adapters = here
        .ports
        .iter()
        .map(|port| &port.name)
        .eq(norm.ports.iter().map(|port| &port.name));
    let pairs = here.ports.iter().zip(&norm.ports);
    let lost: Vec<_> = pairs
        .filter(|(here, norm)| norm.usable && !here.usable)
        .map(|(here, _)| excerpt(&here.name))
        .collect();
    let hangs = here.counts_on_all && norm.counts_on_all;
    if same_adapters && !lost.is_empty() {
        // A node that is cabled to its other port has as many as the rest, and works.
        let has_fewer = usable(here).count() < usable(norm).count();
        let consequence = if hangs {
            "may hang"
        } else {
            "may get less bandwidth"
        };
        let message = format!(
            "{} cannot be used here, but works on the other nodes, so the step {consequence}",
            list(&lost)
        );
        let owner = if has_fewer { Owner::Node } else { Owner::Site };
        return Some(
            Finding::new(
                Id::NodeDiffers,
                Level::fail_if(hangs && has_fewer),
                owner,
                message,
            )
            .about(Subject::Devices(lost)),
        );
    }
    let contrast = format!(
        "{} here, and {} on the other nodes",
        describe(here),
        describe(norm)
    );
    let is_apart =
        !links(here).is_empty() && !links(norm).is_empty() && links(here).is_disjoint(&links(norm));
    let (level, message) = match is_apart {
        true => (
            Level::fail_if(hangs),
            format!("no link layer in common: {contrast}"),
        ),
        false if rates(here) != rates(norm) => (Level::Warn, contrast),
        false => return None,
    };
    // Other hardware is the site's choice, and no fault of this node.
    let owner = if same_adapters {
        Owner::Node
    } else {
        Owner::Site
    };
    Some(
        Finding::new(Id::NodeDiffers, level, owner, message).about(Subject::devices(
            usable(here).map(|port| excerpt(&port.name)),
        )),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A port is `name/link/rate`, with rate 0 for one that is down.
    fn verdicts(nodes: &[&str]) -> Vec<(String, Level)> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (index, ports) in nodes.iter().enumerate() {
            let ports = ports.split_whitespace().map(|port| {
                let [name, link, gbps] = port.split('/').collect::<Vec<_>>()[..] else {
                    panic!("{port}")
                };
                let gbps = gbps.parse().ok().filter(|gbps| *gbps > 0);
                PortSummary {
                    name: name.into(),
                    link: if link == "ib" {
                        Link::InfiniBand
                    } else {
                        Link::Ethernet
                    },
                    usable: gbps.is_some(),
                    gbps,
                }
            });
            groups
                .entry(Summary {
                    ports: ports.collect(),
                    counts_on_all: true,
                })
                .or_default()
                .push(format!("n{index}"));
        }
        differences([&groups].into_iter())
            .into_iter()
            .map(|(_, finding)| {
                (
                    finding.fix.unwrap().replace("add --exclude=", ""),
                    finding.level,
                )
            })
            .collect()
    }

    #[test]
    fn a_port_that_is_down_on_some_nodes_only_is_a_fail() {
        let (good, bad) = ("a/ib/400 b/ib/400", "a/ib/400 b/ib/0");
        assert_eq!(verdicts(&[good, bad]), [("n1".into(), Level::Fail)]);
        assert_eq!(
            verdicts(&[bad, bad, good, good, good]),
            [("'n[0-1]'".into(), Level::Fail)]
        );
        assert_eq!(verdicts(&[bad, bad]), []);
    }

    #[test]
    fn one_option_excludes_every_odd_group() {
        let good = "a/ib/400 b/ib/400";
        let verdicts = verdicts(&[
            good,
            good,
            "a/ib/400 b/ib/0",
            "a/ib/0 b/ib/400",
            "a/ib/200 b/ib/0",
        ]);
        assert_eq!(verdicts, vec![("'n[2-4]'".to_owned(), Level::Fail); 3]);
    }

    #[test]
    fn a_node_with_a_spare_port_does_not_condemn_the_rest() {
        let (usual, spare) = ("a/ib/400 b/ib/0", "a/ib/400 b/ib/400");
        assert_eq!(
            verdicts(&[usual, usual, spare]),
            [("n2".into(), Level::Warn)]
        );
    }

    #[test]
    fn rates_and_hardware_only_warn_but_link_layers_must_meet() {
        assert_eq!(
            verdicts(&["a/ib/400", "a/ib/100"]),
            [("n1".into(), Level::Warn)]
        );
        assert_eq!(
            verdicts(&["a/ib/400 b/ib/400", "c/ib/400"]),
            [("n1".into(), Level::Warn)]
        );
        assert_eq!(verdicts(&["a/ib/400", ""]), [("n1".into(), Level::Warn)]);
        assert_eq!(verdicts(&["a/ib/400", "c/ib/400"]), []);
        assert_eq!(
            verdicts(&["a/ib/400", "a/eth/100"]),
            [("n1".into(), Level::Fail)]
        );
    }
}
