//! The rules turn the facts and the forecast into findings. Nothing here does I/O.
//!
//! A check says what is wrong and what that concerns. Only `weigh` knows how much it matters to
//! this job.

mod advice;
mod affinity;
mod apptainer;
pub mod bootstrap;
mod case;
mod cgroup;
mod directives;
mod gpu;
mod gpu_driver;
mod gpu_selection;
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
mod rdma_inventory;
mod rdma_settings;
mod room;
mod settings;
mod shm;
mod surroundings;
mod tmp_owner;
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

/// An outcome names at most this many of the interpreters on the way to the program.
const MOST_COMMANDS: usize = 8;
const LITTLE_SHM: Limit = Limit::Bytes(128 * MIB);

const BASIC_CHECKS: [fn(&Case) -> Vec<Fault>; 3] = [shm::check, cgroup::check, affinity::check];
const CHECKS: [fn(&Case) -> Vec<Fault>; 11] = [
    surroundings::check,
    memlock::check,
    process_limits::check,
    gpu::check,
    gpu_driver::check,
    mpi::check,
    bootstrap::check,
    ranks::check,
    room::check,
    directives::check,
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

/// Runs every check, and weighs what they find for this job.
pub fn judge(facts: &Facts, forecast: Option<&Forecast>, policy: &Policy) -> Outcome {
    let case = Case {
        facts,
        forecast,
        policy,
    };
    let mut faults = Vec::new();
    for check in BASIC_CHECKS.iter().chain(&CHECKS) {
        faults.extend(check(&case));
    }
    if let Some(net) = case.net() {
        for check in NETWORK_CHECKS {
            faults.extend(check(&net));
        }
    }

    let mut ping = None;
    if policy.needs.ping {
        match ping_targets(&case) {
            Ok(targets) => ping = serde_json::to_string(&targets).ok(),
            Err(why) => {
                let finding =
                    Finding::skip(Id::RdmaUnreachable, format!("no ping was sent: {why}"));
                faults.push(finding.concerning(Concern::Any));
            }
        }
    }

    let findings = weigh::weigh(faults, &case);
    Outcome {
        has_little_shm: has_little_shm(facts, &findings),
        ping,
        findings,
        fabric: summary(&case).and_then(|summary| serde_json::to_string(&summary).ok()),
        gpus: facts.gpus.of_the_step(&facts.launch),
        commands: facts
            .workload
            .commands
            .iter()
            .take(MOST_COMMANDS)
            .cloned()
            .collect(),
    }
}

/// Runs the checks that need no look at the program or the devices.
pub fn judge_basics(facts: &Facts, policy: &Policy) -> Outcome {
    let case = Case {
        facts,
        forecast: None,
        policy,
    };
    let faults = BASIC_CHECKS.iter().flat_map(|check| check(&case)).collect();
    let findings = weigh::weigh(faults, &case);
    Outcome {
        has_little_shm: has_little_shm(facts, &findings),
        findings,
        ..Outcome::default()
    }
}

fn has_little_shm(facts: &Facts, findings: &[Finding]) -> bool {
    if let Ok(Some(shm)) = &facts.basics.shm
        && shm.free <= LITTLE_SHM
    {
        return true;
    }
    findings
        .iter()
        .any(|finding| finding.id == Id::ShmSmall && finding.level >= Level::Warn)
}

/// Returns the ports to ping, or the reason why no ping is sent.
fn ping_targets(case: &Case) -> Result<Vec<Target>, String> {
    let launch = &case.facts.launch;
    if !launch.in_plugin() {
        return Err("only the plugin can pair the nodes of a step".into());
    }
    if launch.is_shell || launch.nodes < 2 {
        return Err("this step has only one node".into());
    }
    if case.policy.skips.contains(Id::RdmaUnreachable) {
        return Err("it is skipped".into());
    }
    let Some(forecast) = case.forecast else {
        return Err("the RDMA devices were not checked".into());
    };
    let routes = forecast.routes_for_needs();
    let route = routes.into_iter().find(|route| !route.takes().is_empty());
    ping::targets(route, forecast.network)
}

/// Sums up this node's fabric, if srun should compare it with the other nodes'.
fn summary(case: &Case) -> Option<Summary> {
    let forecast = case.forecast?;
    if forecast.network.fabric.hidden_ports > 0 {
        return None;
    }
    if !case.facts.launch.spans_nodes() || case.policy.skips.contains(Id::NodeDiffers) {
        return None;
    }
    let route = forecast.jobs_routes().min_by_key(|route| route.stack)?;
    let highest = weigh::highest_level(Concern::Fabric(route.stack), case);
    if highest <= Level::Skip {
        return None;
    }
    // MPI and UCX get by with the ports that two nodes share. NCCL pairs them off, and hangs.
    let counts_on_all = route.stack == Stack::Nccl
        && highest == Level::Fail
        && !case.facts.launch.is_shell
        && case.policy.needs.ports.is_none()
        && forecast.network.nccl.unreadable.is_empty();
    Some(Summary::of(route, &forecast.ports, counts_on_all))
}
