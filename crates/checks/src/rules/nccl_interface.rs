//! NCCL has an interface on which its ranks can meet.

use super::case::{Concern, Concerning, Fault, Net};
use super::settings::{Slip, about, may_be_overridden};
use crate::forecast::Route;
use crate::probe::nccl_interface::{Choice, choose};
use crate::workload::Stack;
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Audience, Finding, Id, Level, Owner, Subject};
use std::net::IpAddr;

const NAMES: &str = "NCCL_SOCKET_IFNAME";

/// Loopback, the bridges of containers and virtual machines, and the link to a management controller.
fn stays_on_the_node(name: &str, address: Option<IpAddr>) -> bool {
    let is_a_bridge = ["docker", "virbr", "podman", "lxcbr", "lxdbr"]
        .iter()
        .any(|start| name.starts_with(start));
    let is_link_local = matches!(address, Some(IpAddr::V4(address)) if address.is_link_local());
    name == "lo" || is_a_bridge || name.starts_with("br-") && name.len() == 15 || is_link_local
}

pub fn check(net: &Net, route: &Route) -> Option<Fault> {
    let (all, interfaces) = (&net.network.nccl, net.network.interfaces.as_ref().ok()?);
    let choice = choose(all, interfaces, net.network.nccl_version);
    let names = all.get(NAMES).filter(|setting| setting.value.len() > 1);
    let setting = all.get("NCCL_COMM_ID").or(names);
    let others = interfaces.iter().filter(|interface| {
        let address = interface.addresses.first().map(|address| address.ip);
        interface.running
            && (interface.ipv4 || interface.ipv6)
            && !stays_on_the_node(&interface.name, address)
    });
    let others: Vec<_> = others.map(|interface| &interface.name).collect();
    let (setting, consequence) = match (choice, setting) {
        (Choice::Nothing, _) => (
            setting.or(all.get("NCCL_SOCKET_FAMILY"))?,
            "selects no interface, so NCCL will not start",
        ),
        (Choice::Takes("lo", _), Some(setting)) if net.launch.spans_nodes() => (
            setting,
            "selects the loopback interface, which other nodes cannot reach",
        ),
        (Choice::Takes(name, address), _)
            if net.launch.spans_nodes() && stays_on_the_node(name, address) =>
        {
            let address = address.map_or(String::new(), |address| format!(" ({address})"));
            let message = format!(
                "NCCL's ranks would look for each other over {}{address}, which other nodes probably cannot reach",
                excerpt(name)
            );
            let fix = others.first().map_or(
                "give the job an interface that reaches other nodes".into(),
                |name| format!("set {NAMES}=={name}"),
            );
            let finding = Finding::warn(Id::NetInterface, Owner::Job, message)
                .fix(fix)
                .about(Subject::Setting(NAMES.into()));
            return Some(finding.concerning(Concern::Setting(Stack::Nccl)));
        }
        _ => {
            return describe(choice)
                .filter(|_| route.stands_for_the_job() || net.workload.blind.is_some());
        }
    };
    let instead = if setting.name == NAMES {
        format!(", or choose from {}", list(others))
    } else {
        String::new()
    };
    let mut finding = about(
        net,
        Id::NetInterface,
        Level::Fail,
        setting,
        format!("{setting} {consequence}"),
    )
    .fix(format!("unset {}{instead}", setting.name));
    finding.cause = Slip::of(setting).map(|slip| slip.to_string());
    Some(
        finding
            .concerning(Concern::Setting(Stack::Nccl))
            .doubtful_if(may_be_overridden(setting, all)),
    )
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
            .about(Subject::Setting(NAMES.into()))
            .concerning(Concern::Any),
    )
}
