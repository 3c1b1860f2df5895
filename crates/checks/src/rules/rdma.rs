//! The ports that each stack counts on are up, within reach and alike.

use super::case::{Concern, Concerning, Fault, Net};
use super::ports::{blame, blame_files, by_link, groups, rate};
use super::settings;
use crate::files::{Access, Unreadable};
use crate::forecast::{Layer, Obstacle, Role, Route, nccl, ucx};
use crate::probe::rdma::{Link, Port, State};
use crate::probe::surroundings::Runtime;
use crate::workload::Evidence;
use protocol::finding::text::{count, decimal, excerpt, list};
use protocol::finding::{Audience, Finding, Id, Level, Owner, Subject};

pub fn check(net: &Net) -> Vec<Fault> {
    let mut faults = Vec::new();
    for route in net.forecast.jobs_routes() {
        faults.extend(
            [
                lost(net, route),
                stuck(net, route),
                no_native_device(net, route),
                uneven(net, route),
            ]
            .into_iter()
            .flatten(),
        );
    }
    for route in net
        .forecast
        .routes
        .iter()
        .filter(|route| !route.forgoes_rdma())
    {
        faults.extend(
            [
                named_but_unusable(net, route),
                mixed(net, route),
                empty_gid(net, route),
            ]
            .into_iter()
            .flatten(),
        );
    }
    faults.extend(unreadable(net));
    faults.extend(describe(net).map(|finding| finding.concerning(Concern::Any)));
    faults
}

fn lost(net: &Net, route: &Route) -> Option<Fault> {
    route
        .obstacles
        .iter()
        .find(|obstacle| matches!(obstacle, Obstacle::PortsLost))?;
    let has_some = route.counts_on.iter().any(|port| port.usable());
    let lost: Vec<_> = route
        .counts_on
        .iter()
        .copied()
        .filter(|port| !has_some || !port.is_active())
        .collect();
    let message = match &route.takes()[..] {
        [] => "no RDMA port can be used, so traffic would fall back to TCP".into(),
        others => format!(
            "{} of the fabric cannot be used, so all traffic would go through {}",
            count(lost.len(), "port"),
            list(others)
        ),
    };
    // A runtime's hook may add the devices after us.
    let is_absent_from_bundle = net.surroundings.runtime == Some(Runtime::Bundle)
        && lost.iter().any(|port| port.access == Access::Missing);
    Some(
        blame(net, message, &lost)
            .concerning(Concern::Fabric(route.stack))
            .doubtful_if(is_absent_from_bundle),
    )
}

fn stuck(net: &Net, route: &Route) -> Option<Fault> {
    let stuck: Vec<_> = route
        .counts_on
        .iter()
        .copied()
        .filter(|port| port.state == State::Stuck)
        .collect();
    let finding = blame(
        net,
        format!(
            "{} has a cable but is not active, so the step gets less bandwidth",
            list(&stuck)
        ),
        &stuck,
    );
    (!stuck.is_empty() && net.needs.ports.is_none()).then(|| {
        Finding {
            level: Level::Warn,
            ..finding
        }
        .concerning(Concern::Fabric(route.stack))
    })
}

fn no_native_device(net: &Net, route: &Route) -> Option<Fault> {
    route
        .obstacles
        .iter()
        .find(|obstacle| matches!(obstacle, Obstacle::NoNativeDevice))?;
    let port = *route.takes().first()?;
    let (file, access) = port.native.as_ref()?;
    let message = "PSM2 cannot open the Omni-Path device, so MPI would lose the fabric".into();
    let mut finding = blame_files(
        net,
        message,
        port,
        file,
        access,
        "admins: check the hfi1 driver and its udev rules",
    );
    if finding.owner == Owner::Job {
        finding = finding.fix(format!("give the container {file}"));
    }
    Some(
        finding
            .about(Subject::devices([file]))
            .concerning(Concern::Fabric(route.stack)),
    )
}

