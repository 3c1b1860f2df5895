//! What to expect from a plan: the ordinary checks, on the image with the plan applied.

use super::{Model, Plan, Planner, load};
use crate::checks::{self, bootstrap, transport};
use crate::finding::{Finding, Id, Level, Owner};
use crate::policy::{Mode, Options, Policy, Site};
use crate::probe::mpi::Bootstrap;
use crate::probe::{Basics, Facts, Launch};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    /// The MPI goes through libfabric or the like, whose choice cannot be told from files.
    Unknown,
    Rdma,
}

pub struct Assessment {
    pub model: Model,
    pub plan: Plan,
    /// The `--mpi=` to give srun.
    pub launcher: Option<&'static str>,
    pub abi: Finding,
    pub bootstrap: Finding,
    pub transport: Transport,
    pub transport_reasons: Vec<Finding>,
}

pub fn assess(planner: &Planner, model: Model, mut plan: Plan) -> Assessment {
    let policy =
        Policy::resolve(&Site::default(), &Options { mode: Some(Mode::Report), ..Options::default() });
    let mut facts = apply(planner, &plan, &policy);
    let has_fabric = planner.fabric.ports.iter().any(|port| port.usable());
    // The user's own variable is a choice. A packager's default is not.
    if matches!(transport::mpi_tcp_reason(&facts), Some(transport::TcpReason::Parameter(setting)) if setting.file.is_some())
        && facts.program.known_mpi().is_some_and(transport::has_ucx)
        && has_fabric
    {
        plan.env.insert("OMPI_MCA_pml", "ucx".into());
        facts = apply(planner, &plan, &policy);
    }
    let served =
        facts.program.known_mpi().and_then(|mpi| bootstrap::served_by(mpi, &facts.launch)?.first().copied());
    if served == Some(Bootstrap::Pmix) {
        // The shared store's directory is named after the step, so no fixed bind can reach it.
        plan.env.insert("PMIX_MCA_gds", "hash".into());
    }
    let findings = checks::judge(&facts, &policy).findings;
    let abi = findings.iter().find(|finding| finding.id == Id::MpiAbi).cloned();
    let (transport, transport_reasons) = transport_of(findings, has_fabric);
    Assessment {
        model,
        plan,
        launcher: served.map(Bootstrap::name),
        abi: abi.unwrap_or_else(|| Finding::unknown(Id::MpiAbi, "the program was not checked")),
        bootstrap: describe_bootstrap(served),
        transport,
        transport_reasons,
    }
}

fn apply(planner: &Planner, plan: &Plan, policy: &Policy) -> Facts {
    let mut root = planner.image.clone();
    plan.binds.iter().for_each(|bind| root.mount(&bind.target, Some(&bind.source)));
    let mut launch = Launch { nodes: 2, tasks: 2, local_tasks: 1, ..planner.inside.clone() };
    plan.env.iter().for_each(|(name, value)| launch.env.set(name.as_ref(), value.as_ref()));
    let mut basics = Basics::gather(&root, &launch, policy);
    basics.surroundings.runtime = Some("image".into());
    let program = load(&root, &launch, planner.library.as_deref());
    Facts::for_program(&root, launch, policy, basics, program)
}

fn describe_bootstrap(served: Option<Bootstrap>) -> Finding {
    let ok = |needs: &str| Finding::ok(Id::MpiBootstrap, needs);
    match served {
        Some(Bootstrap::Pmix) => {
            ok("srun --mpi=pmix; the container must keep the environment and the host's network")
        }
        Some(Bootstrap::Pmi2) => {
            ok("srun --mpi=pmi2; the container must keep the environment and the descriptor in PMI_FD")
        }
        Some(other) => ok(&format!("srun --mpi={}", other.name())),
        None => Finding::new(
            Id::MpiBootstrap,
            Level::Unknown,
            Owner::Image,
            "cannot tell from its files which --mpi= serves this MPI",
        ),
    }
}

fn transport_of(mut findings: Vec<Finding>, has_fabric: bool) -> (Transport, Vec<Finding>) {
    use Id::{MpiTransport, RdmaDenied, RdmaLibrary, RdmaMissing, RdmaPortDown, RdmaProvider, UcxEnv};
    findings.retain(|finding| match finding.id {
        RdmaMissing | RdmaDenied | RdmaPortDown | RdmaLibrary | RdmaProvider | MpiTransport => true,
        UcxEnv => finding.level.is_problem(),
        _ => false,
    });
    let is_proven = findings.iter().any(|finding| finding.id == RdmaProvider && finding.level == Level::Ok);
    let transport = match () {
        () if !has_fabric || findings.iter().any(|finding| finding.level >= Level::Warn) => Transport::Tcp,
        () if is_proven => Transport::Rdma,
        () => {
            let why =
                "this MPI does not reach the fabric through UCX, so its choice cannot be told from its files";
            findings.push(Finding::unknown(MpiTransport, why));
            Transport::Unknown
        }
    };
    (transport, findings)
}
