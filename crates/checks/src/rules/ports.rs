//! Words for ports, and who is at fault for one that cannot be used.

use super::advice::{Lack, give};
use super::case::Net;
use crate::files::Access;
use crate::forecast::{Ports, Role};
use crate::probe::rdma::{Link, Port, State};
use protocol::finding::text::{decimal, list};
use protocol::finding::{Finding, Id, Owner, Subject};
use std::collections::BTreeMap;

/// Groups ports by their link layer.
pub fn by_link<'a>(ports: impl IntoIterator<Item = &'a Port>) -> BTreeMap<Link, Vec<&'a Port>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for port in ports {
        groups.entry(port.link).or_default().push(port);
    }
    groups
}

fn rate(port: &Port) -> String {
    match port.gbps() {
        Some(gbps) => format!("{} Gb/s", decimal(gbps)),
        None => "an unknown rate".into(),
    }
}

/// Says at which rate each port runs.
pub fn rates(ports: &[&Port]) -> String {
    list(
        ports
            .iter()
            .map(|port| format!("{port} runs at {}", rate(port))),
    )
}

/// Lists ports in groups of the same link layer and rate.
pub fn groups(ports: &[&Port]) -> String {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for port in ports {
        let at_rate = match port.gbps() {
            Some(_) => format!(" at {}", rate(port)),
            None => String::new(),
        };
        groups.entry((port.link, at_rate)).or_default().push(port);
    }
    let mut parts = Vec::new();
    for ((link, at_rate), ports) in groups {
        parts.push(format!("{link}{at_rate}: {}", list(ports)));
    }
    parts.join("; ")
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
    let finding = if is_the_nodes_fault(net, ports) {
        let fix =
            "use other nodes (admins: check the cable, the switch port and the subnet manager)";
        Finding::fail(Id::RdmaPortDown, Owner::Node, message).fix(fix)
    } else {
        let fix = "name only ports that are active, or use other nodes (admins: check the cable if the port should have one)";
        Finding::fail(Id::RdmaPortDown, Owner::Job, message).fix(fix)
    };
    let mut states = Vec::new();
    for alike in ports.chunk_by(|a, b| a.state_text == b.state_text) {
        let verb = if alike.len() > 1 { "are" } else { "is" };
        states.push(format!("{} {verb} {}", list(alike), alike[0].state_text));
    }
    finding.cause(states.join("; "))
}

/// A port without a link may be a spare that the job's settings happen to name, which is no fault
/// of the node.
fn is_the_nodes_fault(net: &Net, inactive: &[&Port]) -> bool {
    if net.needs.ports.is_some() || inactive.iter().any(|port| port.state == State::Stuck) {
        return true;
    }
    let fabric: Vec<_> = net.forecast.ports.with_role(Role::Fabric).collect();
    let is_fabric_dead =
        Ports::are_mostly_dead(&fabric) || !fabric.iter().any(|port| port.is_active());
    let is_fabric_wanted = net.needs.fabric() || inactive.iter().any(|port| fabric.contains(port));
    is_fabric_dead && is_fabric_wanted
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

/// Says why the device `files` of an active port cannot be opened, and who can change that.
///
/// `reload` is the advice for a node on which the files are missing.
pub fn blame_files(
    net: &Net,
    message: String,
    port: &Port,
    files: &str,
    access: &Access,
    reload: &str,
) -> Finding {
    let has_own_dev = net.surroundings.has_own_dev;
    let pass_in = give(net.surroundings, Lack::RdmaDevices);
    match access {
        Access::NoDev => {
            let owner = if net.surroundings.in_container() {
                Owner::Job
            } else {
                Owner::Node
            };
            Finding::fail(Id::RdmaDenied, owner, message)
                .cause(format!(
                    "{files} is on a nodev mount, where no device can be opened"
                ))
                .fix("do not --bind it: Apptainer already gives the container the node's /dev")
        }
        Access::Denied { mode } => Finding::fail(Id::RdmaDenied, Owner::Node, message)
            .cause(format!("mode {mode:o} on {files} denies access to users"))
            .fix("admins: give the device files mode 666, as rdma-core's udev rules do"),
        Access::Filtered | Access::ReadOnly => {
            let finding = if has_own_dev {
                Finding::fail(Id::RdmaDenied, Owner::Job, message).fix(pass_in)
            } else {
                Finding::fail(Id::RdmaDenied, Owner::Site, message).fix(
                    "ask for the adapter with --gres (admins: see gres.conf and ConstrainDevices)",
                )
            };
            finding.cause(format!("the device cgroup denies {files}"))
        }
        Access::Missing | Access::Granted | Access::Unknown(_) => {
            if has_own_dev {
                Finding::fail(Id::RdmaMissing, Owner::Job, message)
                    .cause(format!("{port} is active, but the container lacks {files}"))
                    .fix(pass_in)
            } else {
                Finding::fail(Id::RdmaMissing, Owner::Node, message)
                    .cause(format!("{port} is active, but there is no {files}"))
                    .fix(reload)
            }
        }
    }
}
