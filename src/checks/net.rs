//! The network namespace, and slips of the pen that NCCL and UCX take literally.

use super::Scope;
use crate::finding::text::list;
use crate::finding::{Finding, Id, Level, Owner};
use crate::probe::rdma::Link;
use crate::probe::settings::{Setting, Settings};

const LISTS: [&str; 4] = ["NCCL_IB_HCA", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES", "UCX_TLS"];

pub fn check(scope: &Scope) -> Vec<Finding> {
    let Some(network) = &scope.facts.network else { return Vec::new() };
    let interfaces = match &network.interfaces {
        Ok(interfaces) => interfaces,
        Err(error) => return vec![Finding::unknown(Id::NetInterface, error)],
    };
    let states =
        list(interfaces.iter().map(|interface| {
            format!("{} ({})", interface.name, if interface.running { "up" } else { "down" })
        }));
    let of_bundle = scope.facts.launch.bundle.as_ref().is_some_and(|bundle| bundle.has_own_network);
    let cut_off =
        of_bundle || interfaces.iter().all(|interface| interface.is_loopback() || interface.is_tunnel_out);
    let has_roce = network.fabric.ports.iter().any(|port| port.link == Link::Ethernet && port.active);
    let seen = if of_bundle {
        "the bundle has a network namespace of its own".into()
    } else {
        format!("this network namespace has only {states}")
    };
    vec![match (cut_off, has_roce, scope.spans_nodes()) {
        (false, ..) => Finding::ok(Id::NetNamespace, format!("interfaces: {states}")),
        (true, false, false) => {
            Finding::ok(Id::NetNamespace, format!("{seen}, which is enough for one node"))
        }
        (true, ..) => {
            let consequence = if has_roce {
                "RoCE needs the host's interfaces"
            } else {
                "other nodes may not be able to reach it"
            };
            // Otherwise this is slurmd's own network, as in a Kubernetes pod.
            let is_the_jobs = of_bundle || !scope.facts.launch.in_plugin();
            Finding::warn(
                Id::NetNamespace,
                if is_the_jobs { Owner::Job } else { Owner::Site },
                format!("{seen}; {consequence}"),
            )
            .fix("give the container the host's network: --network=host")
        }
    }]
}

/// Why the library will not read this as its writer meant it.
pub fn slip(setting: &Setting) -> Option<&'static str> {
    let Setting { name, value, .. } = setting;
    Some(match () {
        () if name.trim_start().starts_with("export ") => {
            "this is no shell script: the name is read with `export` in front, and ignored"
        }
        () if name.starts_with('\u{feff}') => {
            "the file starts with a byte-order mark, which becomes part of the name"
        }
        () if name.trim() != name && !name.trim_start().starts_with('#') => {
            "spaces around the name become part of it, so it is ignored"
        }
        () if value.ends_with('\r') => {
            "the line ends in CRLF, and the carriage return becomes part of the value"
        }
        () if value.starts_with(['"', '\'']) => "the quotes become part of the value",
        () if value.contains(" #") && setting.file.is_some() => {
            "a comment after the value becomes part of it"
        }
        () if LISTS.contains(&name.as_str()) && value.contains([' ', '\t']) => {
            "a space becomes part of the name beside it, which then matches nothing"
        }
        () => return None,
    })
}

/// A warning for the first slip of each kind that `reported` does not already give as a cause.
pub fn slips(
    scope: &Scope,
    id: Id,
    settings: &Settings,
    library: &str,
    reported: &[Finding],
) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    for setting in settings.all().filter(|setting| setting.name.contains(library)) {
        let is_new = |cause: &&str| {
            !reported.iter().chain(&findings).any(|finding| finding.cause.as_deref() == Some(cause))
        };
        if let Some(cause) = slip(setting).filter(is_new) {
            let finding = scope.about(
                id,
                Level::Warn,
                setting,
                settings,
                format!("{library} will not read {setting} as it was meant"),
            );
            findings.push(
                finding.cause(cause).fix("write NAME=a,b with nothing around or between, and Unix line ends"),
            );
        }
    }
    findings
}
