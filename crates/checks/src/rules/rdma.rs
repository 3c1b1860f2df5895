//! The ports that each stack counts on are up, within reach and alike.

use super::case::{Concern, Concerning, Fault, Net};
use super::ports::{blame, blame_files, by_link, rates};
use super::{rdma_inventory, rdma_settings};
use crate::files::Access;
use crate::forecast::{Obstacle, Route};
use crate::probe::rdma::{DeviceFile, Port, State};
use crate::probe::surroundings::Runtime;
use protocol::finding::text::{count, decimal, list};
use protocol::finding::{Finding, Id, Level, Owner, Subject};

pub fn check(net: &Net) -> Vec<Fault> {
    let mut faults = Vec::new();
    for route in net.forecast.jobs_routes() {
        faults.extend(lost(net, route));
        faults.extend(stuck(net, route));
        faults.extend(no_native_device(net, route));
        faults.extend(uneven(net, route));
    }
    faults.extend(rdma_settings::check(net));
    faults.extend(rdma_inventory::check(net));
    faults
}

fn lost(net: &Net, route: &Route) -> Option<Fault> {
    let is_lost = |obstacle: &Obstacle| matches!(obstacle, Obstacle::PortsLost);
    if !route.obstacles.iter().any(is_lost) {
        return None;
    }
    let mut lost = route.counts_on.clone();
    if lost.iter().any(|port| port.usable()) {
        lost.retain(|port| !port.is_active());
    }
    let others = route.takes();
    let message = if others.is_empty() {
        "no RDMA port can be used, so traffic would fall back to TCP".into()
    } else {
        format!(
            "{} of the fabric cannot be used, so all traffic would go through {}",
            count(lost.len(), "port"),
            list(others)
        )
    };
    // A runtime's hook may add the devices after us.
    let is_absent_from_bundle = net.surroundings.runtime == Some(Runtime::Bundle)
        && lost.iter().any(|port| port.access == Access::Missing);
    let fault = blame(net, message, &lost).concerning(Concern::Fabric(route.stack));
    Some(fault.doubtful_if(is_absent_from_bundle))
}

fn stuck(net: &Net, route: &Route) -> Option<Fault> {
    let mut stuck = route.counts_on.clone();
    stuck.retain(|port| port.state == State::Stuck);
    if stuck.is_empty() || net.needs.ports.is_some() {
        return None;
    }
    let state = if stuck.len() == 1 {
        "has a cable but is not active"
    } else {
        "have cables but are not active"
    };
    let message = format!("{} {state}, so the step gets less bandwidth", list(&stuck));
    let mut finding = blame(net, message, &stuck);
    finding.level = Level::Warn;
    Some(finding.concerning(Concern::Fabric(route.stack)))
}

fn no_native_device(net: &Net, route: &Route) -> Option<Fault> {
    let lacks_it = |obstacle: &Obstacle| matches!(obstacle, Obstacle::NoNativeDevice);
    if !route.obstacles.iter().any(lacks_it) {
        return None;
    }
    let port = *route.takes().first()?;
    let DeviceFile { path, access } = port.native.as_ref()?;
    let message = "PSM2 cannot open the Omni-Path device, so MPI would lose the fabric".into();
    let reload = "admins: check the hfi1 driver and its udev rules";
    let mut finding =
        blame_files(net, message, port, path, access, reload).about(Subject::devices([path]));
    if finding.owner == Owner::Job {
        finding = finding.fix(format!("give the container {path}"));
    }
    Some(finding.concerning(Concern::Fabric(route.stack)))
}

/// Reports ports that are slower than others of their link layer. A required rate replaces this
/// check.
fn uneven(net: &Net, route: &Route) -> Option<Fault> {
    if net.needs.rate.is_some() {
        return None;
    }
    let usable = route.counts_on.iter().copied().filter(|port| port.usable());
    let finding = by_link(usable).into_values().find_map(slower_ports)?;
    Some(finding.concerning(Concern::Fabric(route.stack)))
}

fn slower_ports(ports: Vec<&Port>) -> Option<Finding> {
    let best = ports
        .iter()
        .filter_map(|port| port.gbps())
        .reduce(f64::max)?;
    let is_slow = |port: &&Port| port.gbps().is_some_and(|gbps| gbps < best);
    let slow: Vec<_> = ports.into_iter().filter(is_slow).collect();
    if slow.is_empty() {
        return None;
    }
    let message = format!(
        "{}, while other ports run at {} Gb/s",
        rates(&slow),
        decimal(best)
    );
    let fix = "leave it out with NCCL_IB_HCA or UCX_NET_DEVICES (admins: check the cable and the switch port)";
    let finding = Finding::warn(Id::RdmaSlow, Owner::Node, message).fix(fix);
    Some(finding.about(Subject::devices(slow)))
}
