//! What to expect from a plan: the ordinary checks, on the image with the plan applied.

use super::planner::{Model, Plan, Planner, load};
use checks::forecast::{self, Forecast, Obstacle};
use checks::probe::surroundings::{Runtime, Surroundings};
use checks::probe::{Basics, Facts, Vantage};
use checks::rules::{self, bootstrap};
use checks::workload::mpi::Bootstrap;
use checks::workload::{Launch, Stack};
use protocol::finding::{Finding, Id, Level, Owner};
use protocol::policy::{Mode, Options, Policy, Site};
use serde::Serialize;

/// What the MPI would use between nodes. The variants go from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    /// The MPI goes through libfabric or the like, whose choice cannot be told from files.
    Unknown,
    Rdma,
}

/// A plan, and how well the program would run with it.
pub struct Assessment {
    pub model: Model,
    pub plan: Plan,
    /// This is the `--mpi=` to give srun.
    pub launcher: Option<&'static str>,
    pub abi: Finding,
    pub bootstrap: Finding,
    pub transport: Transport,
    pub transport_reasons: Vec<Finding>,
}

pub fn assess(planner: &Planner, model: Model, mut plan: Plan) -> Assessment {
    let policy = Policy::resolve(&Site::default(), &Options::with_mode(Some(Mode::Report)));
    let mut facts = apply(planner, &plan, &policy);
    if Forecast::new(&facts, &policy.needs).is_some_and(|forecast| only_needs_telling(&forecast)) {
        plan.env.insert("OMPI_MCA_pml", "ucx".into());
        facts = apply(planner, &plan, &policy);
    }
    let served = facts
        .workload
        .known_mpi()
        .and_then(|mpi| bootstrap::served_by(mpi, &facts.launch)?.first().copied());
    if served == Some(Bootstrap::Pmix) {
        // The shared store's directory is named after the step, so no fixed bind can reach it.
        plan.env.insert("PMIX_MCA_gds", "hash".into());
    }
    let forecast = Forecast::new(&facts, &policy.needs);
    let findings = rules::judge(&facts, forecast.as_ref(), &policy).findings;
    let abi = findings
        .iter()
        .find(|finding| finding.id == Id::MpiAbi)
        .cloned();
    let transport = expected_transport(forecast.as_ref());
    Assessment {
        model,
        plan,
        launcher: served.map(Bootstrap::name),
        abi: abi.unwrap_or_else(|| Finding::unknown(Id::MpiAbi, "the program was not checked")),
        bootstrap: describe_bootstrap(served),
        transport,
        transport_reasons: reasons(findings, transport),
    }
}

fn expected_transport(forecast: Option<&Forecast>) -> Transport {
    let Some(route) = forecast.and_then(|forecast| forecast.route(Stack::Mpi)) else {
        return Transport::Unknown;
    };
    match route.transport {
        forecast::Transport::Rdma(_) => Transport::Rdma,
        forecast::Transport::Unknown => Transport::Unknown,
        _ => Transport::Tcp,
    }
}

/// Tells whether Open MPI would use a working fabric if it were told to. The user's own variable is a choice, and a
/// packager's default is not.
fn only_needs_telling(forecast: &Forecast) -> bool {
    let Some(route) = forecast.route(Stack::Mpi) else {
        return false;
    };
    if route.takes().is_empty() {
        return false;
    }
    route.obstacles.iter().any(|obstacle| match obstacle {
        Obstacle::ChoseTcp(setting) => setting.name == "pml" && setting.file.is_some(),
        Obstacle::PassesOverUcx => true,
        _ => false,
    })
}

/// Gathers the facts as a task of a step on two nodes would, in a container that follows the plan.
fn apply(planner: &Planner, plan: &Plan, policy: &Policy) -> Facts {
    let mut root = planner.image.clone();
    for bind in &plan.binds {
        root.mount(&bind.target, Some(&bind.source));
    }
    let mut launch = Launch {
        nodes: 2,
        tasks: 2,
        local_tasks: 1,
        ..planner.inside.clone()
    };
    for (name, value) in &plan.env {
        launch.env.set(name.as_ref(), value.as_ref());
    }
    let mut basics = Basics::gather(&root, &Vantage::default(), None, &launch, policy);
    basics.surroundings = Surroundings {
        runtime: Some(Runtime::Other("image".into())),
        has_own_dev: true,
        ..Surroundings::default()
    };
    let mut program = load(&root, &launch, planner.library.as_deref());
    program
        .workload
        .note(Stack::Mpi, checks::workload::Evidence::Called);
    let mut facts = Facts::basic(launch, Default::default(), basics);
    facts.add_node(&root, policy);
    facts.add_program(&root, program, policy);
    facts
}

fn describe_bootstrap(served: Option<Bootstrap>) -> Finding {
    let ok = |needs: &str| Finding::ok(Id::MpiBootstrap, needs);
    match served {
        Some(Bootstrap::Pmix) => {
            ok("srun --mpi=pmix; the container must keep the environment and the host's network")
        }
        Some(Bootstrap::Pmi2) => ok(
            "srun --mpi=pmi2; the container must keep the environment and the descriptor in PMI_FD",
        ),
        Some(other) => ok(&format!("srun --mpi={}", other.name())),
        None => Finding::new(
            Id::MpiBootstrap,
            Level::Unknown,
            Owner::Image,
            "the files of this MPI do not show which --mpi= value it needs",
        ),
    }
}

/// Keeps the findings that explain the transport.
fn reasons(mut findings: Vec<Finding>, transport: Transport) -> Vec<Finding> {
    use Id::{
        MpiTransport, RdmaDenied, RdmaLibrary, RdmaMissing, RdmaPortDown, RdmaProvider, UcxEnv,
    };
    findings.retain(|finding| match finding.id {
        RdmaMissing | RdmaDenied | RdmaPortDown | RdmaLibrary | RdmaProvider | MpiTransport => true,
        UcxEnv => finding.level.is_problem(),
        _ => false,
    });
    if transport == Transport::Unknown {
        let why = "this MPI does not reach the fabric through UCX, so its files do not show which transport it will choose";
        findings.push(Finding::unknown(MpiTransport, why));
    }
    findings
}
