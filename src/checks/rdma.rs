//! The ports that the job would use are up, within reach, and as many and as fast as it needs.

use super::{Scope, nccl, ucx};
use crate::finding::text::{count, decimal, list};
use crate::finding::{Finding, Id, Level, Owner};
use crate::probe::Network;
use crate::probe::program::Sight;
use crate::probe::rdma::{Link, Port};
use crate::probe::root::Access;
use std::collections::BTreeMap;

pub fn check(scope: &Scope) -> Vec<Finding> {
    let Some(network) = &scope.facts.network else { return Vec::new() };
    let usable: Vec<_> = scope.selected.iter().copied().filter(|port| port.usable()).collect();
    let mut problems: Vec<_> = shortage(scope, &usable).into_iter().collect();
    if problems.is_empty() {
        problems.extend(named_but_unusable(scope, network));
        problems.extend(uneven(scope, &usable));
        problems.extend(mixed(scope, network, &usable));
        problems.extend(gids(scope, network, &usable));
    }

    let doubt = network.fabric.unreadable.first().map(ToString::to_string).or_else(|| {
        usable
            .iter()
            .find_map(|port| if let Access::Unknown(why) = &port.access { Some(why.clone()) } else { None })
    });
    if !network.fabric.unreadable.is_empty() {
        // The port that we could not read may be the one that is missed.
        problems.clear();
    }
    let mut findings: Vec<_> = problems.into_iter().map(|problem| unless_unused(scope, problem)).collect();
    if doubt.is_none() && network.fabric.ports.is_empty() && findings.is_empty() {
        findings
            .push(Finding::skip(Id::RdmaMissing, "no RDMA hardware, so traffic between nodes would use TCP"));
    }
    findings.extend(doubt.map(|why| Finding::unknown(Id::RdmaMissing, why)));
    findings.extend((!usable.is_empty()).then(|| describe(&usable, &network.fabric.ports)));
    findings
}

fn unless_unused(scope: &Scope, problem: Finding) -> Finding {
    match scope.facts.program.sight {
        _ if scope.fabric_matters => problem,
        // Somebody is asking about this machine, with no job in mind.
        Sight::NoProgram => problem.at_most(Level::Warn),
        _ => Finding::skip(problem.id, format!("{}; this step does not depend on that", problem.message)),
    }
}

fn by_link<'a>(ports: impl IntoIterator<Item = &'a Port>) -> BTreeMap<Link, Vec<&'a Port>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    ports.into_iter().for_each(|port| groups.entry(port.link).or_default().push(port));
    groups
}

fn most_of_one_link<'a>(ports: impl IntoIterator<Item = &'a Port>) -> usize {
    by_link(ports).values().map(Vec::len).max().unwrap_or(0)
}

fn shortage(scope: &Scope, usable: &[&Port]) -> Option<Finding> {
    let needs = &scope.policy.needs;
    if scope.selected.is_empty() {
        let finding =
            Finding::fail(Id::RdmaMissing, Owner::Node, "RDMA is required, and there is no RDMA device");
        return needs.fabric().then(|| {
            finding
                .cause("/sys/class/infiniband lists none")
                .fix("choose nodes that have one (admins: load its driver)")
        });
    }
    let wanted = needs.ports.unwrap_or(1) as usize;
    let is_slow = |port: &Port| port.gbps.zip(needs.rate).is_some_and(|(gbps, rate)| gbps < f64::from(rate));
    let fast = most_of_one_link(usable.iter().copied().filter(|port| !is_slow(port)));
    // Without a count, the job counts on the rate of every port of its best fabric.
    let lagging = |ports: &Vec<&Port>| ports.iter().any(|port| is_slow(port));
    if fast >= wanted && (needs.ports.is_some() || !by_link(usable.iter().copied()).values().all(lagging)) {
        return None;
    }
    let tally = match (needs.ports, needs.rate) {
        (Some(ports), Some(rate)) => {
            format!("{} at {rate} Gb/s required, and {fast} can be used", count(ports, "RDMA port"))
        }
        (Some(ports), None) => format!("{} required, and {fast} can be used", count(ports, "RDMA port")),
        (None, Some(rate)) if !usable.is_empty() => {
            format!("{rate} Gb/s is required, and not every RDMA port runs that fast")
        }
        (None, _) => "no RDMA port can be used, so traffic would fall back to TCP".into(),
    };
    if most_of_one_link(usable.iter().copied()) >= wanted {
        let slow =
            usable.iter().filter(|port| is_slow(port)).map(|port| format!("{port} runs at {}", rate(port)));
        return Some(
            Finding::fail(Id::RdmaSlow, Owner::Node, tally)
                .cause(list(slow))
                .fix("admins: check the cable and the switch port"),
        );
    }
    let unusable: Vec<_> = scope.selected.iter().copied().filter(|port| !port.usable()).collect();
    Some(match () {
        () if !unusable.is_empty() => blame(scope, tally, &unusable),
        () if usable.len() >= wanted => Finding::fail(Id::RdmaMixed, Owner::Node, tally)
            .cause(format!("they must share a link layer: {}", groups(usable))),
        () => Finding::fail(Id::RdmaMissing, Owner::Node, tally)
            .cause(format!("the job can choose only from {}", list(usable)))
            .fix("choose nodes with more ports, or require fewer"),
    })
}

