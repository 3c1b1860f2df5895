//! The libraries between each stack and the fabric are there, so that it does not fall back to TCP.

use super::case::{Concern, Concerning, Fault, Net, owner_of_users_software};
use crate::forecast::{Layer, Obstacle, Route, Transport};
use crate::probe::rdma::Link;
use crate::probe::verbs::{Layout, Provider};
use crate::workload::Stack;
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Finding, Id, Owner, Subject};

pub const INSTALL_VERBS: &str =
    "install libibverbs1 and ibverbs-providers (Debian, Ubuntu), or libibverbs (RHEL, SUSE)";

pub fn is_libibverbs(name: &str) -> bool {
    name.starts_with("libibverbs.")
}

pub fn check(net: &Net) -> Vec<Fault> {
    // A program that will not start has one fault, and that is reported with its other libraries.
    let missing = &net.workload.missing;
    if missing.iter().any(|missing| is_libibverbs(&missing.name)) {
        return Vec::new();
    }
    let mut faults = Vec::new();
    for route in net.forecast.jobs_routes() {
        if !route.counts_on.is_empty() {
            for obstacle in &route.obstacles {
                faults.extend(missing_piece(net, route, obstacle));
            }
            faults.extend(mpi_on_tcp(net, route));
            if let Some(error) = route.doubt {
                let finding = Finding::unknown(Id::RdmaProvider, error);
                faults.push(finding.concerning(Concern::Library(route.stack)));
            }
        }
        faults.extend(Concern::Any.for_all(describe(net, route)));
    }
    faults
}

fn missing_piece(net: &Net, route: &Route, obstacle: &Obstacle) -> Option<Fault> {
    let fault = match *obstacle {
        Obstacle::NoLibibverbs(name) => no_libibverbs(net, route, name),
        Obstacle::NoUcxModule(name) => no_ucx_module(net, route, name),
        Obstacle::NoProvider {
            name,
            state,
            layout,
        } => no_provider(net, route, name, state, layout),
        Obstacle::NoPlugin(link) => no_plugin(net, route, link)?,
        _ => return None,
    };
    Some(fault.doubtful_if(net.network.libraries.is_doubtful))
}

/// Says what the program would do without the library.
fn consequence(route: &Route) -> &'static str {
    if route.stack == Stack::Verbs {
        return "would find no RDMA device";
    }
    if route.transport == Transport::Nothing {
        return "would not start";
    }
    "would fall back to TCP"
}

fn with_consequence(net: &Net, route: &Route, what: &str) -> String {
    format!("{what}, so {} {}", net.workload.name, consequence(route))
}

fn no_libibverbs(net: &Net, route: &Route, name: &str) -> Fault {
    let message = with_consequence(net, route, &format!("{} does not resolve", excerpt(name)));
    Finding::fail(Id::RdmaLibrary, net.surroundings.installer(), message)
        .about(Subject::Library(excerpt(name)))
        .fix(INSTALL_VERBS)
        .concerning(Concern::Library(route.stack))
}

fn no_ucx_module(net: &Net, route: &Route, name: &str) -> Fault {
    // That UCX may well be the user's own.
    let owner = owner_of_users_software(net.surroundings);
    let message = with_consequence(net, route, "UCX cannot load its verbs module");
    Finding::fail(Id::RdmaLibrary, owner, message)
        .about(Subject::Library(excerpt(name)))
        .cause(format!("{} is missing", excerpt(name)))
        .fix("install UCX with its IB module (ucx-ib on RHEL), in ucx/ beside libucs")
        .concerning(Concern::Library(route.stack))
}

fn no_provider(net: &Net, route: &Route, name: &str, state: &Provider, layout: &Layout) -> Fault {
    let is_the_systems = layout.config_dir.starts_with("/etc") && !layout.is_users;
    let owner = if is_the_systems {
        net.surroundings.installer()
    } else {
        owner_of_users_software(net.surroundings)
    };
    let ports = route.takes();
    let what = format!("libibverbs has no provider for {}", list(&ports));
    // libfabric may have its own copy of EFA's provider.
    let may_be_built_in = ports.iter().any(|port| port.link == Link::Efa);
    Finding::fail(Id::RdmaProvider, owner, with_consequence(net, route, &what))
        .about(Subject::Library(excerpt(name)))
        .cause(why_no_provider(name, state, layout))
        .fix("install ibverbs-providers, of the same rdma-core release as libibverbs")
        .concerning(Concern::Library(route.stack))
        .doubtful_if(may_be_built_in)
}