fn named_but_unusable(net: &Net, route: &Route) -> Option<Fault> {
    let network = net.network;
    let (all, name, entries) = match route.layer {
        Layer::Nccl => (&network.nccl, "NCCL_IB_HCA", nccl::named_ports(network)),
        Layer::Ucx => (
            &network.ucx.settings,
            "UCX_NET_DEVICES",
            ucx::named_ports(network),
        ),
        _ => return None,
    };
    let setting = all.get(name)?;
    let others_work = !route.takes().is_empty() || network.fabric.hidden_ports > 0;
    let broken = entries
        .into_iter()
        .filter(|ports| !ports.iter().any(|port| port.usable()))
        .flatten();
    // A list may be written for the best-equipped nodes.
    let is_missed = |port: &&Port| !others_work || net.forecast.ports.role(port) == Role::Fabric;
    let broken: Vec<_> = broken.filter(is_missed).collect();
    let mut finding = blame(
        net,
        format!("{setting} names {}, which cannot be used", list(&broken)),
        &broken,
    );
    // NCCL passes over such a port. Where other nodes have it, the comparison of nodes refuses.
    finding.level = Level::fail_if(route.layer == Layer::Ucx || !others_work);
    let fault = finding
        .concerning(Concern::Steering(route.stack))
        .doubtful_if(settings::may_be_overridden(setting, all));
    (!broken.is_empty()).then_some(fault)
}

fn uneven(net: &Net, route: &Route) -> Option<Fault> {
    let usable = route
        .counts_on
        .iter()
        .copied()
        .filter(|port| port.usable() && net.needs.rate.is_none());
    by_link(usable).into_values().find_map(|ports| {
        let best = ports.iter().filter_map(|port| port.gbps()).reduce(f64::max)?;
        let slow: Vec<_> = ports.iter().filter(|port| port.gbps().is_some_and(|gbps| gbps < best)).collect();
        let rates = list(slow.iter().map(|port| format!("{port} runs at {}", rate(port))));
        let finding = Finding::warn(
            Id::RdmaSlow,
            Owner::Node,
            format!("{rates}, while other ports run at {} Gb/s", decimal(best)),
        )
        .fix(
            "leave it out with NCCL_IB_HCA or UCX_NET_DEVICES (admins: check the cable and the switch port)",
        );
        (!slow.is_empty())
            .then(|| finding.about(Subject::devices(slow)).concerning(Concern::Fabric(route.stack)))
    })
}

fn mixed(net: &Net, route: &Route) -> Option<Fault> {
    let may_use_nccl =
        route.layer == Layer::Nccl && (route.stands_for_the_job() || net.workload.blind.is_some());
    let links = by_link(
        route
            .selected
            .iter()
            .copied()
            .filter(|port| may_use_nccl && port.usable() && nccl::can_drive(port)),
    );
    let (link, best) = links
        .iter()
        .max_by_key(|(link, ports)| (ports.len(), **link == Link::InfiniBand))
        .filter(|_| links.len() > 1)?;
    // For each GPU, NCCL takes the fastest of the nearest ports. It also joins the ports of one card.
    let is_rival = |other: &&Port| {
        best.iter().any(|port| {
            other.gbps() >= port.gbps() || other.page.is_some() && other.page == port.page
        })
    };
    let has_rival = links
        .values()
        .flatten()
        .filter(|other| other.link != *link)
        .any(is_rival);
    let names: Vec<_> = best.iter().map(ToString::to_string).collect();
    let kinds = links
        .keys()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(" and ");
    let owner = if route.stands_for_the_job() {
        Owner::Job
    } else {
        Owner::Site
    };
    let finding = Finding::warn(
        Id::RdmaMixed,
        owner,
        format!("NCCL may use both {kinds} ports, which cannot connect to each other"),
    )
    .fix(format!("set NCCL_IB_HCA=={}", names.join(",")))
    .about(Subject::Setting("NCCL_IB_HCA".into()))
    .audience(if has_rival {
        Audience::ByLevel
    } else {
        Audience::ReportOnly
    });
    Some(finding.concerning(Concern::Steering(route.stack)))
}

