//! Facts and policy in, findings out. Nothing here does I/O.

pub mod bootstrap;
mod cgroup;
mod gpu;
mod memlock;
mod mpi;
pub mod nccl;
mod net;
mod rdma;
mod scope;
mod shm;
mod surroundings;
pub mod transport;
pub mod ucx;

pub use scope::{PortSummary, Summary};

use crate::finding::{Audience, Finding, Id, Level};
use crate::policy::{Mode, Policy};
use crate::probe::{Basics, Facts, Launch};
use scope::Scope;
use serde::{Deserialize, Serialize};

type Check = fn(&Scope) -> Vec<Finding>;

const CHECKS: [Check; 12] = [
    surroundings::check,
    |scope| shm::check(&scope.facts.basics, &scope.facts.launch, scope.policy),
    memlock::check,
    |scope| cgroup::check(&scope.facts.basics, &scope.facts.launch),
    gpu::check,
    rdma::check,
    transport::check,
    net::check,
    nccl::check,
    ucx::check,
    mpi::check,
    bootstrap::check,
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub findings: Vec<Finding>,
    /// For comparing nodes; `None` where the fabric does not matter or could not be read.
    pub fabric: Option<Summary>,
}

pub fn judge(facts: &Facts, policy: &Policy) -> Outcome {
    let scope = Scope::new(facts, policy);
    let findings = CHECKS.iter().flat_map(|check| check(&scope)).map(|finding| scope.weigh(finding));
    Outcome { findings: settle(findings, &facts.launch, policy), fabric: scope.summary() }
}

/// What can be said before the program and the devices have been looked at.
pub fn judge_basics(basics: &Basics, launch: &Launch, policy: &Policy) -> Vec<Finding> {
    let findings = shm::check(basics, launch, policy).into_iter().chain(cgroup::check(basics, launch));
    let starts_container = crate::probe::command::container_launcher(&launch.argv).is_some();
    let weighed = findings.map(|mut finding| {
        if finding.id == Id::ShmSmall && policy.needs.shm.is_none() {
            finding.audience = Audience::StrictAndReport;
        }
        finding.at_most(if starts_container { Level::Warn } else { Level::Fail })
    });
    settle(weighed, launch, policy)
}

fn settle(findings: impl Iterator<Item = Finding>, launch: &Launch, policy: &Policy) -> Vec<Finding> {
    let wanted = |finding: &Finding| {
        let worth_saying = finding.level.is_problem() && finding.audience != Audience::ReportOnly;
        !policy.skips.contains(finding.id) && (worth_saying || policy.mode == Mode::Report)
    };
    let script_can_change = |id: Id| {
        matches!(id.area(), "memlock" | "net" | "mpi") || matches!(id, Id::RdmaGid | Id::CpuAffinity)
    };
    let mut findings: Vec<_> = findings
        .filter(wanted)
        .map(|finding| {
            if launch.is_shell && script_can_change(finding.id) {
                finding.at_most(Level::Warn)
            } else {
                finding
            }
        })
        .collect();
    findings.sort_by_key(|finding| finding.id);
    findings.dedup();
    findings
}
