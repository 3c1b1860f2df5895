//! The node's RDMA ports as a report lists them, and what could not be read about them.

use super::case::{Concern, Concerning, Fault, Net};
use super::ports::groups;
use crate::files::{Access, Unreadable};
use crate::forecast::Role;
use crate::probe::rdma::Port;
use protocol::finding::text::{count, excerpt, list};
use protocol::finding::{Finding, Id, Level, Owner, Subject};

const OTHER_ROLES: [(Role, &str); 4] = [
    (Role::Side, "storage or front end"),
    (Role::Ordinary, "ordinary network card"),
    (Role::Uncabled, "never cabled"),
    (Role::Management, "switch management"),
];

pub fn check(net: &Net) -> Vec<Fault> {
    let mut faults = unreadable(net);
    if let Some(finding) = describe(net) {
        faults.push(finding.concerning(Concern::Any));
    }
    faults
}

/// Reports the first error of each kind.
fn unreadable(net: &Net) -> Vec<Fault> {
    let fabric = &net.network.fabric;
    let active: Vec<_> = fabric
        .ports
        .iter()
        .filter(|port| port.is_active())
        .collect();
    let mut faults = Vec::new();

    let access = active.iter().find_map(|port| unknown_access(port));
    if let Some(error) = fabric.unreadable.first().or(access) {
        faults.push(unknown(Id::RdmaMissing, error));
    }
    if let Some(error) = active.iter().find_map(|port| port.rate.as_ref().err()) {
        faults.push(unknown(Id::RdmaSlow, error));
    }
    let mut gids = active.iter().flat_map(|port| port.gids.values());
    if let Some(error) = gids.find_map(|gid| gid.as_ref().err()) {
        faults.push(unknown(Id::RdmaGid, error));
    }
    faults
}

fn unknown_access(port: &Port) -> Option<&Unreadable> {
    match &port.access {
        Access::Unknown(error) => Some(error),
        _ => None,
    }
}

fn unknown(id: Id, error: &Unreadable) -> Fault {
    let path = excerpt(&error.path.to_string_lossy());
    Finding::unknown(id, error)
        .about(Subject::devices([path]))
        .concerning(Concern::Network)
}

fn describe(net: &Net) -> Option<Finding> {
    if net.network.fabric.ports.is_empty() {
        if net.network.fabric.hidden_ports > 0 {
            return None;
        }
        let message = "no RDMA hardware, so traffic between nodes would use TCP";
        return Some(Finding::skip(Id::RdmaMissing, message));
    }
    let ports = &net.forecast.ports;
    let (usable, unusable): (Vec<_>, Vec<_>) = ports.all().partition(|port| port.usable());
    let is_only_fabric = ports.all().all(|port| ports.role(port) == Role::Fabric);
    if usable.is_empty() && is_only_fabric {
        return None;
    }

    let mut parts = Vec::new();
    if !usable.is_empty() {
        let tally = count(usable.len(), "usable port");
        parts.push(format!("{tally}, {}", groups(&usable)));
    }
    if !unusable.is_empty() {
        parts.push(format!("down or not accessible: {}", list(&unusable)));
    }
    for (role, what) in OTHER_ROLES {
        let with_role: Vec<_> = ports.with_role(role).collect();
        if !with_role.is_empty() {
            parts.push(format!("not the fabric ({what}): {}", list(with_role)));
        }
    }
    let level = if usable.is_empty() {
        Level::Skip
    } else {
        Level::Ok
    };
    let message = parts.join("; ");
    Some(Finding::new(Id::RdmaPortDown, level, Owner::Job, message))
}
