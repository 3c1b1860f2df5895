//! NCCL's settings leave it the fabric.

use super::case::{Concern, Concerning, Fault, Net};
use super::nccl_interface;
use super::settings::{self, Slip, about, may_be_overridden};
use crate::forecast::{Obstacle, Route, Transport, nccl};
use crate::workload::Stack;
use crate::workload::settings::Setting;
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Finding, Id, Level, Subject};

const SETTING: Concern = Concern::Setting(Stack::Nccl);
const STEERING: Concern = Concern::Steering(Stack::Nccl);

pub fn check(net: &Net) -> Vec<Fault> {
    let all = &net.network.nccl;
    let mut faults = Vec::new();
    if let Some(route) = net.forecast.route(Stack::Nccl) {
        faults.extend(settings::unreadable(Id::NcclEnv, Stack::Nccl, all));
        faults.extend(
            route
                .obstacles
                .iter()
                .filter_map(|obstacle| explain(net, route, obstacle)),
        );
        faults.extend(nccl_interface::check(net, route));
        faults.extend(settings::slips(net, Id::NcclEnv, Stack::Nccl, all, &faults));
        faults.extend(switch_in_words(net));
        if route.stands_for_the_job() || net.workload.blind.is_some() {
            faults.extend(
                describe(net, route)
                    .into_iter()
                    .map(|finding| finding.concerning(Concern::Any)),
            );
        }
    }
    if all.all().next().is_some() {
        let finding = Finding::ok(Id::NcclEnv, format!("NCCL's settings: {}", list(all.all())));
        faults.push(
            finding
                .about(Subject::aspect("settings"))
                .concerning(Concern::Any),
        );
    }
    faults
}

fn explain(net: &Net, route: &Route, obstacle: &Obstacle) -> Option<Fault> {
    let (setting, fault) = match *obstacle {
        Obstacle::LeavesNothing(setting) => (setting, no_network(net, setting)),
        Obstacle::SelectsNoPort(setting) => (setting, no_adapter(net, route, setting)),
        Obstacle::ChoseTcp(ref setting)
            if route.transport != Transport::Nothing
                && route.counts_on.iter().any(|port| port.usable()) =>
        {
            let message = format!("{setting} makes NCCL use TCP, although RDMA works here");
            let finding = about(
                net,
                Id::NcclEnv,
                Level::fail_if(net.needs.fabric()),
                setting,
                message,
            );
            (
                setting,
                finding
                    .fix(format!("unset {}", setting.name))
                    .concerning(STEERING),
            )
        }
        _ => return None,
    };
    Some(fault.doubtful_if(may_be_overridden(setting, &net.network.nccl)))
}

fn no_network(net: &Net, setting: &Setting) -> Fault {
    let network = net.network;
    let finding = about(
        net,
        Id::NcclEnv,
        Level::Fail,
        setting,
        format!("{setting} leaves NCCL without a network, so it will not start"),
    );
    if let Some(plugin) = network
        .libraries
        .nccl_plugin
        .as_ref()
        .filter(|_| !setting.value.eq_ignore_ascii_case("ib"))
    {
        let cause = format!(
            "that network needs a plugin, and the loader does not find {}",
            excerpt(&plugin.name)
        );
        // RCCL has further networks built in, such as ROCM-IB.
        let may_be_built_in = setting.value.contains("IB-") || setting.value.contains("-IB");
        let may_be_found = network.libraries.is_doubtful
            || net.workload.blind.is_some() && !net.workload.loads(Stack::Nccl)
            || net.launch.has_task_prolog;
        return finding
            .cause(Slip::of(setting).map_or(cause, |slip| slip.to_string()))
            .fix("unset NCCL_NET, or add the plugin's directory to LD_LIBRARY_PATH")
            .concerning(SETTING)
            .doubtful_if(may_be_built_in || may_be_found);
    }
    let cause = match nccl::disabled_verbs(&network.nccl) {
        Some(_) => "NCCL_IB_DISABLE is set as well",
        None => "there is no InfiniBand or RoCE port that NCCL can use",
    };
    finding
        .cause(cause)
        .fix("unset NCCL_NET")
        .concerning(SETTING)
}

fn no_adapter(net: &Net, route: &Route, setting: &Setting) -> Fault {
    let consequence = if route.transport == Transport::Nothing {
        "will not start"
    } else {
        "would fall back to TCP"
    };
    let rule = "NCCL matches the start of an adapter's name, with no wildcards; ib0 and eth0 are interfaces, not adapters";
    about(
        net,
        Id::NcclEnv,
        Level::Fail,
        setting,
        format!("{setting} selects no adapter, so NCCL {consequence}"),
    )
    .cause(Slip::of(setting).map_or(rule.into(), |slip| slip.to_string()))
    .fix(format!(
        "unset NCCL_IB_HCA, or choose from {}",
        list(route.takes().iter().map(|port| &port.device))
    ))
    .concerning(STEERING)
}

fn switch_in_words(net: &Net) -> Option<Fault> {
    let setting = net
        .network
        .nccl
        .get("NCCL_IB_DISABLE")
        .filter(|setting| setting.value.starts_with(['t', 'T', 'y', 'Y']))?;
    let finding = about(
        net,
        Id::NcclEnv,
        Level::Warn,
        setting,
        format!("{setting} has no effect: NCCL reads only numbers"),
    );
    Some(finding.fix("set it to 1, or unset it").concerning(SETTING))
}

fn describe(net: &Net, route: &Route) -> Vec<Finding> {
    let is_kept_off = route.obstacles.iter().any(|obstacle| {
        matches!(
            obstacle,
            Obstacle::ChoseTcp(_) | Obstacle::SelectsNoPort(_) | Obstacle::LeavesNothing(_)
        )
    });
    let ports: Vec<_> = route
        .selected
        .iter()
        .filter(|port| port.usable() && nccl::can_drive(port) && !is_kept_off)
        .collect();
    let ports = (!ports.is_empty())
        .then(|| Finding::ok(Id::NcclEnv, format!("NCCL would use {}", list(ports))));
    let library = net.workload.nccl_path.as_ref().map(|path| {
        Finding::ok(
            Id::NcclEnv,
            format!("{} loads NCCL from {}", net.workload.name, excerpt(path)),
        )
        .about(Subject::aspect("library"))
    });
    ports.into_iter().chain(library).collect()
}
