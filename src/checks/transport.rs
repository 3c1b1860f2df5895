//! Will the data go over the fabric, or quietly over TCP?

use super::{Scope, nccl, ucx};
use crate::finding::text::{excerpt, list};
use crate::finding::{Finding, Id, Level, Owner};
use crate::probe::mpi::{Family, Mpi};
use crate::probe::rdma::{Link, Port};
use crate::probe::settings::Setting;
use crate::probe::verbs::{Provider, Verbs};
use crate::probe::{Facts, Network};

/// Whether Open MPI's list for `framework` (`a,b` or `^a,b`) lets it use `component`.
fn allows(mpi: &Mpi, framework: &str, component: &str) -> bool {
    let list = mpi.parameters.value(framework).unwrap_or_default().trim_matches('"');
    let (excludes, names) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    names.is_empty() || names.split(',').any(|name| name.trim() == component) != excludes
}

pub fn has_ucx(mpi: &Mpi) -> bool {
    mpi.has("libucp.") || mpi.has("mca_pml_ucx")
}

pub fn mpi_uses_ucx(facts: &Facts) -> bool {
    facts.program.known_mpi().is_some_and(|mpi| match mpi.family {
        Some(Family::OpenMpi) => has_ucx(mpi) && allows(mpi, "pml", "ucx"),
        _ => mpi.has("libucp."),
    })
}

pub enum TcpReason<'a> {
    Parameter(&'a Setting),
    Provider(&'a str),
    Build,
}

pub fn mpi_tcp_reason(facts: &Facts) -> Option<TcpReason<'_>> {
    let mpi = facts.program.known_mpi().filter(|_| !mpi_uses_ucx(facts))?;
    let provider = facts
        .launch
        .env
        .get("FI_PROVIDER")
        .filter(|provider| ["tcp", "sockets"].iter().any(|slow| provider.starts_with(slow)));
    if mpi.family != Some(Family::OpenMpi) {
        let is_plain = mpi.derivative.is_none() && !mpi.has("libfabric.") && !mpi.has("libibverbs.");
        let by_build = is_plain && mpi.device.as_deref().is_some_and(|device| device.starts_with("ch3:"));
        return provider.map(TcpReason::Provider).or(by_build.then_some(TcpReason::Build));
    }
    let has_omni_path = facts
        .network
        .iter()
        .flat_map(|network| &network.fabric.ports)
        .any(|port| port.link == Link::OmniPath);
    let through = |component: &str, library: &str| {
        allows(mpi, "pml", "cm")
            && allows(mpi, "mtl", component)
            && (mpi.has(library) || mpi.has(&format!("mca_mtl_{component}")))
    };
    let openib = mpi.has("mca_btl_openib") && allows(mpi, "btl", "openib") && allows(mpi, "pml", "ob1");
    let names_fast_btl = ["ofi", "uct"].iter().any(|btl| {
        allows(mpi, "btl", btl) && mpi.parameters.value("btl").is_some_and(|list| list.contains(btl))
    });
    let is_fully_seen = mpi.components.is_some() || mpi.major() >= Some(5);
    if through("ofi", "libfabric.") && provider.is_none()
        || has_omni_path && through("psm2", "libpsm2.")
        || openib
        || names_fast_btl
        || !is_fully_seen
        || mpi.derivative.is_some()
    {
        return None;
    }
    let setting = mpi.parameters.get("pml").filter(|_| !allows(mpi, "pml", "ucx"));
    Some(setting.map(TcpReason::Parameter).or(provider.map(TcpReason::Provider)).unwrap_or(TcpReason::Build))
}

pub fn check(scope: &Scope) -> Vec<Finding> {
    let Some(network) = &scope.facts.network else { return Vec::new() };
    let usable: Vec<_> = scope.selected.iter().copied().filter(|port| port.usable()).collect();
    let mut findings: Vec<_> = missing_libibverbs(scope).into_iter().collect();
    if usable.is_empty() || !findings.is_empty() {
        return findings;
    }
    findings.extend(nccl_plugin(scope, network, &usable));
    findings.extend(network.verbs.as_ref().and_then(|verbs| verbs_stack(scope, network, verbs, &usable)));
    // One node gets by on shared memory.
    if !scope.spans_nodes()
        && !scope.policy.needs.fabric()
        && !scope.facts.program.links_directly("libibverbs.")
    {
        for finding in findings.iter_mut().filter(|finding| finding.level.is_problem()) {
            *finding =
                Finding::skip(finding.id, format!("{}; on one node that does not matter", finding.message));
        }
    }
    findings.extend(mpi_on_tcp(scope));
    findings
}

fn missing_libibverbs(scope: &Scope) -> Option<Finding> {
    let closure = scope.facts.program.closure()?;
    let missing = closure.missing.iter().find(|missing| missing.name.starts_with("libibverbs."))?;
    let finding = Finding::fail(
        Id::RdmaLibrary,
        scope.provisioner(),
        format!("{} cannot start without {}", scope.facts.program.name, excerpt(&missing.name)),
    );
    Some(scope.unresolved(finding.fix(INSTALL_VERBS), closure.doubts.is_empty()))
}

const INSTALL_VERBS: &str =
    "install libibverbs1 and ibverbs-providers (Debian, Ubuntu), or libibverbs (RHEL, SUSE)";

