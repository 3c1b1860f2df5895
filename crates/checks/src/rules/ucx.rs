//! UCX's settings leave it a way to other nodes, and the fabric.

use super::case::{Concern, Concerning, Fault, Net};
use super::settings::{self, Slip, about, may_be_overridden};
use crate::forecast::{Layer, Obstacle, Route, ucx};
use crate::workload::settings::Setting;
use protocol::finding::text::list;
use protocol::finding::{Finding, Id, Level, Subject};

pub fn check(net: &Net) -> Vec<Fault> {
    let all = &net.network.ucx.settings;
    let mut faults = Vec::new();
    for route in &net.forecast.routes {
        faults.extend(
            route
                .obstacles
                .iter()
                .filter_map(|obstacle| explain(net, route, obstacle)),
        );
        if route.layer == Layer::Ucx {
            faults.extend(settings::unreadable(Id::UcxEnv, route.stack, all));
            faults.extend(
                needs_newer_ucx(net)
                    .map(|finding| finding.concerning(Concern::Steering(route.stack))),
            );
            faults.extend(settings::slips(net, Id::UcxEnv, route.stack, all, &faults));
        }
    }
    if all.all().next().is_some() {
        let message = match net
            .forecast
            .routes
            .iter()
            .find(|route| route.layer == Layer::Ucx)
        {
            Some(route) if route.obstacles.is_empty() && !route.takes().is_empty() => {
                format!("UCX would use {}", list(route.takes()))
            }
            Some(_) => "UCX would use no RDMA port".into(),
            None => "this program does not use UCX".into(),
        };
        let finding = Finding::ok(
            Id::UcxEnv,
            format!("{message}; its settings: {}", list(all.all())),
        );
        faults.push(
            finding
                .about(Subject::aspect("settings"))
                .concerning(Concern::Any),
        );
    }
    faults
}

fn explain(net: &Net, route: &Route, obstacle: &Obstacle) -> Option<Fault> {
    let is_wasted = route
        .counts_on
        .iter()
        .any(|port| port.usable() && port.link.is_plain_verbs());
    let (setting, finding) = match *obstacle {
        Obstacle::LeavesNothing(setting) if route.layer == Layer::Ucx => {
            (setting, nothing_left(net, setting))
        }
        // Open MPI does without UCX.
        Obstacle::LeavesNothing(setting) if route.layer == Layer::Sockets && is_wasted => {
            let message =
                format!("{setting} stops UCX from reaching other nodes, so MPI will use TCP");
            (
                setting,
                Finding {
                    level: Level::Warn,
                    message,
                    ..nothing_left(net, setting)
                },
            )
        }
        Obstacle::ChoseTcp(ref setting) if setting.name.starts_with("UCX_") && is_wasted => {
            (setting, tcp_by_choice(net, setting))
        }
        _ => return None,
    };
    Some(
        finding
            .concerning(Concern::Steering(route.stack))
            .doubtful_if(may_be_overridden(setting, &net.network.ucx.settings)),
    )
}

fn nothing_left(net: &Net, setting: &Setting) -> Finding {
    let network = net.network;
    let fail = |what: &str| {
        about(
            net,
            Id::UcxEnv,
            Level::Fail,
            setting,
            format!("{setting} {what}"),
        )
    };
    let transports = network.ucx.settings.get("UCX_TLS");
    if setting.name == "UCX_TLS" {
        let finding =
            fail("gives UCX no transport that can reach another node").fix("unset UCX_TLS");
        return match network.ucx.settings.get("UCX_NET_DEVICES") {
            Some(devices) => finding.cause(format!(
                "none of these transports works on the devices that {devices} selects"
            )),
            None if network.fabric.ports.iter().any(ucx::can_drive) => finding,
            None => {
                finding.cause("it leaves out tcp, and this node has no RDMA port that UCX can use")
            }
        };
    }
    let mut finding = fail("selects no device, so UCX cannot reach other nodes");
    finding.cause = Slip::of(setting).map(|slip| slip.to_string());
    if let Some(transports) = transports.filter(|_| ucx::selects_a_port(network)) {
        return finding
            .cause(format!(
                "{transports} allows no RDMA, and the list of devices has no interface for TCP"
            ))
            .fix("unset UCX_TLS");
    }
    if let (Some(spelled_out), Some((major, minor))) =
        (ucx::with_ports(network), network.ucx.version)
    {
        return finding
            .cause(format!(
                "UCX {major}.{minor} needs the port number after the device name"
            ))
            .fix(format!("set UCX_NET_DEVICES={spelled_out}"));
    }
    let ports = network
        .fabric
        .ports
        .iter()
        .filter(|port| port.usable() && ucx::can_drive(port))
        .map(ToString::to_string);
    let others = network
        .interfaces
        .iter()
        .flatten()
        .filter(|interface| interface.running && !interface.is_loopback());
    finding.fix(format!(
        "unset UCX_NET_DEVICES, or choose from {}",
        list(ports.chain(others.map(|interface| interface.name.clone())))
    ))
}

fn needs_newer_ucx(net: &Net) -> Option<Finding> {
    let setting = net
        .network
        .ucx
        .settings
        .get("UCX_NET_DEVICES")
        .filter(|_| net.network.ucx.version.is_none())?;
    let spelled_out = ucx::with_ports(net.network)?;
    let message = format!("{setting} has no port number, so it selects no device before UCX 1.21");
    Some(
        about(net, Id::UcxEnv, Level::Warn, setting, message)
            .fix(format!("set UCX_NET_DEVICES={spelled_out}")),
    )
}

fn tcp_by_choice(net: &Net, setting: &Setting) -> Finding {
    let mut finding = about(
        net,
        Id::UcxEnv,
        Level::Warn,
        setting,
        format!("{setting} makes UCX use TCP, although RDMA works here"),
    );
    finding.cause = (setting.name == "UCX_NET_DEVICES")
        .then(|| "an interface name, even ib0, means TCP; RDMA devices look like mlx5_0:1".into());
    finding.fix(format!("unset {}", setting.name))
}