/// Names the fault that is easiest to mend: a port that is up but out of reach comes first.
fn blame(scope: &Scope, message: String, unusable: &[&Port]) -> Finding {
    let Some(first) = unusable.iter().find(|port| port.active) else {
        let states = unusable.iter().map(|port| format!("{port} is {}", port.state));
        return Finding::fail(Id::RdmaPortDown, Owner::Node, message)
            .cause(list(states))
            .fix("use other nodes (admins: check the cable, the switch port and the subnet manager)");
    };
    let mut nodes: Vec<_> = unusable
        .iter()
        .filter(|port| port.active && port.access == first.access)
        .filter_map(|port| port.node.as_ref())
        .collect();
    nodes.dedup();
    let nodes = list(nodes);
    let pass_in = "give the container the devices: --device=/dev/infiniband, or bind /dev/infiniband";
    let (id, owner, cause, fix) = match (&first.access, &first.node) {
        (_, None) => (
            Id::RdmaMissing,
            Owner::Node,
            format!("{first} is active, but has no verbs device"),
            "admins: modprobe ib_uverbs",
        ),
        (Access::Denied { mode }, _) => (
            Id::RdmaDenied,
            Owner::Node,
            format!("mode {mode:o} on {nodes} keeps users out"),
            "admins: chmod 666 the device nodes, as rdma-core's udev rules do",
        ),
        (Access::Filtered | Access::ReadOnly, _) if scope.in_container() => {
            (Id::RdmaDenied, Owner::Job, format!("the device cgroup denies {nodes}"), pass_in)
        }
        (Access::Filtered | Access::ReadOnly, _) => (
            Id::RdmaDenied,
            Owner::Site,
            format!("the device cgroup denies {nodes}"),
            "ask for the adapter with --gres (admins: see gres.conf and ConstrainDevices)",
        ),
        _ if scope.in_container() => (
            Id::RdmaMissing,
            Owner::Job,
            format!("{first} is active, but the container lacks {nodes}"),
            pass_in,
        ),
        _ => (
            Id::RdmaMissing,
            Owner::Node,
            format!("{first} is active, but there is no {nodes}"),
            "admins: udevadm trigger --action=add --subsystem-match=infiniband_verbs",
        ),
    };
    Finding::fail(id, owner, message).cause(cause).fix(fix)
}

fn named_but_unusable(scope: &Scope, network: &Network) -> Vec<Finding> {
    let named = [
        (&network.nccl, "NCCL_IB_HCA", nccl::named_ports(network)),
        (&network.ucx, "UCX_NET_DEVICES", ucx::named_ports(network)),
    ];
    let findings = named.into_iter().filter_map(|(settings, name, entries)| {
        let setting = settings.get(name)?;
        let broken: Vec<_> =
            entries.into_iter().filter(|ports| !ports.iter().any(|port| port.usable())).flatten().collect();
        let finding =
            blame(scope, format!("{setting} names {}, which cannot be used", list(&broken)), &broken);
        let ceiling = scope.about(finding.id, Level::Fail, setting, settings, String::new()).level;
        (!broken.is_empty()).then(|| finding.at_most(ceiling))
    });
    findings.collect()
}

