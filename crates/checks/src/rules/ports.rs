//! Words for ports, and who is at fault for one that cannot be used.

use super::advice::{Lack, give};
use super::case::Net;
use crate::files::Access;
use crate::forecast::{Ports, Role};
use crate::probe::rdma::{Link, Port, State};
use protocol::finding::text::{decimal, list};
use protocol::finding::{Finding, Id, Owner, Subject};
use std::collections::BTreeMap;

pub fn by_link<'a>(ports: impl IntoIterator<Item = &'a Port>) -> BTreeMap<Link, Vec<&'a Port>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    ports
        .into_iter()
        .for_each(|port| groups.entry(port.link).or_default().push(port));
    groups
}

pub fn rate(port: &Port) -> String {
    port.gbps().map_or("an unknown rate".into(), |gbps| {
        format!("{} Gb/s", decimal(gbps))
    })
}

pub fn groups(ports: &[&Port]) -> String {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for port in ports {
        groups
            .entry((
                port.link,
                port.gbps().map(|_| format!(" at {}", rate(port))),
            ))
            .or_default()
            .push(port);
    }
    let groups = groups.iter().map(|((link, rate), ports)| {
        format!("{link}{}: {}", rate.as_deref().unwrap_or(""), list(ports))
    });
    groups.collect::<Vec<_>>().join("; ")
}

/// Names the fault that is easiest to fix: a port that is up but out of reach comes first.
pub fn blame(net: &Net, message: String, unusable: &[&Port]) -> Finding {
    let finding = match unusable.iter().find(|port| port.is_active()) {
        Some(first) => out_of_reach(net, message, first, unusable),
        None => not_active(net, message, unusable),
    };
    finding.about(Subject::devices(unusable))
}

fn not_active(net: &Net, message: String, ports: &[&Port]) -> Finding {
    let fabric: Vec<_> = net.forecast.ports.with_role(Role::Fabric).collect();
    let is_fabric_dead =
        Ports::are_mostly_dead(&fabric) || !fabric.iter().any(|port| port.is_active());
    // A port without a link may be a spare that the job's settings happen to name.
    let is_needed = net.needs.ports.is_some() || net.needs.fabric() && is_fabric_dead;
    let is_the_nodes = is_needed
        || ports
            .iter()
            .any(|port| port.state == State::Stuck || is_fabric_dead && fabric.contains(port));
    let (owner, fix) = match is_the_nodes {
        true => (
            Owner::Node,
            "use other nodes (admins: check the cable, the switch port and the subnet manager)",
        ),
        false => (
            Owner::Job,
            "name only ports that are active, or use other nodes (admins: check the cable if the port should have one)",
        ),
    };
    let alike = ports.chunk_by(|a, b| a.state_text == b.state_text);
    let states: Vec<_> = alike
        .map(|ports| {
            format!(
                "{} {} {}",
                list(ports),
                if ports.len() > 1 { "are" } else { "is" },
                ports[0].state_text
            )
        })
        .collect();
    Finding::fail(Id::RdmaPortDown, owner, message)
        .cause(states.join("; "))
        .fix(fix)
}

fn out_of_reach(net: &Net, message: String, first: &Port, unusable: &[&Port]) -> Finding {
    let alike = unusable
        .iter()
        .filter(|port| port.is_active() && port.access == first.access);
    let mut files: Vec<_> = alike.filter_map(|port| port.node.as_ref()).collect();
    files.dedup();
    if files.is_empty() {
        return Finding::fail(Id::RdmaMissing, Owner::Node, message)
            .cause(format!("{first} is active, but has no verbs device"))
            .fix("admins: modprobe ib_uverbs");
    }
    let reload = "admins: udevadm trigger --action=add --subsystem-match=infiniband_verbs";
    blame_files(net, message, first, &list(files), &first.access, reload)
}

pub fn blame_files(
    net: &Net,
    message: String,
    port: &Port,
    files: &str,
    access: &Access,
    reload: &str,
) -> Finding {
    let pass_in = give(net.surroundings, Lack::RdmaDevices);
    let (id, owner, cause, fix) = match (access, net.surroundings.has_own_dev) {
        (Access::NoDev, _) => (
            Id::RdmaDenied,
            if net.surroundings.in_container() {
                Owner::Job
            } else {
                Owner::Node
            },
            format!("{files} is on a nodev mount, where no device can be opened"),
            "do not --bind it: Apptainer already gives the container the node's /dev",
        ),
        (Access::Denied { mode }, _) => (
            Id::RdmaDenied,
            Owner::Node,
            format!("mode {mode:o} on {files} denies access to users"),
            "admins: give the device files mode 666, as rdma-core's udev rules do",
        ),
        (Access::Filtered | Access::ReadOnly, true) => (
            Id::RdmaDenied,
            Owner::Job,
            format!("the device cgroup denies {files}"),
            pass_in,
        ),
        (Access::Filtered | Access::ReadOnly, false) => (
            Id::RdmaDenied,
            Owner::Site,
            format!("the device cgroup denies {files}"),
            "ask for the adapter with --gres (admins: see gres.conf and ConstrainDevices)",
        ),
        (_, true) => (
            Id::RdmaMissing,
            Owner::Job,
            format!("{port} is active, but the container lacks {files}"),
            pass_in,
        ),
        (_, false) => (
            Id::RdmaMissing,
            Owner::Node,
            format!("{port} is active, but there is no {files}"),
            reload,
        ),
    };
    Finding::fail(id, owner, message).cause(cause).fix(fix)
}