fn no_plugin(net: &Net, route: &Route, link: Link) -> Option<Fault> {
    // If NCCL_NET asks for the plugin, that is the finding.
    if route.transport == Transport::Nothing {
        return None;
    }
    let plugin = excerpt(&net.network.libraries.nccl_plugin.as_ref()?.name);
    let message = format!(
        "NCCL has no network plugin for {link}, so it {}",
        consequence(route)
    );
    let cause = format!(
        "{plugin}, or a library that it needs, is not in any directory that the loader searches"
    );
    let owner = owner_of_users_software(net.surroundings);
    let fault = Finding::fail(Id::RdmaLibrary, owner, message)
        .about(Subject::Library(plugin))
        .cause(cause)
        .fix("install aws-ofi-nccl, and add its lib directory to LD_LIBRARY_PATH")
        .concerning(Concern::Library(route.stack));
    let wanted = net.network.nccl.value("NCCL_NET_PLUGIN");
    let is_turned_off = wanted.is_some_and(|list| list.eq_ignore_ascii_case("none"));
    Some(fault.doubtful_if(is_turned_off))
}

fn why_no_provider(name: &str, state: &Provider, layout: &Layout) -> String {
    match state {
        Provider::OtherAbi(file) => {
            format!(
                "it loads only lib{name}-rdmav{}.so, but the installed file is {}",
                layout.abi,
                excerpt(file)
            )
        }
        Provider::Missing(file) => format!("{} is missing", excerpt(file)),
        _ => format!(
            "no file in {} says `driver {name}`",
            layout.config_dir.display()
        ),
    }
}

fn mpi_on_tcp(net: &Net, route: &Route) -> Option<Fault> {
    let rdma_works = route.counts_on.iter().any(|port| port.usable());
    if route.layer != Layer::Sockets || route.is_incidental || !rdma_works {
        return None;
    }
    let mpi = net.workload.known_mpi()?;
    let Explanation { cause, fix } = route.obstacles.iter().find_map(why_tcp)?;
    let message = format!("{mpi} will use TCP between nodes, although RDMA works here");
    let finding = Finding::warn(Id::MpiTransport, Owner::Job, message)
        .cause(cause)
        .fix(fix);
    Some(finding.concerning(Concern::Steering(Stack::Mpi)))
}

struct Explanation {
    cause: String,
    fix: String,
}

fn why_tcp(obstacle: &Obstacle) -> Option<Explanation> {
    let explanation = match obstacle {
        // UCX's own settings have findings of their own.
        Obstacle::ChoseTcp(setting) if setting.name.starts_with("UCX_") => return None,
        Obstacle::ChoseTcp(setting) if setting.name == "pml" => {
            let prefix = if setting.file.is_none() {
                "OMPI_MCA_"
            } else {
                ""
            };
            Explanation {
                cause: format!("{prefix}{setting} turns UCX off"),
                fix: "set OMPI_MCA_pml=ucx".into(),
            }
        }
        Obstacle::ChoseTcp(setting) => {
            let prefix = if setting.name.starts_with("mtl_") {
                "OMPI_MCA_"
            } else {
                ""
            };
            Explanation {
                cause: setting.to_string(),
                fix: format!("unset {prefix}{}", setting.name),
            }
        }
        Obstacle::PassesOverUcx => Explanation {
            cause: "it chooses UCX by default only on Mellanox adapters".into(),
            fix: "set OMPI_MCA_pml=ucx".into(),
        },
        Obstacle::BuiltForTcp => Explanation {
            cause: "it was built without UCX or libfabric, or has them turned off".into(),
            fix: "use an MPI that was built with UCX or libfabric".into(),
        },
        _ => return None,
    };
    Some(explanation)
}

fn describe(net: &Net, route: &Route) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(name) = route.provider {
        let message = format!("libibverbs loads its {name} provider");
        findings.push(Finding::ok(Id::RdmaProvider, message));
    }
    if route.layer == Layer::Nccl
        && !route.forgoes_rdma()
        && let Some(plugin) = &net.network.libraries.nccl_plugin
        && let Some(path) = &plugin.found
        && let Some(port) = route.takes().first()
    {
        let path = excerpt(&path.to_string_lossy());
        let message = format!("NCCL reaches {} through {path}", port.link);
        findings.push(Finding::ok(Id::RdmaLibrary, message));
    }
    findings
}
