//! NCCL has an interface on which its ranks can meet.

use super::case::{Concern, Concerning, Fault, Net};
use super::settings::{Slip, about, may_be_overridden};
use crate::forecast::Route;
use crate::probe::nccl_interface::{Choice, choose};
use crate::probe::net::Interface;
use crate::workload::Stack;
use crate::workload::settings::{Setting, Settings};
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Audience, Finding, Id, Level, Owner, Subject};
use std::net::IpAddr;

const IFNAME: &str = "NCCL_SOCKET_IFNAME";
const BRIDGE_PREFIXES: [&str; 5] = ["docker", "virbr", "podman", "lxcbr", "lxdbr"];
/// Docker names the bridge of a user's network `br-` and 12 hexadecimal digits.
const DOCKER_BRIDGE_LENGTH: usize = 15;

/// Loopback, the bridges of containers and virtual machines, and the link to a management
/// controller lead to no other node.
fn stays_on_the_node(name: &str, address: Option<IpAddr>) -> bool {
    let is_a_bridge = BRIDGE_PREFIXES
        .iter()
        .any(|prefix| name.starts_with(prefix));
    let is_a_docker_network = name.starts_with("br-") && name.len() == DOCKER_BRIDGE_LENGTH;
    let is_link_local = matches!(address, Some(IpAddr::V4(address)) if address.is_link_local());
    name == "lo" || is_a_bridge || is_a_docker_network || is_link_local
}

/// The names of the interfaces that probably reach other nodes.
fn outward(interfaces: &[Interface]) -> Vec<&str> {
    let mut names = Vec::new();
    for interface in interfaces {
        let address = interface.addresses.first().map(|address| address.ip);
        let has_an_address = interface.ipv4 || interface.ipv6;
        if interface.running && has_an_address && !stays_on_the_node(&interface.name, address) {
            names.push(interface.name.as_str());
        }
    }
    names
}

/// Returns the setting that is to blame if NCCL chooses badly.
fn deciding_setting(settings: &Settings) -> Option<&Setting> {
    if let Some(id) = settings.get("NCCL_COMM_ID") {
        return Some(id);
    }
    // NCCL ignores a list of a single character.
    settings.get(IFNAME).filter(|list| list.value.len() > 1)
}

pub fn check(net: &Net, route: &Route) -> Option<Fault> {
    let settings = &net.network.nccl;
    let interfaces = net.network.interfaces.as_ref().ok()?;
    let choice = choose(settings, interfaces, net.network.nccl_version);
    let setting = deciding_setting(settings);

    if choice == Choice::Nothing {
        let setting = setting.or(settings.get("NCCL_SOCKET_FAMILY"))?;
        let consequence = "selects no interface, so NCCL will not start";
        return Some(blame_setting(net, setting, consequence, interfaces));
    }
    if let Choice::Takes(name, address) = choice
        && net.launch.spans_nodes()
    {
        if name == "lo"
            && let Some(setting) = setting
        {
            let consequence = "selects the loopback interface, which other nodes cannot reach";
            return Some(blame_setting(net, setting, consequence, interfaces));
        }
        if stays_on_the_node(name, address) {
            return Some(probably_unreachable(name, address, interfaces));
        }
    }
    if !net.may_take(route) {
        return None;
    }
    describe(choice)
}

fn blame_setting(
    net: &Net,
    setting: &Setting,
    consequence: &str,
    interfaces: &[Interface],
) -> Fault {
    let mut fix = format!("unset {}", setting.name);
    if setting.name == IFNAME {
        fix += &format!(", or choose from {}", list(outward(interfaces)));
    }
    let message = format!("{setting} {consequence}");
    let mut finding = about(net, Id::NetInterface, Level::Fail, setting, message).fix(fix);
    finding.cause = Slip::of(setting).map(|slip| slip.to_string());
    finding
        .concerning(Concern::Setting(Stack::Nccl))
        .doubtful_if(may_be_overridden(setting, &net.network.nccl))
}

fn probably_unreachable(name: &str, address: Option<IpAddr>, interfaces: &[Interface]) -> Fault {
    let address = match address {
        Some(address) => format!(" ({address})"),
        None => String::new(),
    };
    let message = format!(
        "NCCL's ranks would look for each other over {}{address}, which other nodes probably cannot reach",
        excerpt(name)
    );
    // The second `=` asks NCCL for this very name, and not for all that start with it.
    let fix = match outward(interfaces).first() {
        Some(better) => format!("set {IFNAME}=={better}"),
        None => "give the job an interface that reaches other nodes".into(),
    };
    Finding::warn(Id::NetInterface, Owner::Job, message)
        .fix(fix)
        .about(Subject::Setting(IFNAME.into()))
        .concerning(Concern::Setting(Stack::Nccl))
}

fn describe(choice: Choice) -> Option<Fault> {
    let finding = match choice {
        Choice::Takes(name, _) => Finding::ok(
            Id::NetInterface,
            format!("NCCL's ranks would find each other over {name}"),
        ),
        Choice::Unknown(what) => Finding::new(
            Id::NetInterface,
            Level::Unknown,
            Owner::Job,
            format!("NCCL's choice of an interface depends on {what}"),
        )
        .audience(Audience::ReportOnly),
        Choice::Nothing => return None,
    };
    Some(
        finding
            .about(Subject::Setting(IFNAME.into()))
            .concerning(Concern::Any),
    )
}
