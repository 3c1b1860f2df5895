//! Not every RDMA device is the fabric. This tells what each port is for.

use crate::probe::rdma::{Link, Port, State};
use std::collections::BTreeMap;

/// The ConnectX-7 functions that manage the NVSwitches of an HGX B200 or B300.
const SWITCH_MANAGERS: [&str; 2] = ["MT_0000001121", "NVD0000000079"];
/// Their RDMA drivers load by themselves, for any Ethernet card.
const ONBOARD_PROVIDERS: [&str; 5] = ["irdma", "bnxt_re", "qedr", "cxgb4", "hns"];
/// A fabric of those cards runs at this many Gb/s or more.
const ONBOARD_FABRIC_RATE: f64 = 100.0;
/// A fabric of Mellanox's cards runs above an office network's rate, in Gb/s.
const OFFICE_RATE: f64 = 25.0;
/// Fewer ports than this without a link may be the spare ones of two cards.
const TOO_MANY_TO_BE_SPARE: usize = 4;

/// What a port is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Fabric,
    /// The port serves storage or the front end, beside the fabric.
    Side,
    /// The port is on an ordinary network card that happens to have an RDMA function.
    Ordinary,
    Uncabled,
    /// The port leads to no other node.
    Management,
}

/// A node's ports, each with its role.
pub struct Ports<'a>(Vec<(&'a Port, Role)>);

impl<'a> Ports<'a> {
    pub fn new(ports: &'a [Port]) -> Self {
        let mut roles = Vec::new();
        let mut candidates = Vec::new();
        for port in ports {
            let role = own_role(port, ports);
            if role == Role::Fabric {
                candidates.push(port);
            }
            roles.push((port, role));
        }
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

    /// Tells whether so many of `ports` are dead that the live ones cannot be what the node was
    /// built around.
    pub fn are_mostly_dead(ports: &[&Port]) -> bool {
        let live = count(ports, State::Active);
        let stuck = count(ports, State::Stuck);
        stuck > live || Self::outnumber(ports.len() - live, live)
    }

    fn outnumber(dead: usize, live: usize) -> bool {
        dead >= TOO_MANY_TO_BE_SPARE && dead > 2 * live
    }
}

fn count(ports: &[&Port], state: State) -> usize {
    ports.iter().filter(|port| port.state == state).count()
}

/// The role that a port has by its card alone. `Role::Fabric` is only a candidate here.
fn own_role(port: &Port, all: &[Port]) -> Role {
    if let Some(model) = port.page.as_deref()
        && SWITCH_MANAGERS.contains(&model)
    {
        return Role::Management;
    }
    let is_alike = |other: &&Port| {
        other.link == port.link && other.provider == port.provider && other.page == port.page
    };
    let alike: Vec<_> = all.iter().filter(is_alike).collect();
    if is_ordinary(port, &alike) {
        return Role::Ordinary;
    }
    // Nobody fits so many InfiniBand ports and then cables none.
    let is_unplugged_fabric = port.link == Link::InfiniBand
        && alike.len() >= TOO_MANY_TO_BE_SPARE
        && count(&alike, State::Active) == 0;
    if port.state == State::Unused && !is_unplugged_fabric {
        return Role::Uncabled;
    }
    Role::Fabric
}

/// A port is judged by the fastest of the cards that are `alike`, since it may itself be down or
/// degraded.
fn is_ordinary(port: &Port, alike: &[&Port]) -> bool {
    if port.link != Link::Ethernet {
        return false;
    }
    if port.is_iwarp || port.provider == Some("mana") {
        return true;
    }
    let best = alike.iter().filter_map(|port| port.gbps()).reduce(f64::max);
    if port.is_mellanox() && best.is_some_and(|gbps| gbps <= OFFICE_RATE) {
        return true;
    }
    let is_onboard = port
        .provider
        .is_some_and(|provider| ONBOARD_PROVIDERS.contains(&provider));
    let rate = best.or_else(|| last_known_rate(port, alike));
    is_onboard && rate.is_none_or(|gbps| gbps < ONBOARD_FABRIC_RATE)
}

/// The rate of a port that is down counts only if there are too many such ports to be spare.
fn last_known_rate(port: &Port, alike: &[&Port]) -> Option<f64> {
    if alike.len() < TOO_MANY_TO_BE_SPARE {
        return None;
    }
    *port.rate.as_ref().ok()?
}

/// How likely the ports of one link layer are to be the fabric. An earlier field outweighs all
/// later ones.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    is_dead_fabric: bool,
    /// A live port counts twice unless it is Ethernet.
    live_weight: usize,
    is_not_ethernet: bool,
    ports: usize,
}

fn merit(link: Link, ports: &[&Port], candidates: &[&Port]) -> Merit {
    let all_live = count(candidates, State::Active);
    let own_live = count(ports, State::Active);
    let stuck = count(ports, State::Stuck);
    // Storage and front ends are on Ethernet, so a live port of any other kind is the fabric.
    let only_ethernet_lives = candidates
        .iter()
        .all(|port| !port.is_active() || port.link == Link::Ethernet);
    // A port that is stuck is cabled, and so is no spare.
    let is_cabled = stuck > 0 && stuck >= all_live;
    let is_too_many = Ports::outnumber(ports.len() - own_live, all_live);
    let is_not_ethernet = link != Link::Ethernet;
    Merit {
        is_dead_fabric: only_ethernet_lives && (is_cabled || is_too_many),
        live_weight: if is_not_ethernet {
            2 * own_live
        } else {
            own_live
        },
        is_not_ethernet,
        ports: ports.len(),
    }
}

fn fabric_among<'a>(candidates: &[&'a Port]) -> Vec<&'a Port> {
    let mut by_link = BTreeMap::<_, Vec<_>>::new();
    for port in candidates {
        by_link.entry(port.link).or_default().push(*port);
    }
    let best = by_link
        .into_iter()
        .max_by_key(|(link, ports)| merit(*link, ports, candidates));
    match best {
        Some((_, ports)) => without_storage_cards(ports),
        None => Vec::new(),
    }
}

/// The ports on one model of card.
#[derive(Default)]
struct Model {
    ports: usize,
    best_rate: f64,
}

/// Cards of another model, which are fewer and slower, serve storage.
fn without_storage_cards(mut ports: Vec<&Port>) -> Vec<&Port> {
    let mut models = BTreeMap::<String, Model>::new();
    for port in &ports {
        if let Some(name) = &port.page {
            let model = models.entry(name.clone()).or_default();
            model.ports += 1;
            model.best_rate = model.best_rate.max(port.gbps().unwrap_or(0.0));
        }
    }
    let Some(commonest) = models.values().max_by_key(|model| model.ports) else {
        return ports;
    };
    ports.retain(|port| {
        let Some(name) = &port.page else {
            return true;
        };
        let model = &models[name];
        model.ports == commonest.ports || model.best_rate >= commonest.best_rate
    });
    ports
}
