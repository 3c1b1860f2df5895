//! Who pings whom, and which node is at fault when packets do not pass.

use super::messages::{NEXT, PREVIOUS, Passage, Rail};
use super::verbs::Address;
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Finding, Id, Owner, Subject};

pub struct Member {
    pub node: String,
    pub rails: Vec<Rail>,
    /// Empty until it has sent them.
    pub results: Vec<[Passage; 2]>,
}

/// At least two nodes.
pub struct Ring(pub Vec<Member>);

fn opposite(side: usize) -> usize {
    1 - side
}

impl Ring {
    fn neighbour(&self, place: usize, side: usize) -> usize {
        (place + if side == NEXT { 1 } else { self.0.len() - 1 }) % self.0.len()
    }

    /// The neighbour's place, and its rail that is paired with this one. Ports go by name, since one that is down
    /// shifts the list. Nodes that have no name in common go by their order.
    fn across(&self, place: usize, rail: usize, side: usize) -> Option<(usize, usize)> {
        let neighbour = self.neighbour(place, side);
        let (own, theirs) = (&self.0[place].rails, &self.0[neighbour].rails);
        let namesake = |rail: &Rail| theirs.iter().position(|other| other.port == rail.port);
        let go_by_order = || rail < theirs.len() && own.iter().all(|rail| namesake(rail).is_none());
        Some((
            neighbour,
            namesake(&own[rail]).or_else(|| go_by_order().then_some(rail))?,
        ))
    }

    pub fn partners(&self, place: usize) -> Vec<[Option<Address>; 2]> {
        let partner = |rail, side| {
            self.across(place, rail, side)
                .map(|(place, rail)| self.0[place].rails[rail].addresses[opposite(side)])
        };
        (0..self.0[place].rails.len())
            .map(|rail| [partner(rail, PREVIOUS), partner(rail, NEXT)])
            .collect()
    }

    /// The worse of both ends' results. If one end is not heard, the other's says nothing about the fabric.
    fn passage(&self, place: usize, rail: usize, side: usize) -> Passage {
        let result = |(place, rail): (usize, usize), side: usize| {
            self.0[place].results.get(rail).map(|both| both[side])
        };
        let there = self
            .across(place, rail, side)
            .and_then(|across| result(across, opposite(side)));
        match (result((place, rail), side), there) {
            (Some(here), Some(there)) if here != Passage::Untried && there != Passage::Untried => {
                here.max(there)
            }
            _ => Passage::Untried,
        }
    }

    /// It reaches neither neighbour, and each of them reaches its other one.
    fn is_at_fault(&self, place: usize, rail: usize) -> bool {
        let is_cut_off = |side| {
            let onwards = self
                .across(place, rail, side)
                .map(|(place, rail)| self.passage(place, rail, side));
            self.passage(place, rail, side) >= Passage::NoAnswer
                && matches!(onwards, Some(Passage::Passes(_)))
        };
        self.0.len() >= 3 && is_cut_off(PREVIOUS) && is_cut_off(NEXT)
    }

    fn end(&self, place: usize, rail: usize) -> String {
        let member = &self.0[place];
        format!(
            "{} ({})",
            excerpt(&member.node),
            excerpt(&member.rails[rail].port)
        )
    }

    pub fn findings(&self, place: usize) -> Vec<Finding> {
        let (mut findings, mut passed, mut size) = (Vec::<Finding>::new(), Vec::new(), u32::MAX);
        for (rail, Rail { port, .. }) in self.0[place].rails.iter().enumerate() {
            match [PREVIOUS, NEXT].map(|side| self.passage(place, rail, side)) {
                [Passage::Passes(one), Passage::Passes(other)] => {
                    passed.push(excerpt(port));
                    size = size.min(one).min(other);
                }
                passages => {
                    let new = |finding: &Finding| {
                        !findings
                            .iter()
                            .any(|known| known.subject == finding.subject)
                    };
                    let trouble = self.trouble(place, rail, passages).filter(new);
                    findings.extend(trouble);
                }
            }
        }
        if !passed.is_empty() {
            let message = format!(
                "RDMA packets of {size} bytes pass to and from the neighbouring nodes, on {}",
                list(passed)
            );
            findings.push(Finding::ok(Id::RdmaUnreachable, message));
        }
        findings
    }

