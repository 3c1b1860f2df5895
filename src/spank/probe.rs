//! In a node's first task, as the user: has the command check what the task will get, and send a ping.

use super::to_watcher;
use crate::channel::Message;
use crate::prepared::Prepared;
use crate::slurm::api::{self, Handle};
use protocol::command::{PING, PROBE, PingRequest};
use protocol::finding::Finding;
use protocol::probe::{Outcome, Request, conclude};
use std::os::fd::{AsFd, AsRawFd};
use step::start::{longest_ping, ping_failed};

pub fn check(handle: &Handle, prepared: &Prepared) -> Outcome {
    let (step, arguments) = (&prepared.step, handle.command());
    let cgroup = prepared
        .cgroup
        .as_ref()
        .ok()
        .map(|cgroup| (cgroup.mount.as_fd().as_raw_fd(), cgroup.path.clone()));
    let pmi_fd = handle
        .number("PMI_FD")
        .and_then(|number| number.try_into().ok());
    let request = Request {
        policy: prepared.step.policy.clone(),
        arguments: arguments.len(),
        nodes: step.nodes,
        tasks: step.tasks,
        local_tasks: step.local_tasks,
        is_shell: step.origin.step.is_shell(),
        is_heterogeneous: step.is_heterogeneous,
        has_task_prolog: prepared.has_task_prolog,
        pmi_fd_is_open: pmi_fd.and_then(sys::inherited_socket).is_some(),
        step_cgroup: cgroup,
        node_mounts: prepared.node_mounts,
        in_use: prepared.in_use.clone(),
        log_level: log::max_level() as usize,
    };
    let mut input = serde_json::to_vec(&request).unwrap_or_default();
    input.push(b'\n');
    let mut variables = handle.spank.job_env_os().unwrap_or_default();
    variables.retain(|entry| !api::is_an_ignored_limit(entry.as_encoded_bytes()));
    for word in arguments.iter().map(AsRef::as_ref).chain(variables) {
        input.extend(word.as_encoded_bytes());
        input.push(0);
    }
    let mount = request.step_cgroup.map(|(mount, _)| mount);
    let (answers, failure) =
        prepared
            .command
            .ask(PROBE, &input, mount, prepared.step.policy.deadline);
    if failure.is_of_the_installation() {
        to_watcher::tell(&Message::CommandIsUnusable);
    }
    conclude(&answers, &failure, &prepared.step.policy)
}

pub fn ping(prepared: &Prepared, request: &PingRequest) -> Vec<Finding> {
    let input = serde_json::to_vec(request).unwrap_or_default();
    let (output, failure) = prepared
        .command
        .ask(PING, &input, None, longest_ping(request.wait));
    for line in output.split(|byte| *byte == b'\n') {
        if let Ok(findings) = serde_json::from_slice(line) {
            return findings;
        }
    }
    vec![ping_failed(&failure)]
}
