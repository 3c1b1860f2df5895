//! The ports that the job may choose from are as many and as fast as it says that it needs.

use super::case::{Concern, Concerning, Fault, Net};
use super::ports::{blame, by_link, groups, rate};
use crate::forecast::{Layer, Role};
use crate::probe::rdma::Port;
use crate::workload::Evidence;
use protocol::finding::text::{count, list};
use protocol::finding::{Finding, Id, Owner, Subject};

pub fn check(net: &Net) -> Vec<Fault> {
    let findings = if net.needs.fabric() {
        shortage(net, &offered(net))
    } else {
        Vec::new()
    };
    findings
        .into_iter()
        .map(|finding| finding.concerning(Concern::Need))
        .collect()
}

fn offered<'a>(net: &Net<'a>) -> Vec<&'a Port> {
    let (ports, routes) = (&net.forecast.ports, net.forecast.routes_for_needs());
    let all = || {
        ports
            .all()
            .filter(|port| ports.role(port) != Role::Management)
    };
    let selected: Vec<_> = all()
        .filter(|port| routes.iter().any(|route| route.selected.contains(port)))
        .collect();
    // A setting that selects nothing is a finding of its own.
    let is_known = routes.iter().all(|route| {
        route.evidence >= Evidence::Loadable && matches!(route.layer, Layer::Nccl | Layer::Ucx)
    });
    if selected.is_empty() {
        all().filter(|port| !(is_known && port.is_iwarp)).collect()
    } else {
        selected
    }
}

fn most_of_one_link<'a>(ports: impl IntoIterator<Item = &'a Port>) -> usize {
    by_link(ports).values().map(Vec::len).max().unwrap_or(0)
}

fn shortage(net: &Net, offered: &[&Port]) -> Vec<Finding> {
    let (needs, hidden) = (net.needs, net.network.fabric.hidden_ports);
    if offered.is_empty() && hidden == 0 {
        let finding = Finding::fail(
            Id::RdmaMissing,
            Owner::Node,
            "RDMA is required, but there is no RDMA device",
        );
        return vec![
            finding
                .cause("/sys/class/infiniband lists no device that this job could use")
                .fix("choose nodes that have one (admins: load its driver)"),
        ];
    }
    let (usable, unusable): (Vec<&Port>, Vec<&Port>) =
        offered.iter().partition(|port| port.usable());
    let wanted = (needs.ports.unwrap_or(1) as usize).saturating_sub(hidden);
    let is_slow = |port: &Port| {
        port.gbps()
            .zip(needs.rate)
            .is_some_and(|(gbps, rate)| gbps < f64::from(rate))
    };
    let fast = most_of_one_link(usable.iter().copied().filter(|port| !is_slow(port)));
    let is_fabric = |port: &Port| net.forecast.ports.role(port) == Role::Fabric;
    // Without a count, the job counts on the rate of every port of the fabric.
    let lags = needs.ports.is_none() && usable.iter().any(|port| is_fabric(port) && is_slow(port));
    if fast >= wanted && !lags {
        return Vec::new();
    }
    let tally = match (needs.ports, needs.rate) {
        (Some(ports), Some(rate)) => {
            format!(
                "{} at {rate} Gb/s required, but {fast} can be used",
                count(ports, "RDMA port")
            )
        }
        (Some(ports), None) => format!(
            "{} required, but {fast} can be used",
            count(ports, "RDMA port")
        ),
        (None, Some(rate)) if !usable.is_empty() => {
            format!("{rate} Gb/s is required, but not every RDMA port runs that fast")
        }
        (None, _) => "no RDMA port can be used, so traffic would fall back to TCP".into(),
    };
    let slow: Vec<_> = usable
        .iter()
        .filter(|port| is_slow(port) && (is_fabric(port) || !lags))
        .collect();
    let too_slow = Finding::fail(Id::RdmaSlow, Owner::Node, &tally)
        .cause(list(
            slow.iter()
                .map(|port| format!("{port} runs at {}", rate(port))),
        ))
        .fix("admins: check the cable and the switch port")
        .about(Subject::devices(&slow))
        .figure("ports", fast);
    let too_few = if most_of_one_link(usable.iter().copied()) >= wanted {
        return vec![too_slow];
    } else if !unusable.is_empty() {
        blame(net, tally, &unusable)
    } else if usable.len() >= wanted {
        Finding::fail(Id::RdmaMixed, Owner::Node, tally).cause(format!(
            "the ports must have the same link layer: {}",
            groups(&usable)
        ))
    } else {
        let has_more = net
            .forecast
            .ports
            .with_role(Role::Fabric)
            .any(|port| !offered.contains(&port));
        let (owner, fix) = match has_more {
            true => (
                Owner::Job,
                "let NCCL_IB_HCA or UCX_NET_DEVICES select more ports, or require fewer",
            ),
            false => (
                Owner::Node,
                "choose nodes with more ports, or require fewer",
            ),
        };
        Finding::fail(Id::RdmaMissing, owner, tally)
            .cause(format!("the job can choose only from {}", list(&usable)))
            .fix(fix)
    };
    [too_few.figure("ports", fast)]
        .into_iter()
        .chain((!slow.is_empty()).then_some(too_slow))
        .collect()
}
