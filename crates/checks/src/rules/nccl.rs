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
        for obstacle in &route.obstacles {
            faults.extend(explain(net, route, obstacle));
        }
        faults.extend(nccl_interface::check(net, route));
        faults.extend(settings::slips(net, Id::NcclEnv, Stack::Nccl, all, &faults));
        faults.extend(switch_in_words(net));
        if net.may_take(route) {
            faults.extend(Concern::Any.for_all(describe(net, route)));
        }
    }
    if all.all().next().is_some() {
        let message = format!("NCCL's settings: {}", list(all.all()));
        let finding = Finding::ok(Id::NcclEnv, message).about(Subject::aspect("settings"));
        faults.push(finding.concerning(Concern::Any));
    }
    faults
}

fn explain(net: &Net, route: &Route, obstacle: &Obstacle) -> Option<Fault> {
    let fault = match obstacle {
        Obstacle::LeavesNothing(setting) => no_network(net, setting),
        Obstacle::SelectsNoPort(setting) => no_adapter(net, route, setting),
        Obstacle::ChoseTcp(setting) => tcp_by_choice(net, route, setting)?,
        _ => return None,
    };
    let setting = obstacle.setting()?;
    Some(fault.doubtful_if(may_be_overridden(setting, &net.network.nccl)))
}

fn tcp_by_choice(net: &Net, route: &Route, setting: &Setting) -> Option<Fault> {
    let rdma_works = route.counts_on.iter().any(|port| port.usable());
    if route.transport == Transport::Nothing || !rdma_works {
        return None;
    }
    let message = format!("{setting} makes NCCL use TCP, although RDMA works here");
    let level = Level::fail_if(net.needs.fabric());
    let finding =
        about(net, Id::NcclEnv, level, setting, message).fix(format!("unset {}", setting.name));
    Some(finding.concerning(STEERING))
}

fn no_network(net: &Net, setting: &Setting) -> Fault {
    let network = net.network;
    let message = format!("{setting} leaves NCCL without a network, so it will not start");
    let finding = about(net, Id::NcclEnv, Level::Fail, setting, message);

    let needs_a_plugin = !setting.value.eq_ignore_ascii_case("ib");
    if needs_a_plugin && let Some(plugin) = &network.libraries.nccl_plugin {
        let cause = match Slip::of(setting) {
            Some(slip) => slip.to_string(),
            None => format!(
                "that network needs a plugin, and the loader does not find {}",
                excerpt(&plugin.name)
            ),
        };
        // RCCL has further networks built in, such as ROCM-IB.
        let may_be_built_in = setting.value.contains("IB-") || setting.value.contains("-IB");
        let nccl_is_unseen = net.workload.blind.is_some() && !net.workload.loads(Stack::Nccl);
        let may_be_found =
            network.libraries.is_doubtful || nccl_is_unseen || net.launch.has_task_prolog;
        return finding
            .cause(cause)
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
    let message = format!("{setting} selects no adapter, so NCCL {consequence}");
    let rule = "NCCL matches the start of an adapter's name, with no wildcards; ib0 and eth0 are interfaces, not adapters";
    let cause = match Slip::of(setting) {
        Some(slip) => slip.to_string(),
        None => rule.into(),
    };
    let adapters = list(route.takes().iter().map(|port| &port.device));
    about(net, Id::NcclEnv, Level::Fail, setting, message)
        .cause(cause)
        .fix(format!("unset NCCL_IB_HCA, or choose from {adapters}"))
        .concerning(STEERING)
}

/// Reports `NCCL_IB_DISABLE=true` and the like.
fn switch_in_words(net: &Net) -> Option<Fault> {
    let setting = net.network.nccl.get("NCCL_IB_DISABLE")?;
    if !setting.value.starts_with(['t', 'T', 'y', 'Y']) {
        return None;
    }
    let message = format!("{setting} has no effect: NCCL reads only numbers");
    let finding = about(net, Id::NcclEnv, Level::Warn, setting, message);
    Some(finding.fix("set it to 1, or unset it").concerning(SETTING))
}

fn describe(net: &Net, route: &Route) -> Vec<Finding> {
    let mut findings = Vec::new();
    let is_kept_off = route.obstacles.iter().any(Obstacle::is_a_setting);
    let ports: Vec<_> = route
        .selected
        .iter()
        .filter(|port| port.usable() && nccl::can_drive(port))
        .collect();
    if !is_kept_off && !ports.is_empty() {
        let message = format!("NCCL would use {}", list(ports));
        findings.push(Finding::ok(Id::NcclEnv, message));
    }
    if let Some(path) = &net.workload.nccl_path {
        let message = format!("{} loads NCCL from {}", net.workload.name, excerpt(path));
        findings.push(Finding::ok(Id::NcclEnv, message).about(Subject::aspect("library")));
    }
    findings
}
