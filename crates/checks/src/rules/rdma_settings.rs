//! The ports and GIDs that NCCL's and UCX's settings select can be used, and used together.

use super::case::{Concern, Concerning, Fault, Net};
use super::ports::{blame, by_link};
use super::settings::{about, may_be_overridden};
use crate::forecast::{Layer, Role, Route, nccl, ucx};
use crate::probe::rdma::{Link, Port};
use crate::workload::Evidence;
use crate::workload::settings::Settings;
use protocol::finding::text::list;
use protocol::finding::{Audience, Finding, Id, Level, Owner, Subject};

/// The settings with which a library chooses its ports and GIDs.
struct Selectors<'a> {
    all: &'a Settings,
    ports_variable: &'static str,
    gid_variable: &'static str,
    /// For each item of `ports_variable`, these are the ports that it names.
    named_ports: Vec<Vec<&'a Port>>,
}

impl<'a> Selectors<'a> {
    fn of(net: &Net<'a>, layer: Layer) -> Option<Self> {
        match layer {
            Layer::Nccl => Some(Self {
                all: &net.network.nccl,
                ports_variable: "NCCL_IB_HCA",
                gid_variable: "NCCL_IB_GID_INDEX",
                named_ports: nccl::named_ports(net.network),
            }),
            Layer::Ucx => Some(Self {
                all: &net.network.ucx.settings,
                ports_variable: "UCX_NET_DEVICES",
                gid_variable: "UCX_IB_GID_INDEX",
                named_ports: ucx::named_ports(net.network),
            }),
            _ => None,
        }
    }
}

pub fn check(net: &Net) -> Vec<Fault> {
    let mut faults = Vec::new();
    for route in &net.forecast.routes {
        if route.forgoes_rdma() {
            continue;
        }
        let Some(selectors) = Selectors::of(net, route.layer) else {
            continue;
        };
        faults.extend(named_but_unusable(net, route, &selectors));
        faults.extend(mixed(net, route));
        faults.extend(empty_gid(net, route, &selectors));
    }
    faults
}

fn named_but_unusable(net: &Net, route: &Route, selectors: &Selectors) -> Option<Fault> {
    let setting = selectors.all.get(selectors.ports_variable)?;
    let mut broken: Vec<&Port> = Vec::new();
    for ports in &selectors.named_ports {
        if !ports.iter().any(|port| port.usable()) {
            broken.extend(ports);
        }
    }
    let others_work = !route.takes().is_empty() || net.network.fabric.hidden_ports > 0;
    if others_work {
        // A list may be written for the best-equipped nodes.
        broken.retain(|port| net.forecast.ports.role(port) == Role::Fabric);
    }
    if broken.is_empty() {
        return None;
    }
    let message = format!("{setting} names {}, which cannot be used", list(&broken));
    let mut finding = blame(net, message, &broken);
    // NCCL passes over such a port. Where other nodes have it, the comparison of nodes refuses.
    finding.level = Level::fail_if(route.layer == Layer::Ucx || !others_work);
    let fault = finding.concerning(Concern::Steering(route.stack));
    Some(fault.doubtful_if(may_be_overridden(setting, selectors.all)))
}

/// Reports that NCCL may choose ports of more than one link layer.
fn mixed(net: &Net, route: &Route) -> Option<Fault> {
    if route.layer != Layer::Nccl || !net.may_take(route) {
        return None;
    }
    let mut candidates = route.selected.clone();
    candidates.retain(|port| port.usable() && nccl::can_drive(port));
    let links = by_link(candidates.iter().copied());
    if links.len() <= 1 {
        return None;
    }
    let (best_link, best) = links
        .iter()
        .max_by_key(|(link, ports)| (ports.len(), **link == Link::InfiniBand))?;
    let has_rival = candidates
        .iter()
        .any(|other| other.link != *best_link && is_a_rival(other, best));
    let audience = if has_rival {
        Audience::ByLevel
    } else {
        Audience::ReportOnly
    };
    let owner = if route.stands_for_the_job() {
        Owner::Job
    } else {
        Owner::Site
    };

    let names: Vec<_> = best.iter().map(ToString::to_string).collect();
    let kinds: Vec<_> = links.keys().map(ToString::to_string).collect();
    let message = format!(
        "NCCL may use both {} ports, which cannot connect to each other",
        kinds.join(" and ")
    );
    let finding = Finding::warn(Id::RdmaMixed, owner, message)
        .fix(format!("set NCCL_IB_HCA=={}", names.join(",")))
        .about(Subject::Setting("NCCL_IB_HCA".into()))
        .audience(audience);
    Some(finding.concerning(Concern::Steering(route.stack)))
}

/// For each GPU, NCCL takes the fastest of the nearest ports. It also joins the ports of one card.
fn is_a_rival(other: &Port, best: &[&Port]) -> bool {
    best.iter().any(|port| {
        let may_share_a_card = other.page.is_some() && other.page == port.page;
        other.gbps() >= port.gbps() || may_share_a_card
    })
}

fn empty_gid(net: &Net, route: &Route, selectors: &Selectors) -> Option<Fault> {
    let name = selectors.gid_variable;
    let setting = selectors.all.get(name)?;
    let index = selectors.all.gid_index(name)?;
    let ports = route.takes();
    let empty: Vec<_> = ports
        .iter()
        .filter(|port| port.gids.get(&index) == Some(&Ok(false)))
        .collect();
    let is_rdma_meant = !route.counts_on.is_empty()
        || (route.provider.is_some() && route.evidence >= Evidence::Called)
        || ports.iter().any(|port| port.is_mellanox());
    if empty.is_empty() || !is_rdma_meant {
        return None;
    }
    // Beside working ports, the library may never come to use this one.
    let level = Level::fail_if(empty.len() == ports.len());
    let message = format!(
        "{setting} is an empty entry in the GID table of {}",
        list(&empty)
    );
    let fix = format!("unset {name}; NCCL 2.21 and later, and UCX, choose the entry automatically");
    let fault = about(net, Id::RdmaGid, level, setting, message)
        .cause("the entries follow the interface's addresses, and differ between nodes")
        .fix(fix)
        .concerning(Concern::Steering(route.stack));
    Some(fault.doubtful_if(may_be_overridden(setting, selectors.all)))
}
