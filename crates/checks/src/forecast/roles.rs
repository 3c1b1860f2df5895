//! Not every RDMA device is the fabric. This tells what each port is for.

use crate::probe::rdma::{Link, Port, State};
use std::collections::BTreeMap;

/// The ConnectX-7 functions that manage the NVSwitches of an HGX B200 or B300.
const SWITCH_MANAGERS: [&str; 2] = ["MT_0000001121", "NVD0000000079"];
/// Their RDMA drivers load by themselves, for any Ethernet card.
const ONBOARD_PROVIDERS: [&str; 5] = ["irdma", "bnxt_re", "qedr", "cxgb4", "hns"];
/// In Gb/s. Fabrics of those cards start here, and Mellanox's above an office network's rate.
const ONBOARD_FABRIC_RATE: f64 = 100.0;
const OFFICE_RATE: f64 = 25.0;
/// Fewer ports than this without a link may be the spare ones of two cards.
const TOO_MANY_TO_BE_SPARE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Fabric,
    /// For storage or the front end, beside the fabric.
    Side,
    /// An ordinary network card that happens to have an RDMA function.
    Ordinary,
    Uncabled,
    /// It leads to no other node.
    Management,
}

pub struct Ports<'a>(Vec<(&'a Port, Role)>);

impl<'a> Ports<'a> {
    pub fn new(ports: &'a [Port]) -> Self {
        let mut roles: Vec<_> = ports
            .iter()
            .map(|port| (port, own_role(port, ports)))
            .collect();
        let candidates: Vec<_> = roles
            .iter()
            .filter(|(_, role)| *role == Role::Fabric)
            .map(|(port, _)| *port)
            .collect();
        let fabric = fabric_among(&candidates);
        for (port, role) in &mut roles {
            if *role == Role::Fabric && !fabric.contains(port) {
                *role = Role::Side;
            }
        }
        Self(roles)
    }

    pub fn all(&self) -> impl Iterator<Item = &'a Port> {
        self.0.iter().map(|(port, _)| *port)
    }

    pub fn role(&self, port: &Port) -> Role {
        self.0
            .iter()
            .find(|(known, _)| std::ptr::eq(*known, port))
            .map_or(Role::Ordinary, |(_, role)| *role)
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &'a Port> {
        self.0
            .iter()
            .filter(move |(_, own)| *own == role)
            .map(|(port, _)| *port)
    }

    /// Whether so many of `ports` are dead that the live ones cannot be what the node was built around.
    pub fn are_mostly_dead(ports: &[&Port]) -> bool {
        let (live, stuck) = (count(ports, State::Active), count(ports, State::Stuck));
        stuck > live || Self::outnumber(ports.len() - live, live)
    }

    fn outnumber(dead: usize, live: usize) -> bool {
        dead >= TOO_MANY_TO_BE_SPARE && dead > 2 * live
    }
}

fn count(ports: &[&Port], state: State) -> usize {
    ports.iter().filter(|port| port.state == state).count()
}

fn own_role(port: &Port, all: &[Port]) -> Role {
    let is_alike = |other: &&Port| {
        (other.link, other.provider, &other.page) == (port.link, port.provider, &port.page)
    };
    let alike: Vec<_> = all.iter().filter(is_alike).collect();
    // Nobody fits so many InfiniBand ports and then cables none.
    let is_unplugged_fabric = port.link == Link::InfiniBand
        && alike.len() >= TOO_MANY_TO_BE_SPARE
        && count(&alike, State::Active) == 0;
    if port
        .page
        .as_deref()
        .is_some_and(|page| SWITCH_MANAGERS.contains(&page))
    {
        Role::Management
    } else if is_ordinary(port, &alike) {
        Role::Ordinary
    } else if port.state == State::Unused && !is_unplugged_fabric {
        Role::Uncabled
    } else {
        Role::Fabric
    }
}

/// Judged by the fastest of the cards that are `alike`, since this one may be down or degraded.
fn is_ordinary(port: &Port, alike: &[&Port]) -> bool {
    let is_onboard = port
        .provider
        .is_some_and(|provider| ONBOARD_PROVIDERS.contains(&provider));
    let best = alike.iter().filter_map(|port| port.gbps()).reduce(f64::max);
    let last_known = port
        .rate
        .clone()
        .ok()
        .flatten()
        .filter(|_| alike.len() >= TOO_MANY_TO_BE_SPARE);
    port.link == Link::Ethernet
        && (port.is_iwarp
            || port.provider == Some("mana")
            || is_onboard
                && best
                    .or(last_known)
                    .is_none_or(|gbps| gbps < ONBOARD_FABRIC_RATE)
            || port.is_mellanox() && best.is_some_and(|gbps| gbps <= OFFICE_RATE))
}

fn fabric_among<'a>(candidates: &[&'a Port]) -> Vec<&'a Port> {
    let mut by_link = BTreeMap::<_, Vec<_>>::new();
    candidates
        .iter()
        .for_each(|port| by_link.entry(port.link).or_default().push(*port));
    let live = count(candidates, State::Active);
    // Storage and front ends are on Ethernet, so a live port of any other kind is the fabric.
    let only_ethernet_lives = candidates
        .iter()
        .all(|port| !port.is_active() || port.link == Link::Ethernet);
    let merit = |(link, ports): &(Link, Vec<&Port>)| {
        let (own_live, stuck) = (count(ports, State::Active), count(ports, State::Stuck));
        // A port that is stuck is cabled, and so is no spare.
        let is_cabled = stuck > 0 && stuck >= live;
        let is_dead_fabric =
            only_ethernet_lives && (is_cabled || Ports::outnumber(ports.len() - own_live, live));
        let weight = if *link == Link::Ethernet {
            own_live
        } else {
            2 * own_live
        };
        (is_dead_fabric, weight, *link != Link::Ethernet, ports.len())
    };
    let ports = by_link
        .into_iter()
        .max_by_key(merit)
        .map(|(_, ports)| ports)
        .unwrap_or_default();
    without_storage_cards(ports)
}

/// Cards of another model, which are fewer and no faster, serve storage.
fn without_storage_cards(mut ports: Vec<&Port>) -> Vec<&Port> {
    let mut by_board = BTreeMap::<_, (usize, f64)>::new();
    for port in ports.iter().filter(|port| port.page.is_some()) {
        let (number, best) = by_board.entry(port.page.clone()).or_default();
        (*number, *best) = (*number + 1, best.max(port.gbps().unwrap_or(0.0)));
    }
    let Some(&(most, rate)) = by_board.values().max_by_key(|(number, _)| *number) else {
        return ports;
    };
    ports.retain(|port| {
        by_board
            .get(&port.page)
            .is_none_or(|(number, best)| *number == most || *best >= rate)
    });
    ports
}