    /// Nothing if it is a neighbour's fault, which that neighbour tells.
    fn trouble(&self, place: usize, rail: usize, passages: [Passage; 2]) -> Option<Finding> {
        let end = |side| match self.across(place, rail, side) {
            Some((place, rail)) => self.end(place, rail),
            None => excerpt(&self.0[self.neighbour(place, side)].node),
        };
        if self.is_at_fault(place, rail) {
            let between = format!(
                "{} and its neighbours {} and {}",
                self.end(place, rail),
                end(PREVIOUS),
                end(NEXT)
            );
            let finding = unreachable(
                passages[PREVIOUS].max(passages[NEXT]),
                &between,
                Owner::Node,
            );
            return Some(finding.fix(format!(
                "add --exclude={} (admins: check this node's link and its switch port)",
                excerpt(&self.0[place].node)
            )));
        }
        let is_open = |side: &usize| {
            !self
                .across(place, rail, *side)
                .is_some_and(|(place, rail)| self.is_at_fault(place, rail))
        };
        let side = [NEXT, PREVIOUS]
            .into_iter()
            .filter(is_open)
            .max_by_key(|side| passages[*side])?;
        let mut ends = [self.end(place, rail), end(side)];
        ends.sort();
        match passages[side] {
            Passage::Passes(_) => None,
            Passage::Untried => Some(Finding::unknown(Id::RdmaUnreachable, format!("the path between {} and {} could not be tested", ends[0], ends[1]))),
            passage => Some(
                unreachable(passage, &ends.join(" and "), Owner::Site)
                    .fix("admins: check both links and the switches between them; a ping on three or more nodes can tell which end is at fault"),
            ),
        }
    }
}

fn unreachable(passage: Passage, between: &str, owner: Owner) -> Finding {
    let (kind, message, cause) = match passage {
        Passage::TooLarge(size) => (
            "size",
            format!("RDMA packets of {size} bytes get no answer between {between}"),
            "small packets pass, so the MTU of a switch port or an interface is probably too small",
        ),
        _ => (
            "any",
            format!("RDMA packets get no answer between {between}"),
            "small packets do not pass either, although the ports are active; a filter, a VLAN or a route may be wrong",
        ),
    };
    Finding::fail(Id::RdmaUnreachable, owner, message)
        .cause(cause)
        .about(Subject::aspect(&format!("{kind} {}", owner.name())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use protocol::finding::Level;

    /// Each node's owner of a FAIL, if `passage(from, to)` is what a write between those two gives.
    fn owners(nodes: usize, passage: impl Fn(usize, usize) -> Passage) -> Vec<Option<Owner>> {
        let member = |place: usize| Member {
            node: format!("n{place}"),
            rails: vec![Rail {
                port: "mlx5_0:1".into(),
                addresses: Default::default(),
            }],
            results: vec![[
                passage(place, (place + nodes - 1) % nodes),
                passage(place, (place + 1) % nodes),
            ]],
        };
        let ring = Ring((0..nodes).map(member).collect());
        (0..nodes)
            .map(|place| {
                ring.findings(place)
                    .iter()
                    .find(|finding| finding.level == Level::Fail)
                    .map(|finding| finding.owner)
            })
            .collect()
    }

    #[test]
    fn a_port_that_is_missing_does_not_shift_the_pairs() {
        let member = |ports: &[&str]| {
            let rails = ports.iter().map(|port| Rail {
                port: port.to_string(),
                addresses: Default::default(),
            });
            Member {
                node: "n".into(),
                rails: rails.collect(),
                results: Vec::new(),
            }
        };
        let ring = Ring(vec![
            member(&["a", "b", "c"]),
            member(&["a", "c"]),
            member(&["x", "y"]),
        ]);
        assert_eq!(
            [0, 1, 2].map(|rail| ring.across(0, rail, NEXT)),
            [Some((1, 0)), None, Some((1, 1))]
        );
        assert_eq!(
            [0, 1, 2].map(|rail| ring.across(0, rail, PREVIOUS)),
            [Some((2, 0)), Some((2, 1)), None]
        );
    }

    #[test]
    fn a_node_is_blamed_only_if_its_neighbours_are_shown_to_work() {
        const PASSES: Passage = Passage::Passes(4096);
        let (node, site) = (Some(Owner::Node), Some(Owner::Site));
        let dead = |bad: &'static [usize]| {
            move |from, to| {
                if bad.contains(&from) || bad.contains(&to) {
                    Passage::NoAnswer
                } else {
                    PASSES
                }
            }
        };
        assert_eq!(owners(3, dead(&[])), [None; 3]);
        assert_eq!(owners(2, dead(&[1])), [site; 2]);
        assert_eq!(owners(3, dead(&[1])), [None, node, None]);
        assert_eq!(owners(3, dead(&[0, 1, 2])), [site; 3]);
        assert_eq!(
            owners(6, dead(&[1, 3])),
            [site, site, site, site, site, None]
        );
        assert_eq!(
            owners(3, |_, to| if to == 2 {
                Passage::TooLarge(4096)
            } else {
                PASSES
            }),
            [None, None, node]
        );
        assert_eq!(
            owners(3, |from, to| if from == 2 {
                Passage::Untried
            } else {
                dead(&[2])(from, to)
            }),
            [None; 3]
        );
    }
}
