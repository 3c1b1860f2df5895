//! Who pings whom, and which node is at fault when packets do not pass.
//!
//! Only neighbours in a ring are tested, with the default traffic class and the first full P_Key.

use super::messages::{Passage, Rail, Side};
use super::verbs::Address;
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Finding, Id, Owner, Subject};

/// A node that takes part in the ping.
pub struct Member {
    pub node: String,
    pub rails: Vec<Rail>,
    /// This is empty until the node has sent its results.
    pub results: Vec<[Passage; 2]>,
}

/// The nodes in the order in which they are neighbours. A ping needs at least two.
pub struct Ring(pub Vec<Member>);

/// One end of a path: a member's place in the ring, and the index of one of its rails.
#[derive(Clone, Copy)]
struct End {
    place: usize,
    rail: usize,
}

/// With fewer nodes, nothing tells which end of a path is at fault.
const FEWEST_TO_BLAME_ONE: usize = 3;

impl Ring {
    fn neighbour(&self, place: usize, side: Side) -> usize {
        let size = self.0.len();
        match side {
            Side::Previous => (place + size - 1) % size,
            Side::Next => (place + 1) % size,
        }
    }

    fn rail(&self, end: End) -> &Rail {
        &self.0[end.place].rails[end.rail]
    }

    /// Finds the neighbour's rail that is paired with this one. Ports go by name, since one that is down
    /// shifts the list. Nodes that have no name in common go by their order.
    fn across(&self, end: End, side: Side) -> Option<End> {
        let place = self.neighbour(end.place, side);
        let own = &self.0[end.place].rails;
        let theirs = &self.0[place].rails;
        let namesake = |rail: &Rail| theirs.iter().position(|other| other.port == rail.port);
        if let Some(rail) = namesake(self.rail(end)) {
            return Some(End { place, rail });
        }
        let share_a_name = own.iter().any(|rail| namesake(rail).is_some());
        if share_a_name || end.rail >= theirs.len() {
            return None;
        }
        Some(End {
            place,
            rail: end.rail,
        })
    }

    /// Lists the queue pairs to which the member at `place` must connect, for each of its rails.
    pub fn partners(&self, place: usize) -> Vec<[Option<Address>; 2]> {
        (0..self.0[place].rails.len())
            .map(|rail| Side::BOTH.map(|side| self.partner(End { place, rail }, side)))
            .collect()
    }

    fn partner(&self, end: End, side: Side) -> Option<Address> {
        let other = self.across(end, side)?;
        Some(side.opposite().of(self.rail(other).addresses))
    }

    /// Returns what this end reported for one side.
    fn reported(&self, end: End, side: Side) -> Passage {
        match self.0[end.place].results.get(end.rail) {
            Some(both) => side.of(*both),
            None => Passage::Untried,
        }
    }

    /// Returns the worse of both ends' results. If one end is not heard, the other's says nothing about the fabric.
    fn passage(&self, end: End, side: Side) -> Passage {
        let Some(other) = self.across(end, side) else {
            return Passage::Untried;
        };
        let here = self.reported(end, side);
        let there = self.reported(other, side.opposite());
        if here == Passage::Untried || there == Passage::Untried {
            return Passage::Untried;
        }
        here.max(there)
    }

    /// An end is at fault if it reaches neither neighbour, and each of them reaches its other one.
    fn is_at_fault(&self, end: End) -> bool {
        self.0.len() >= FEWEST_TO_BLAME_ONE
            && self.fails_with_working_neighbour(end, Side::Previous)
            && self.fails_with_working_neighbour(end, Side::Next)
    }

    fn fails_with_working_neighbour(&self, end: End, side: Side) -> bool {
        let Some(neighbour) = self.across(end, side) else {
            return false;
        };
        self.passage(end, side) >= Passage::NoAnswer
            && matches!(self.passage(neighbour, side), Passage::Passes(_))
    }

    fn name(&self, end: End) -> String {
        let node = excerpt(&self.0[end.place].node);
        let port = excerpt(&self.rail(end).port);
        format!("{node} ({port})")
    }

