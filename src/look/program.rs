//! The ordinary checks, on one live process. This is all of `check --pid`.

use super::protocol::Request;
use crate::checks;
use crate::files::{Reading, Root};
use crate::finding::{Finding, Id, Owner};
use crate::forecast::{Forecast, Transport};
use crate::policy::Policy;
use crate::probe::surroundings::NodeMounts;
use crate::probe::{Basics, Facts, Vantage};
use crate::workload::live::{self, Live};
use crate::workload::program::Program;
use crate::workload::{Blind, Evidence, Launch, Stack};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// A program that has started a stack with which it can talk to other nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Talker {
    pub name: String,
    pub stack: Stack,
    /// Its launch does. Otherwise it may still talk to other steps, or to a server.
    pub spans_nodes: bool,
    /// The checks expect TCP, although it may hold an RDMA device.
    pub is_bound_for_tcp: bool,
    /// It also runs Gloo, whose connections look like any other.
    pub has_other_tcp: bool,
    /// The ports that its settings leave it. Empty if that is not known.
    pub ports: BTreeSet<String>,
}

#[derive(Debug, Default)]
pub struct Judged {
    pub findings: Vec<Finding>,
    pub talker: Option<Talker>,
    pub launch: Launch,
}

/// `step` is what the watcher knows. Without it the process's own variables must tell, and nothing is left out.
pub fn judge(pid: u32, step: Option<&Request>, policy: &Policy) -> Reading<Judged> {
    let root = Root::of_process(pid)?;
    let process = Live::read(&root)?;
    if step.is_some() && process.is_plain() {
        return Ok(Judged::default());
    }
    let size = step.map(|step| live::StepSize {
        nodes: step.nodes,
        tasks: step.tasks,
        local_tasks: step.local_tasks,
    });
    let launch = process.launch(&root, size)?;
    let vantage = Vantage { node_mounts: Some(NodeMounts::of(&Root::host())), ..Vantage::default() };
    let basics = Basics::gather(&root, &vantage, None, &launch, policy);
    let program = process.program(&root, &launch);
    let mut facts = Facts::basic(launch, Program::blind(Blind::NotFound).workload, basics);
    facts.add_gpus(&root, policy);
    facts.add_program(&root, program, policy);
    let forecast = Forecast::new(&facts, &policy.needs);
    let mut findings = checks::judge(&facts, forecast.as_ref(), policy).findings;
    // With mounts of its own, the job may have hidden the files itself.
    let mounts = |root: &Root| root.link_target("/proc/self/ns/mnt");
    if mounts(&root) != mounts(&Root::host()) {
        let is_about_files = |finding: &&mut Finding| !matches!(finding.id, Id::RdmaPortDown | Id::RdmaSlow);
        for finding in
            findings.iter_mut().filter(is_about_files).filter(|finding| finding.owner == Owner::Node)
        {
            finding.owner = Owner::Image;
        }
    }
    let talker = talker(&facts, forecast.as_ref(), &process);
    Ok(Judged { findings, talker, launch: facts.launch.clone() })
}

fn talker(facts: &Facts, forecast: Option<&Forecast>, process: &Live) -> Option<Talker> {
    let is_started = |stack: &Stack| facts.workload.evidence(*stack) >= Some(Evidence::Called);
    // Beside NCCL, MPI mostly just starts the ranks.
    let stack = Stack::NETWORK.into_iter().find(is_started)?;
    let route = forecast.and_then(|forecast| forecast.route(stack));
    Some(Talker {
        name: facts.workload.name.clone(),
        stack,
        spans_nodes: facts.launch.spans_nodes(),
        is_bound_for_tcp: route.is_some_and(|route| route.transport == Transport::Tcp),
        has_other_tcp: process.runs_gloo && !process.has_nccl_communicator,
        ports: route.iter().flat_map(|route| route.takes()).map(ToString::to_string).collect(),
    })
}
