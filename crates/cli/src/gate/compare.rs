//! Names the nodes whose fabric differs from the rest's.

use checks::forecast::summary::{PortSummary, Summary};
use checks::probe::rdma::Link;
use protocol::finding::text::{count, excerpt, list};
use protocol::finding::{Finding, Id, Level, Owner, Subject};
use protocol::report::hostlist;
use std::collections::{BTreeMap, BTreeSet};
use step::start::{Difference, Fabrics};

/// The nodes of one component of the step, by their fabric.
type Groups = BTreeMap<Summary, Vec<String>>;

/// The groups of each component. The components of a heterogeneous step may differ on purpose.
#[derive(Default)]
pub struct FabricGroups(BTreeMap<u32, Groups>);

impl Fabrics for FabricGroups {
    fn add(&mut self, component: u32, node: &str, fabric: &str) {
        let Ok(summary) = serde_json::from_str(fabric) else {
            return;
        };
        let groups = self.0.entry(component).or_default();
        groups.entry(summary).or_default().push(node.into());
    }

    fn take_differences(&mut self) -> Vec<Difference> {
        differences(std::mem::take(&mut self.0).values())
    }
}

fn differences<'a>(components: impl Iterator<Item = &'a Groups>) -> Vec<Difference> {
    let mut odd: Vec<Difference> = components.flat_map(odd_groups).collect();
    for level in [Level::Warn, Level::Fail] {
        let fix = fix_for(&odd, level);
        for difference in &mut odd {
            if difference.finding.level == level {
                difference.finding.fix = Some(fix.clone());
            }
        }
    }
    odd
}

/// One option must be enough to get rid of all nodes that are at least as bad as `level`.
fn fix_for(odd: &[Difference], level: Level) -> String {
    let as_bad = odd.iter().filter(|group| group.finding.level >= level);
    let nodes = as_bad.flat_map(|group| &group.nodes);
    let exclude = hostlist::compress(nodes.map(String::as_str));
    // A shell would take the brackets for a pattern.
    let quote = if exclude.contains('[') { "'" } else { "" };
    format!("add --exclude={quote}{exclude}{quote}")
}

fn odd_groups(groups: &Groups) -> Vec<Difference> {
    let Some(norm) = norm_of(groups) else {
        return Vec::new();
    };
    let mut odd = Vec::new();
    for (summary, nodes) in groups {
        if let Some(finding) = lost_ports(summary, norm).or_else(|| other_ports(summary, norm)) {
            let nodes = nodes.clone();
            odd.push(Difference { nodes, finding });
        }
    }
    odd
}

/// The most common fabric is the norm. Of two equally common ones, it is the better.
fn norm_of(groups: &Groups) -> Option<&Summary> {
    let (norm, _) = groups.iter().max_by_key(|(summary, nodes)| {
        let rates = usable(summary).filter_map(|port| port.gbps);
        let total_rate: u64 = rates.map(u64::from).sum();
        (nodes.len(), usable(summary).count(), total_rate)
    })?;
    Some(norm)
}

/// Finds the ports that these nodes have like the rest, but cannot use.
fn lost_ports(here: &Summary, norm: &Summary) -> Option<Finding> {
    if !has_same_adapters(here, norm) {
        return None;
    }
    let mut lost = Vec::new();
    for (own, usual) in here.ports.iter().zip(&norm.ports) {
        if usual.usable && !own.usable {
            lost.push(excerpt(&own.name));
        }
    }
    if lost.is_empty() {
        return None;
    }
    let hangs = here.counts_on_all && norm.counts_on_all;
    let consequence = if hangs {
        "may hang"
    } else {
        "may get less bandwidth"
    };
    let message = format!(
        "{} cannot be used here, but works on the other nodes, so the step {consequence}",
        list(&lost)
    );
    // A node that is cabled to its other port has as many as the rest, and works.
    let has_fewer = usable(here).count() < usable(norm).count();
    let owner = if has_fewer { Owner::Node } else { Owner::Site };
    let level = Level::fail_if(hangs && has_fewer);
    Some(Finding::new(Id::NodeDiffers, level, owner, message).about(Subject::Devices(lost)))
}

/// Finds ports of another link layer, rate or number than the rest have.
fn other_ports(here: &Summary, norm: &Summary) -> Option<Finding> {
    if rates(here) == rates(norm) {
        return None;
    }
    let mut level = Level::Warn;
    let mut message = format!(
        "{} here, and {} on the other nodes",
        describe(here),
        describe(norm)
    );
    let own_links = links(here);
    let usual_links = links(norm);
    if !own_links.is_empty() && !usual_links.is_empty() && own_links.is_disjoint(&usual_links) {
        level = Level::fail_if(here.counts_on_all && norm.counts_on_all);
        message = format!("no link layer in common: {message}");
    }
    // Other hardware is the site's choice, and no fault of this node.
    let owner = if has_same_adapters(here, norm) {
        Owner::Node
    } else {
        Owner::Site
    };
    let ports = Subject::devices(usable(here).map(|port| excerpt(&port.name)));
    Some(Finding::new(Id::NodeDiffers, level, owner, message).about(ports))
}

fn has_same_adapters(here: &Summary, norm: &Summary) -> bool {
    let own_names = here.ports.iter().map(|port| &port.name);
    own_names.eq(norm.ports.iter().map(|port| &port.name))
}

fn usable(summary: &Summary) -> impl Iterator<Item = &PortSummary> {
    summary.ports.iter().filter(|port| port.usable)
}

fn links(summary: &Summary) -> BTreeSet<Link> {
    usable(summary).map(|port| port.link).collect()
}

/// Returns the link layer and the rate of each usable port, sorted.
fn rates(summary: &Summary) -> Vec<(Link, Option<u32>)> {
    let mut rates: Vec<_> = usable(summary).map(|port| (port.link, port.gbps)).collect();
    rates.sort();
    rates
}

fn describe(summary: &Summary) -> String {
    let mut kinds = Vec::new();
    for alike in rates(summary).chunk_by(PartialEq::eq) {
        let (link, gbps) = alike[0];
        let ports = count(alike.len(), &format!("{link} port"));
        match gbps {
            Some(gbps) => kinds.push(format!("{ports} at {gbps} Gb/s")),
            None => kinds.push(ports),
        }
    }
    if kinds.is_empty() {
        return "no usable port".into();
    }
    list(kinds)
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
            .map(|Difference { finding, .. }| {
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
