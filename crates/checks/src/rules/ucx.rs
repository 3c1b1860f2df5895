//! UCX's settings leave it a way to other nodes, and the fabric.

use super::case::{Concern, Concerning, Fault, Net};
use super::settings::{self, Slip, about, may_be_overridden};
use crate::forecast::{Layer, Obstacle, Route, ucx};
use crate::probe::Network;
use crate::workload::settings::Setting;
use protocol::finding::text::list;
use protocol::finding::{Finding, Id, Level, Subject};

pub fn check(net: &Net) -> Vec<Fault> {
    let all = &net.network.ucx.settings;
    let mut faults = Vec::new();
    for route in &net.forecast.routes {
        for obstacle in &route.obstacles {
            faults.extend(explain(net, route, obstacle));
        }
        if route.layer == Layer::Ucx {
            faults.extend(settings::unreadable(Id::UcxEnv, route.stack, all));
            if let Some(finding) = needs_newer_ucx(net) {
                faults.push(finding.concerning(Concern::Steering(route.stack)));
            }
            faults.extend(settings::slips(net, Id::UcxEnv, route.stack, all, &faults));
        }
    }
    if all.all().next().is_some() {
        let message = format!("{}; its settings: {}", describe(net), list(all.all()));
        let finding = Finding::ok(Id::UcxEnv, message).about(Subject::aspect("settings"));
        faults.push(finding.concerning(Concern::Any));
    }
    faults
}

fn describe(net: &Net) -> String {
    let routes = &net.forecast.routes;
    let Some(route) = routes.iter().find(|route| route.layer == Layer::Ucx) else {
        return "this program does not use UCX".into();
    };
    let ports = route.takes();
    if !route.obstacles.is_empty() || ports.is_empty() {
        return "UCX would use no RDMA port".into();
    }
    format!("UCX would use {}", list(ports))
}

fn explain(net: &Net, route: &Route, obstacle: &Obstacle) -> Option<Fault> {
    let setting = obstacle.setting()?;
    let rdma_works = route
        .counts_on
        .iter()
        .any(|port| port.usable() && port.link.is_plain_verbs());
    let finding = match obstacle {
        Obstacle::LeavesNothing(_) if route.layer == Layer::Ucx => nothing_left(net, setting),
        // Open MPI does without UCX.
        Obstacle::LeavesNothing(_) if route.layer == Layer::Sockets && rdma_works => Finding {
            level: Level::Warn,
            message: format!("{setting} stops UCX from reaching other nodes, so MPI will use TCP"),
            ..nothing_left(net, setting)
        },
        Obstacle::ChoseTcp(_) if setting.name.starts_with("UCX_") && rdma_works => {
            tcp_by_choice(net, setting)
        }
        _ => return None,
    };
    let fault = finding.concerning(Concern::Steering(route.stack));
    Some(fault.doubtful_if(may_be_overridden(setting, &net.network.ucx.settings)))
}

fn nothing_left(net: &Net, setting: &Setting) -> Finding {
    if setting.name == "UCX_TLS" {
        no_transport(net, setting)
    } else {
        no_device(net, setting)
    }
}

fn no_transport(net: &Net, setting: &Setting) -> Finding {
    let message = format!("{setting} gives UCX no transport that can reach another node");
    let finding = about(net, Id::UcxEnv, Level::Fail, setting, message).fix("unset UCX_TLS");
    if let Some(devices) = net.network.ucx.settings.get("UCX_NET_DEVICES") {
        return finding.cause(format!(
            "none of these transports works on the devices that {devices} selects"
        ));
    }
    if !net.network.fabric.ports.iter().any(ucx::can_drive) {
        return finding.cause("it leaves out tcp, and this node has no RDMA port that UCX can use");
    }
    finding
}

fn no_device(net: &Net, setting: &Setting) -> Finding {
    let network = net.network;
    let message = format!("{setting} selects no device, so UCX cannot reach other nodes");
    let mut finding = about(net, Id::UcxEnv, Level::Fail, setting, message);
    if let Some(transports) = network.ucx.settings.get("UCX_TLS")
        && ucx::selects_a_port(network)
    {
        let cause = format!(
            "{transports} allows no RDMA, and the list of devices has no interface for TCP"
        );
        return finding.cause(cause).fix("unset UCX_TLS");
    }
    if let Some(spelled_out) = ucx::with_ports(network)
        && let Some((major, minor)) = network.ucx.version
    {
        let cause = format!("UCX {major}.{minor} needs the port number after the device name");
        return finding
            .cause(cause)
            .fix(format!("set UCX_NET_DEVICES={spelled_out}"));
    }
    finding.cause = Slip::of(setting).map(|slip| slip.to_string());
    let choices = list(working_devices(network));
    finding.fix(format!("unset UCX_NET_DEVICES, or choose from {choices}"))
}

/// The ports and interfaces that `UCX_NET_DEVICES` could name.
fn working_devices(network: &Network) -> Vec<String> {
    let mut names = Vec::new();
    for port in &network.fabric.ports {
        if port.usable() && ucx::can_drive(port) {
            names.push(port.to_string());
        }
    }
    for interface in network.interfaces.as_deref().unwrap_or_default() {
        if interface.running && !interface.is_loopback() {
            names.push(interface.name.clone());
        }
    }
    names
}

/// Warns of a list that only a new UCX understands, if the version of UCX is unknown.
fn needs_newer_ucx(net: &Net) -> Option<Finding> {
    if net.network.ucx.version.is_some() {
        return None;
    }
    let setting = net.network.ucx.settings.get("UCX_NET_DEVICES")?;
    let spelled_out = ucx::with_ports(net.network)?;
    let message = format!("{setting} has no port number, so it selects no device before UCX 1.21");
    let finding = about(net, Id::UcxEnv, Level::Warn, setting, message);
    Some(finding.fix(format!("set UCX_NET_DEVICES={spelled_out}")))
}

fn tcp_by_choice(net: &Net, setting: &Setting) -> Finding {
    let message = format!("{setting} makes UCX use TCP, although RDMA works here");
    let finding = about(net, Id::UcxEnv, Level::Warn, setting, message)
        .fix(format!("unset {}", setting.name));
    if setting.name == "UCX_NET_DEVICES" {
        return finding
            .cause("an interface name, even ib0, means TCP; RDMA devices look like mlx5_0:1");
    }
    finding
}
