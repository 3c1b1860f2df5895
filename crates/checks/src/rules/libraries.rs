//! The libraries between each stack and the fabric are there, so that it does not fall back to TCP.

use super::case::{Concern, Concerning, Fault, Net};
use crate::forecast::{Layer, Obstacle, Route, Transport};
use crate::probe::rdma::Link;
use crate::probe::verbs::{Layout, Provider};
use crate::workload::Stack;
use protocol::finding::text::{excerpt, list};
use protocol::finding::{Finding, Id, Owner, Subject};

pub const INSTALL_VERBS: &str =
    "install libibverbs1 and ibverbs-providers (Debian, Ubuntu), or libibverbs (RHEL, SUSE)";

pub fn check(net: &Net) -> Vec<Fault> {
    let mut faults = Vec::new();
    // A program that will not start has one fault, and that is reported with its other libraries.
    let starts = !net
        .workload
        .missing
        .iter()
        .any(|missing| missing.name.starts_with("libibverbs."));
    for route in net.forecast.jobs_routes().filter(|_| starts) {
        if !route.counts_on.is_empty() {
            faults.extend(
                route
                    .obstacles
                    .iter()
                    .filter_map(|obstacle| missing_piece(net, route, obstacle)),
            );
            faults.extend(mpi_on_tcp(net, route));
            faults.extend(route.doubt.map(|error| {
                Finding::unknown(Id::RdmaProvider, error).concerning(Concern::Library(route.stack))
            }));
        }
        faults.extend(
            describe(net, route)
                .into_iter()
                .map(|finding| finding.concerning(Concern::Any)),
        );
    }
    faults
}

fn missing_piece(net: &Net, route: &Route, obstacle: &Obstacle) -> Option<Fault> {
    let consequence = match route.transport {
        _ if route.stack == Stack::Verbs => "would find no RDMA device",
        Transport::Nothing => "would not start",
        _ => "would fall back to TCP",
    };
    let fail = |id, library: &str, what: String| {
        let message = format!("{what}, so {} {consequence}", net.workload.name);
        Finding::fail(id, net.surroundings.installer(), message)
            .about(Subject::Library(excerpt(library)))
    };
    let mut is_doubtful = net.network.libraries.is_doubtful;
    let finding = match *obstacle {
        Obstacle::NoLibibverbs(name) => fail(
            Id::RdmaLibrary,
            name,
            format!("{} does not resolve", excerpt(name)),
        )
        .fix(INSTALL_VERBS),
        Obstacle::NoUcxModule(name) => {
            let finding = fail(
                Id::RdmaLibrary,
                name,
                "UCX cannot load its verbs module".into(),
            )
            .cause(format!("{} is missing", excerpt(name)))
            .fix("install UCX with its IB module (ucx-ib on RHEL), in ucx/ beside libucs");
            // That UCX may well be the user's own.
            Finding {
                owner: users_or_images(net),
                ..finding
            }
        }
        Obstacle::NoProvider {
            name,
            state,
            layout,
        } => {
            // libfabric may have its own copy of EFA's provider.
            is_doubtful |= route.takes().iter().any(|port| port.link == Link::Efa);
            let finding = fail(
                Id::RdmaProvider,
                name,
                format!("libibverbs has no provider for {}", list(route.takes())),
            )
            .cause(why_no_provider(name, state, layout))
            .fix("install ibverbs-providers, of the same rdma-core release as libibverbs");
            let is_the_systems = layout.config_dir.starts_with("/etc") && !layout.is_users;
            Finding {
                owner: if is_the_systems {
                    finding.owner
                } else {
                    users_or_images(net)
                },
                ..finding
            }
        }
        // If NCCL_NET asks for the plugin, that is the finding.
        Obstacle::NoPlugin(link) if route.transport != Transport::Nothing => {
            let plugin = &net.network.libraries.nccl_plugin.as_ref()?.name;
            is_doubtful |= net
                .network
                .nccl
                .value("NCCL_NET_PLUGIN")
                .is_some_and(|list| list.eq_ignore_ascii_case("none"));
            let message = format!("NCCL has no network plugin for {link}, so it {consequence}");
            Finding::fail(Id::RdmaLibrary, users_or_images(net), message)
                .about(Subject::Library(excerpt(plugin)))
                .cause(format!(
                    "{}, or a library that it needs, is not in any directory that the loader searches",
                    excerpt(plugin)
                ))
                .fix("install aws-ofi-nccl, and add its lib directory to LD_LIBRARY_PATH")
        }
        _ => return None,
    };
    Some(
        finding
            .concerning(Concern::Library(route.stack))
            .doubtful_if(is_doubtful),
    )
}

fn users_or_images(net: &Net) -> Owner {
    if net.surroundings.in_container() {
        Owner::Image
    } else {
        Owner::Job
    }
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
    let mpi = net
        .workload
        .known_mpi()
        .filter(|_| route.layer == Layer::Sockets && !route.is_incidental)?;
    route.counts_on.iter().find(|port| port.usable())?;
    let (cause, fix) = route.obstacles.iter().find_map(|obstacle| match obstacle {
        Obstacle::ChoseTcp(setting) if setting.name.starts_with("UCX_") => None,
        Obstacle::ChoseTcp(setting) if setting.name == "pml" => Some((
            format!(
                "{}{setting} turns UCX off",
                if setting.file.is_none() {
                    "OMPI_MCA_"
                } else {
                    ""
                }
            ),
            "set OMPI_MCA_pml=ucx".into(),
        )),
        Obstacle::ChoseTcp(setting) => {
            let prefix = if setting.name.starts_with("mtl_") {
                "OMPI_MCA_"
            } else {
                ""
            };
            Some((
                setting.to_string(),
                format!("unset {prefix}{}", setting.name),
            ))
        }
        Obstacle::PassesOverUcx => Some((
            "it chooses UCX by default only on Mellanox adapters".into(),
            "set OMPI_MCA_pml=ucx".into(),
        )),
        Obstacle::BuiltForTcp => Some((
            "it was built without UCX or libfabric, or has them turned off".into(),
            "use an MPI that was built with UCX or libfabric".into(),
        )),
        _ => None,
    })?;
    let message = format!("{mpi} will use TCP between nodes, although RDMA works here");
    Some(
        Finding::warn(Id::MpiTransport, Owner::Job, message)
            .cause(cause)
            .fix(fix)
            .concerning(Concern::Steering(Stack::Mpi)),
    )
}

fn describe(net: &Net, route: &Route) -> Vec<Finding> {
    let provider = route.provider.map(|name| {
        Finding::ok(
            Id::RdmaProvider,
            format!("libibverbs loads its {name} provider"),
        )
    });
    let plugin = net
        .network
        .libraries
        .nccl_plugin
        .as_ref()
        .and_then(|plugin| plugin.found.as_ref());
    let plugin = plugin
        .zip(route.takes().first().copied())
        .filter(|_| route.layer == Layer::Nccl && !route.forgoes_rdma());
    let plugin = plugin.map(|(path, port)| {
        Finding::ok(
            Id::RdmaLibrary,
            format!(
                "NCCL reaches {} through {}",
                port.link,
                excerpt(&path.to_string_lossy())
            ),
        )
    });
    provider.into_iter().chain(plugin).collect()
}
