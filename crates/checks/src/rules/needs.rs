//! The ports that the job may choose from are as many and as fast as it says that it needs.

use super::case::{Concern, Fault, Net};
use super::ports::{blame, by_link, groups, rates};
use crate::forecast::{Layer, Role};
use crate::probe::rdma::Port;
use crate::workload::Evidence;
use protocol::finding::text::{count, list};
use protocol::finding::{Finding, Id, Owner, Subject};

pub fn check(net: &Net) -> Vec<Fault> {
    if !net.needs.fabric() {
        return Vec::new();
    }
    Concern::Need.for_all(shortage(net, &offered(net)))
}

/// The ports that the job may choose from, whatever their state.
fn offered<'a>(net: &Net<'a>) -> Vec<&'a Port> {
    let ports = &net.forecast.ports;
    let routes = net.forecast.routes_for_needs();
    let mut candidates: Vec<_> = ports
        .all()
        .filter(|port| ports.role(port) != Role::Management)
        .collect();
    let is_selected = |port: &&Port| routes.iter().any(|route| route.selected.contains(port));
    if candidates.iter().any(is_selected) {
        candidates.retain(is_selected);
        return candidates;
    }
    // A setting that selects nothing is a finding of its own, so every port counts that the job can
    // drive.
    let cannot_drive_iwarp = routes.iter().all(|route| {
        route.evidence >= Evidence::Loadable && matches!(route.layer, Layer::Nccl | Layer::Ucx)
    });
    if cannot_drive_iwarp {
        candidates.retain(|port| !port.is_iwarp);
    }
    candidates
}

/// Ports of different link layers cannot talk to each other, so they do not add up.
fn most_of_one_link(ports: &[&Port]) -> usize {
    let groups = by_link(ports.iter().copied());
    groups.values().map(Vec::len).max().unwrap_or(0)
}

fn is_slow(net: &Net, port: &Port) -> bool {
    match (port.gbps(), net.needs.rate) {
        (Some(gbps), Some(required)) => gbps < f64::from(required),
        _ => false,
    }
}

fn shortage(net: &Net, offered: &[&Port]) -> Vec<Finding> {
    let hidden = net.network.fabric.hidden_ports;
    if offered.is_empty() && hidden == 0 {
        let message = "RDMA is required, but there is no RDMA device";
        let finding = Finding::fail(Id::RdmaMissing, Owner::Node, message)
            .cause("/sys/class/infiniband lists no device that this job could use")
            .fix("choose nodes that have one (admins: load its driver)");
        return vec![finding];
    }
    let wanted = (net.needs.ports.unwrap_or(1) as usize).saturating_sub(hidden);
    let usable: Vec<&Port> = offered
        .iter()
        .copied()
        .filter(|port| port.usable())
        .collect();
    let (mut slow, fast): (Vec<&Port>, Vec<&Port>) =
        usable.iter().partition(|port| is_slow(net, port));
    let fast = most_of_one_link(&fast);

    // Without a count, the job counts on the rate of every port of the fabric.
    let is_fabric = |port: &&Port| net.forecast.ports.role(port) == Role::Fabric;
    let fabric_lags = net.needs.ports.is_none() && slow.iter().any(is_fabric);
    if fabric_lags {
        slow.retain(is_fabric);
    } else if fast >= wanted {
        return Vec::new();
    }

    let message = tally(net, &usable, fast);
    let has_too_few = most_of_one_link(&usable) < wanted;
    let mut findings = Vec::new();
    if has_too_few {
        let finding = too_few(net, message.clone(), offered, wanted);
        findings.push(finding.figure("ports", fast));
    }
    if !has_too_few || !slow.is_empty() {
        let finding = Finding::fail(Id::RdmaSlow, Owner::Node, message)
            .cause(rates(&slow))
            .fix("admins: check the cable and the switch port")
            .about(Subject::devices(&slow));
        findings.push(finding.figure("ports", fast));
    }
    findings
}

/// Compares what is required with the number of ports that are `fast` enough.
fn tally(net: &Net, usable: &[&Port], fast: usize) -> String {
    if let Some(ports) = net.needs.ports {
        let ports = count(ports, "RDMA port");
        return match net.needs.rate {
            Some(rate) => format!("{ports} at {rate} Gb/s required, but {fast} can be used"),
            None => format!("{ports} required, but {fast} can be used"),
        };
    }
    if let Some(rate) = net.needs.rate
        && !usable.is_empty()
    {
        return format!("{rate} Gb/s is required, but not every RDMA port runs that fast");
    }
    "no RDMA port can be used, so traffic would fall back to TCP".into()
}

/// Says why fewer than `wanted` of the ports can be used together, whatever their rate.
fn too_few(net: &Net, message: String, offered: &[&Port], wanted: usize) -> Finding {
    let (usable, unusable): (Vec<&Port>, Vec<&Port>) =
        offered.iter().partition(|port| port.usable());
    if !unusable.is_empty() {
        return blame(net, message, &unusable);
    }
    if usable.len() >= wanted {
        let cause = format!(
            "the ports must have the same link layer: {}",
            groups(&usable)
        );
        return Finding::fail(Id::RdmaMixed, Owner::Node, message).cause(cause);
    }
    let mut fabric = net.forecast.ports.with_role(Role::Fabric);
    let node_has_more = fabric.any(|port| !offered.contains(&port));
    let finding = if node_has_more {
        Finding::fail(Id::RdmaMissing, Owner::Job, message)
            .fix("let NCCL_IB_HCA or UCX_NET_DEVICES select more ports, or require fewer")
    } else {
        Finding::fail(Id::RdmaMissing, Owner::Node, message)
            .fix("choose nodes with more ports, or require fewer")
    };
    finding.cause(format!("the job can choose only from {}", list(&usable)))
}
