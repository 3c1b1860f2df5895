//! The network namespace lets other nodes reach this one.

use super::advice::{Lack, give};
use super::case::{Concern, Concerning, Fault, Net};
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
    let states = list(interfaces.iter().map(|interface| {
        format!(
            "{} ({})",
            interface.name,
            if interface.running { "up" } else { "down" }
        )
    }));
    let fine =
        |message: String| vec![Finding::ok(Id::NetNamespace, message).concerning(Concern::Any)];
    let of_bundle = net.surroundings.bundle_has_own_network == Some(true);
    if !of_bundle
        && !interfaces
            .iter()
            .all(|interface| interface.is_loopback() || interface.is_tunnel_out)
    {
        return fine(format!("interfaces: {states}"));
    }
    let seen = if of_bundle {
        "the bundle has a network namespace of its own".into()
    } else {
        format!("this network namespace has only {states}")
    };
    // Otherwise this is slurmd's own network, as in a Kubernetes pod.
    let is_the_jobs = of_bundle || !net.launch.in_plugin() && !net.launch.is_health_check();
    let faults = net.forecast.jobs_routes().filter_map(|route| {
        let consequence = match route
            .counts_on
            .iter()
            .any(|port| port.link == Link::Ethernet && port.is_active())
        {
            true => "RoCE needs the host's interfaces",
            false if net.launch.spans_nodes() => "other nodes may not be able to reach it",
            false => return None,
        };
        let owner = if is_the_jobs { Owner::Job } else { Owner::Site };
        let finding = Finding::warn(Id::NetNamespace, owner, format!("{seen}; {consequence}"));
        Some(
            finding
                .fix(give(net.surroundings, Lack::Network))
                .concerning(Concern::Steering(route.stack)),
        )
    });
    let faults: Vec<_> = faults.collect();
    if faults.is_empty() {
        fine(format!("{seen}, which is enough for one node"))
    } else {
        faults
    }
}