fn empty_gid(net: &Net, route: &Route) -> Option<Fault> {
    let (all, name) = match route.layer {
        Layer::Nccl => (&net.network.nccl, "NCCL_IB_GID_INDEX"),
        Layer::Ucx => (&net.network.ucx.settings, "UCX_IB_GID_INDEX"),
        _ => return None,
    };
    let (setting, index, ports) = (all.get(name)?, all.gid_index(name)?, route.takes());
    let empty: Vec<_> = ports
        .iter()
        .filter(|port| port.gids.get(&index) == Some(&Ok(false)))
        .collect();
    // Beside working ports, the library may never come to use this one.
    let level = Level::fail_if(empty.len() == ports.len());
    let is_meant = !route.counts_on.is_empty()
        || route.provider.is_some() && route.evidence >= Evidence::Called
        || ports.iter().any(|port| port.is_mellanox());
    let finding = settings::about(
        net,
        Id::RdmaGid,
        level,
        setting,
        format!(
            "{setting} is an empty entry in the GID table of {}",
            list(&empty)
        ),
    )
    .cause("the entries follow the interface's addresses, and differ between nodes")
    .fix(format!(
        "unset {name}; NCCL 2.21 and later, and UCX, choose the entry automatically"
    ));
    let fault = finding
        .concerning(Concern::Steering(route.stack))
        .doubtful_if(settings::may_be_overridden(setting, all));
    (!empty.is_empty() && is_meant).then_some(fault)
}

fn unreadable(net: &Net) -> Vec<Fault> {
    let ports = || {
        net.network
            .fabric
            .ports
            .iter()
            .filter(|port| port.is_active())
    };
    let access = ports().find_map(|port| {
        if let Access::Unknown(error) = &port.access {
            Some(error)
        } else {
            None
        }
    });
    let errors: [(Id, Option<&Unreadable>); 3] = [
        (
            Id::RdmaMissing,
            net.network.fabric.unreadable.first().or(access),
        ),
        (
            Id::RdmaSlow,
            ports().find_map(|port| port.rate.as_ref().err()),
        ),
        (
            Id::RdmaGid,
            ports()
                .flat_map(|port| port.gids.values())
                .find_map(|gid| gid.as_ref().err()),
        ),
    ];
    let unknown = |(id, error): (Id, Option<&Unreadable>)| {
        let subject = Subject::devices([excerpt(&error?.path.to_string_lossy())]);
        Some(
            Finding::unknown(id, error?)
                .about(subject)
                .concerning(Concern::Network),
        )
    };
    errors.into_iter().filter_map(unknown).collect()
}

fn describe(net: &Net) -> Option<Finding> {
    let ports = &net.forecast.ports;
    if net.network.fabric.ports.is_empty() {
        let finding = Finding::skip(
            Id::RdmaMissing,
            "no RDMA hardware, so traffic between nodes would use TCP",
        );
        return (net.network.fabric.hidden_ports == 0).then_some(finding);
    }
    let (usable, unusable): (Vec<_>, Vec<_>) = ports.all().partition(|port| port.usable());
    let mut parts = Vec::new();
    parts.extend((!usable.is_empty()).then(|| {
        format!(
            "{}, {}",
            count(usable.len(), "usable port"),
            groups(&usable)
        )
    }));
    parts.extend(
        (!unusable.is_empty()).then(|| format!("down or not accessible: {}", list(&unusable))),
    );
    let is_only_fabric = ports.all().all(|port| ports.role(port) == Role::Fabric);
    for (role, what) in [
        (Role::Side, "storage or front end"),
        (Role::Ordinary, "ordinary network card"),
        (Role::Uncabled, "never cabled"),
        (Role::Management, "switch management"),
    ] {
        let names = ports
            .with_role(role)
            .next()
            .map(|_| list(ports.with_role(role)));
        parts.extend(names.map(|names| format!("not the fabric ({what}): {names}")));
    }
    let level = if usable.is_empty() {
        Level::Skip
    } else {
        Level::Ok
    };
    (!usable.is_empty() || !is_only_fabric)
        .then(|| Finding::new(Id::RdmaPortDown, level, Owner::Job, parts.join("; ")))
}
