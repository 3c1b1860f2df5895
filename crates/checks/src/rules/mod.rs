//! Facts and the forecast in, findings out. Nothing here does I/O.
//!
//! A check says what is wrong and what that concerns. Only `weigh` knows how much it matters to this job.

mod advice;
mod apptainer;
pub mod bootstrap;
mod case;
mod cgroup;
mod gpu;
mod gpu_driver;
mod libraries;
mod memlock;
mod mpi;
mod nccl;
mod nccl_interface;
mod needs;
mod net;
mod ports;
mod process_limits;
pub mod ranks;
mod rdma;
mod room;
mod settings;
mod shm;
mod surroundings;
mod ucx;
mod weigh;

use crate::forecast::Forecast;
use crate::forecast::ping::{self, Target};
use crate::forecast::summary::Summary;
use crate::probe::Facts;
use crate::workload::Stack;
use case::{Case, Concern, Concerning, Fault, Net};
use protocol::finding::{Finding, Id, Level, Limit, MIB};
use protocol::policy::Policy;
use protocol::probe::Outcome;

const BASIC_CHECKS: [fn(&Case) -> Vec<Fault>; 2] = [shm::check, cgroup::check];
const CHECKS: [fn(&Case) -> Vec<Fault>; 10] = [
    surroundings::check,
    memlock::check,
    process_limits::check,
    gpu::check,
    gpu_driver::check,
    mpi::check,
    bootstrap::check,
    ranks::check,
    room::check,
    apptainer::check,
];
const NETWORK_CHECKS: [fn(&Net) -> Vec<Fault>; 6] = [
    needs::check,
    rdma::check,
    libraries::check,
    net::check,
    nccl::check,
    ucx::check,
];

pub fn judge(facts: &Facts, forecast: Option<&Forecast>, policy: &Policy) -> Outcome {
    let case = Case {
        facts,
        forecast,
        policy,
    };
    let mut faults: Vec<_> = BASIC_CHECKS
        .iter()
        .chain(&CHECKS)
        .flat_map(|check| check(&case))
        .collect();
    if let Some(net) = case.net() {
        faults.extend(NETWORK_CHECKS.iter().flat_map(|check| check(&net)));
    }
    let ping = policy
        .needs
        .ping
        .then(|| ping_targets(&case))
        .transpose()
        .unwrap_or_else(|why| {
            faults.push(
                Finding::skip(Id::RdmaUnreachable, format!("no ping was sent: {why}"))
                    .concerning(Concern::Any),
            );
            None
        });
    let findings = weigh::weigh(faults, &case);
    Outcome {
        has_little_shm: has_little_shm(facts, &findings),
        ping: ping.and_then(|targets| serde_json::to_string(&targets).ok()),
        findings,
        fabric: summary(&case).and_then(|summary| serde_json::to_string(&summary).ok()),
        gpus: facts.gpus.of_the_step(&facts.launch),
        commands: facts.workload.commands.iter().take(8).cloned().collect(),
    }
}

/// What can be said before the program and the devices have been looked at.
pub fn judge_basics(facts: &Facts, policy: &Policy) -> Outcome {
    let case = Case {
        facts,
        forecast: None,
        policy,
    };
    let findings = weigh::weigh(
        BASIC_CHECKS.iter().flat_map(|check| check(&case)).collect(),
        &case,
    );
    Outcome {
        has_little_shm: has_little_shm(facts, &findings),
        findings,
        ..Outcome::default()
    }
}

fn has_little_shm(facts: &Facts, findings: &[Finding]) -> bool {
    facts
        .basics
        .shm
        .iter()
        .flatten()
        .any(|shm| shm.free <= Limit::Bytes(128 * MIB))
        || findings
            .iter()
            .any(|finding| finding.id == Id::ShmSmall && finding.level >= Level::Warn)
}

fn ping_targets(case: &Case) -> Result<Vec<Target>, String> {
    let launch = &case.facts.launch;
    match case.forecast {
        _ if !launch.in_plugin() => Err("only the plugin can pair the nodes of a step".into()),
        _ if launch.is_shell || launch.nodes < 2 => Err("this step has only one node".into()),
        _ if case.policy.skips.contains(Id::RdmaUnreachable) => Err("it is skipped".into()),
        Some(forecast) => {
            let routes = forecast.routes_for_needs();
            ping::targets(
                routes.into_iter().find(|route| !route.takes().is_empty()),
                forecast.network,
            )
        }
        None => Err("the RDMA devices were not checked".into()),
    }
}

fn summary(case: &Case) -> Option<Summary> {
    let forecast = case
        .forecast
        .filter(|forecast| forecast.network.fabric.hidden_ports == 0)?;
    let route = forecast.jobs_routes().min_by_key(|route| route.stack)?;
    let highest = weigh::highest_level(Concern::Fabric(route.stack), case);
    let is_wanted = case.facts.launch.spans_nodes() && !case.policy.skips.contains(Id::NodeDiffers);
    // MPI and UCX get by with the ports that two nodes share. NCCL pairs them off, and hangs.
    let counts_on_all = route.stack == Stack::Nccl
        && highest == Level::Fail
        && !case.facts.launch.is_shell
        && case.policy.needs.ports.is_none()
        && forecast.network.nccl.unreadable.is_empty();
    (is_wanted && highest > Level::Skip).then(|| Summary::of(route, &forecast.ports, counts_on_all))
}