fn mpi_on_tcp(scope: &Scope) -> Option<Finding> {
    let mpi = scope.facts.program.known_mpi()?;
    let reason = mpi_tcp_reason(scope.facts)?;
    let message = format!("{mpi} will use TCP between nodes, although RDMA works here");
    let finding = Finding::warn(Id::MpiTransport, Owner::Job, message);
    let finding = match reason {
        TcpReason::Parameter(setting) if has_ucx(mpi) => {
            finding.cause(format!("{setting} rules UCX out")).fix("set OMPI_MCA_pml=ucx")
        }
        TcpReason::Provider(provider) => {
            finding.cause(format!("FI_PROVIDER={}", excerpt(provider))).fix("unset FI_PROVIDER")
        }
        TcpReason::Parameter(_) | TcpReason::Build => finding
            .cause("it was built without UCX or libfabric, or has them turned off")
            .fix("use an MPI that was built with UCX or libfabric"),
    };
    Some(match (scope.spans_nodes(), mpi.called_directly) {
        (true, true) => finding,
        (true, false) => finding.audience(crate::finding::Audience::StrictAndReport),
        (false, _) => Finding::skip(
            Id::MpiTransport,
            format!("on several nodes, {mpi} would use TCP: {}", finding.cause.unwrap_or_default()),
        ),
    })
}

fn verbs_stack(scope: &Scope, network: &Network, verbs: &Verbs, usable: &[&Port]) -> Option<Finding> {
    let (facts, program) = (scope.facts, &scope.facts.program);
    let through_ucx =
        (mpi_uses_ucx(facts) || program.links_directly("libucp.")) && ucx::choice_of_tcp(network).is_none();
    let through_nccl = facts.links_nccl() && nccl::choice_of_sockets(&network.nccl).is_none();
    // Omni-Path and EFA are driven through PSM2 and libfabric, whose needs we do not follow.
    let ports: Vec<_> =
        usable.iter().filter(|port| matches!(port.link, Link::InfiniBand | Link::Ethernet)).collect();
    if ports.is_empty() || !(through_ucx || through_nccl || program.links_directly("libibverbs.")) {
        return None;
    }
    let is_certain = verbs.closure.doubts.is_empty()
        && (through_nccl || program.known_mpi().is_none_or(|mpi| mpi.called_directly));
    let fail = |id, message: String| {
        Finding::fail(
            id,
            scope.provisioner(),
            format!("{message}, so {} would fall back to TCP", program.name),
        )
    };
    if let Err(name) = &verbs.library {
        return Some(scope.unresolved(
            fail(Id::RdmaLibrary, format!("{} does not resolve", excerpt(name))).fix(INSTALL_VERBS),
            is_certain,
        ));
    }
    if let (true, Some(Err(name))) = (through_ucx, &verbs.ucx_module) {
        let finding = fail(Id::RdmaLibrary, "UCX cannot load its verbs module".into())
            .cause(format!("{} is missing", excerpt(name)));
        return Some(scope.unresolved(
            finding.fix("install UCX with its IB module (ucx-ib on RHEL), in ucx/ beside libucs"),
            is_certain,
        ));
    }
    let layout = match verbs.layout.as_ref()? {
        Ok(layout) => layout,
        Err(error) => return Some(Finding::unknown(Id::RdmaProvider, error)),
    };
    let states: Vec<_> = ports
        .iter()
        .map(|port| port.provider.and_then(|name| verbs.providers.get_key_value(name)))
        .collect::<Option<_>>()?;
    if let Some((name, _)) = states.iter().find(|(_, state)| matches!(state, Provider::Loads(_))) {
        return Some(Finding::ok(Id::RdmaProvider, format!("libibverbs loads its {name} provider")));
    }
    let (name, state) = states.first()?;
    let finding = fail(Id::RdmaProvider, format!("libibverbs has no provider for {}", list(&ports)))
        .fix("install ibverbs-providers, of the same rdma-core release as libibverbs");
    Some(match state {
        Provider::NotConfigured => {
            let finding =
                finding.cause(format!("no file in {} says `driver {name}`", layout.config_dir.display()));
            finding.at_most(Level::fail_if(is_certain && !facts.launch.has_task_prolog))
        }
        Provider::OtherAbi(file) => scope.unresolved(
            finding.cause(format!(
                "it loads only lib{name}-rdmav{}.so, and there is {}",
                layout.abi,
                excerpt(file)
            )),
            is_certain,
        ),
        Provider::Missing(file) => {
            scope.unresolved(finding.cause(format!("{} is missing", excerpt(file))), is_certain)
        }
        Provider::Loads(_) => return None,
    })
}

fn nccl_plugin(scope: &Scope, network: &Network, usable: &[&Port]) -> Option<Finding> {
    let facts = scope.facts;
    let plugin = network.nccl_plugin.as_ref().filter(|_| {
        (facts.shows_nccl() && scope.may_use_nccl() || facts.program.is_python && facts.has_gpus())
            && nccl::choice_of_sockets(&network.nccl).is_none_or(|choice| choice.name != "NCCL_NET")
    })?;
    let link =
        usable.iter().map(|port| port.link).find(|link| matches!(link, Link::Efa | Link::Slingshot))?;
    if let Some(path) = &plugin.found {
        return Some(Finding::ok(
            Id::RdmaLibrary,
            format!("NCCL reaches {link} through {}", excerpt(&path.to_string_lossy())),
        ));
    }
    let is_declined =
        network.nccl.value("NCCL_NET_PLUGIN").is_some_and(|list| list.eq_ignore_ascii_case("none"));
    let has_verbs = usable.iter().any(|port| port.link.is_plain_verbs());
    let finding = Finding::fail(
        Id::RdmaLibrary,
        if scope.in_container() { Owner::Image } else { Owner::Job },
        format!("NCCL has no network plugin for {link}, so it would fall back to TCP"),
    )
    .cause(format!(
        "{}, or a library that it needs, is on none of the loader's search paths",
        excerpt(&plugin.names[0])
    ))
    .fix("install aws-ofi-nccl, and add its lib directory to LD_LIBRARY_PATH");
    Some(scope.unresolved(finding, scope.facts.links_nccl() && !is_declined && !has_verbs))
}
