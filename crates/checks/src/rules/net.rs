//! The network namespace lets other nodes reach this one.

use super::advice::{Lack, give};
use super::case::{Concern, Concerning, Fault, Net};
use crate::forecast::Route;
use crate::probe::net::Interface;
use crate::probe::rdma::Link;
use protocol::finding::text::list;
use protocol::finding::{Finding, Id, Owner};

pub fn check(net: &Net) -> Vec<Fault> {
    let interfaces = match &net.network.interfaces {
        Ok(interfaces) => interfaces,
        Err(error) => {
            return vec![Finding::unknown(Id::NetInterface, error).concerning(Concern::Network)];
        }
    };
    if net.surroundings.bundle_has_own_network == Some(true) {
        let seen = "the bundle has a network namespace of its own";
        return isolated(net, seen, Owner::Job);
    }
    let states = list(interfaces.iter().map(name_and_state));
    let is_reachable = |interface: &Interface| !interface.is_loopback() && !interface.is_tunnel_out;
    if interfaces.iter().any(is_reachable) {
        return vec![fine(format!("interfaces: {states}"))];
    }
    // The plugin and the health check see slurmd's own network, as in a Kubernetes pod.
    let is_slurmds = net.launch.in_plugin() || net.launch.is_health_check();
    let owner = if is_slurmds { Owner::Site } else { Owner::Job };
    let seen = format!("this network namespace has only {states}");
    isolated(net, &seen, owner)
}

fn name_and_state(interface: &Interface) -> String {
    let state = if interface.running { "up" } else { "down" };
    format!("{} ({state})", interface.name)
}

fn fine(message: String) -> Fault {
    Finding::ok(Id::NetNamespace, message).concerning(Concern::Any)
}

/// Warns for each stack that an isolated network namespace would harm.
fn isolated(net: &Net, seen: &str, owner: Owner) -> Vec<Fault> {
    let mut faults = Vec::new();
    for route in net.forecast.jobs_routes() {
        let consequence = if counts_on_roce(route) {
            "RoCE needs the host's interfaces"
        } else if net.launch.spans_nodes() {
            "other nodes may not be able to reach it"
        } else {
            continue;
        };
        let finding = Finding::warn(Id::NetNamespace, owner, format!("{seen}; {consequence}"))
            .fix(give(net.surroundings, Lack::Network));
        faults.push(finding.concerning(Concern::Steering(route.stack)));
    }
    if faults.is_empty() {
        faults.push(fine(format!("{seen}, which is enough for one node")));
    }
    faults
}

fn counts_on_roce(route: &Route) -> bool {
    route
        .counts_on
        .iter()
        .any(|port| port.link == Link::Ethernet && port.is_active())
}