fn uneven(scope: &Scope, usable: &[&Port]) -> Option<Finding> {
    if scope.policy.needs.rate.is_some() {
        return None;
    }
    by_link(usable.iter().copied()).into_values().find_map(|ports| {
        let best = ports.iter().filter_map(|port| port.gbps).reduce(f64::max)?;
        let slow: Vec<_> = ports.iter().filter(|port| port.gbps.is_some_and(|gbps| gbps < best)).map(|port| format!("{port} runs at {}", rate(port))).collect();
        (!slow.is_empty()).then(|| {
            Finding::warn(Id::RdmaSlow, Owner::Node, format!("{}, where other ports run at {} Gb/s", list(slow), decimal(best)))
                .fix("leave it out with NCCL_IB_HCA or UCX_NET_DEVICES (admins: check the cable and the switch port)")
        })
    })
}

fn mixed(scope: &Scope, network: &Network, usable: &[&Port]) -> Option<Finding> {
    let ports = by_link(
        nccl::ports(network)
            .into_iter()
            .filter(|port| usable.iter().any(|usable| std::ptr::eq(*usable, *port))),
    );
    let (_, best) = ports.iter().max_by_key(|(link, ports)| (ports.len(), **link == Link::InfiniBand))?;
    let names: Vec<_> = best.iter().map(ToString::to_string).collect();
    let owner = if scope.facts.shows_nccl() { Owner::Job } else { Owner::Site };
    (ports.len() > 1 && scope.may_use_nccl() && nccl::choice_of_sockets(&network.nccl).is_none()).then(|| {
        Finding::warn(
            Id::RdmaMixed,
            owner,
            format!(
                "NCCL would use both {} ports, which cannot connect to each other",
                ports.keys().map(ToString::to_string).collect::<Vec<_>>().join(" and ")
            ),
        )
        .fix(format!("set NCCL_IB_HCA=={}", names.join(",")))
    })
}

fn gids(scope: &Scope, network: &Network, usable: &[&Port]) -> Vec<Finding> {
    let findings = [(&network.nccl, "NCCL_IB_GID_INDEX"), (&network.ucx, "UCX_IB_GID_INDEX")]
        .into_iter()
        .filter_map(|(settings, name)| {
            let (setting, index) = (settings.get(name)?, settings.gid_index(name)?);
            let empty: Vec<_> = usable.iter().filter(|port| port.gids.get(&index) == Some(&false)).collect();
            // Beside working ports, the library may never come to use this one.
            let level = Level::fail_if(empty.len() == usable.len());
            let finding = scope.about(
                Id::RdmaGid,
                level,
                setting,
                settings,
                format!("{setting} is an empty entry in the GID table of {}", list(&empty)),
            );
            (!empty.is_empty()).then(|| {
                finding
                    .cause("the entries follow the interface's addresses, and differ between nodes")
                    .fix(format!("unset {name}; NCCL 2.21 and later, and UCX, choose by themselves"))
            })
        });
    findings.collect()
}

fn rate(port: &Port) -> String {
    port.gbps.map_or("an unknown rate".into(), |gbps| format!("{} Gb/s", decimal(gbps)))
}

fn groups(ports: &[&Port]) -> String {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for port in ports {
        groups.entry((port.link, port.gbps.map(|_| format!(" at {}", rate(port))))).or_default().push(port);
    }
    let groups = groups
        .iter()
        .map(|((link, rate), ports)| format!("{link}{}: {}", rate.as_deref().unwrap_or(""), list(ports)));
    groups.collect::<Vec<_>>().join("; ")
}

fn describe(usable: &[&Port], all: &[Port]) -> Finding {
    let others: Vec<_> = all.iter().filter(|port| !port.usable()).collect();
    let others =
        if others.is_empty() { String::new() } else { format!("; down or out of reach: {}", list(others)) };
    Finding::ok(
        Id::RdmaPortDown,
        format!("{}, {}{others}", count(usable.len(), "usable port"), groups(usable)),
    )
}