    fn name_across(&self, end: End, side: Side) -> String {
        match self.across(end, side) {
            Some(other) => self.name(other),
            None => excerpt(&self.0[self.neighbour(end.place, side)].node),
        }
    }

    /// Judges the paths of the member at `place`.
    pub fn findings(&self, place: usize) -> Vec<Finding> {
        let mut findings: Vec<Finding> = Vec::new();
        let mut working_ports = Vec::new();
        let mut size = u32::MAX;
        for (rail, Rail { port, .. }) in self.0[place].rails.iter().enumerate() {
            let end = End { place, rail };
            let passages = Side::BOTH.map(|side| self.passage(end, side));
            if let [Passage::Passes(previous), Passage::Passes(next)] = passages {
                working_ports.push(excerpt(port));
                size = size.min(previous).min(next);
                continue;
            }
            let Some(trouble) = self.trouble(end, passages) else {
                continue;
            };
            if !findings
                .iter()
                .any(|known| known.subject == trouble.subject)
            {
                findings.push(trouble);
            }
        }
        if !working_ports.is_empty() {
            let message = format!(
                "RDMA packets of {size} bytes pass to and from the neighbouring nodes, on {}",
                list(working_ports)
            );
            findings.push(Finding::ok(Id::RdmaUnreachable, message));
        }
        findings
    }

    /// Returns `None` if the fault is a neighbour's, since that neighbour tells it.
    fn trouble(&self, end: End, passages: [Passage; 2]) -> Option<Finding> {
        if self.is_at_fault(end) {
            return Some(self.blame(end, passages));
        }
        let neighbour_is_at_fault = |side| {
            self.across(end, side)
                .is_some_and(|other| self.is_at_fault(other))
        };
        let worst_side = [Side::Next, Side::Previous]
            .into_iter()
            .filter(|side| !neighbour_is_at_fault(*side))
            .max_by_key(|side| side.of(passages))?;
        let mut ends = [self.name(end), self.name_across(end, worst_side)];
        ends.sort();
        let between = ends.join(" and ");
        match worst_side.of(passages) {
            Passage::Passes(_) => None,
            Passage::Untried => {
                let message = format!("the path between {between} could not be tested");
                Some(Finding::unknown(Id::RdmaUnreachable, message))
            }
            passage => {
                let fix = "admins: check both links and the switches between them; a ping on three or more nodes can tell which end is at fault";
                Some(unreachable(passage, &between, Owner::Site).fix(fix))
            }
        }
    }

    fn blame(&self, end: End, [previous, next]: [Passage; 2]) -> Finding {
        let between = format!(
            "{} and its neighbours {} and {}",
            self.name(end),
            self.name_across(end, Side::Previous),
            self.name_across(end, Side::Next)
        );
        let fix = format!(
            "add --exclude={} (admins: check this node's link and its switch port)",
            excerpt(&self.0[end.place].node)
        );
        unreachable(previous.max(next), &between, Owner::Node).fix(fix)
    }
}

fn unreachable(passage: Passage, between: &str, owner: Owner) -> Finding {
    let about = |kind: &str| Subject::aspect(&format!("{kind} {}", owner.name()));
    if let Passage::TooLarge(size) = passage {
        let message = format!("RDMA packets of {size} bytes get no answer between {between}");
        let cause =
            "small packets pass, so the MTU of a switch port or an interface is probably too small";
        return Finding::fail(Id::RdmaUnreachable, owner, message)
            .cause(cause)
            .about(about("size"));
    }
    let message = format!("RDMA packets get no answer between {between}");
    let cause = "small packets do not pass either, although the ports are active; a filter, a VLAN or a route may be wrong";
    Finding::fail(Id::RdmaUnreachable, owner, message)
        .cause(cause)
        .about(about("any"))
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
        let across = |rail, side| {
            let other = ring.across(End { place: 0, rail }, side)?;
            Some((other.place, other.rail))
        };
        assert_eq!(
            [0, 1, 2].map(|rail| across(rail, Side::Next)),
            [Some((1, 0)), None, Some((1, 1))]
        );
        assert_eq!(
            [0, 1, 2].map(|rail| across(rail, Side::Previous)),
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
