//! The ordinary checks, on one live process. This is all of `check --pid`.

use crate::files::{Reading, Root, Unreadable};
use crate::forecast::{Forecast, Transport};
use crate::probe::surroundings::mounts_of;
use crate::probe::{Basics, Facts, Vantage};
use crate::rules;
use crate::workload::live::{self, Live};
use crate::workload::program::Program;
use crate::workload::{Blind, Evidence, Launch, Stack};
use protocol::finding::{Finding, Id, Owner};
use protocol::inspection::Request;
use protocol::policy::Policy;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// A program that has started a stack with which it can talk to other nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Talker {
    pub name: String,
    pub stack: Stack,
    /// Its launch spans nodes. If not, it may still talk to other steps, or to a server.
    pub spans_nodes: bool,
    /// The checks expect TCP, although it may hold an RDMA device.
    pub is_bound_for_tcp: bool,
    /// It also runs Gloo, whose connections look like any other.
    pub has_other_tcp: bool,
    /// The ports that its settings leave it. The set is empty if that is not known.
    pub ports: BTreeSet<String>,
}

/// What the checks say about one process, and what later looks need to know of it.
#[derive(Debug, Default)]
pub struct Judged {
    pub findings: Vec<Finding>,
    pub talker: Option<Talker>,
    pub launch: Launch,
    /// This is set only for a program that runs Gloo and not NCCL. It is 0 if the port is not known.
    pub gloo_store_port: Option<u16>,
    /// Gloo is a part of torch, so it may start without any new library.
    pub may_start_gloo: bool,
}

/// Runs the checks on a live process.
/// `step` is what the watcher knows. Without it the process's own variables must tell, and nothing is left out.
pub fn judge(pid: u32, step: Option<&Request>, policy: &Policy) -> Reading<Judged> {
    let root = Root::of_process(pid)?;
    let judged_file = program_file(pid);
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
    let vantage = Vantage {
        node_mounts: Some(mounts_of(&Root::host())),
        ..Vantage::default()
    };
    let basics = Basics::gather(&root, &vantage, None, &launch, policy);
    let program = process.program(&root, &launch);
    let mut facts = Facts::basic(launch, Program::blind(Blind::NotFound).workload, basics);
    facts.add_gpus(&root, policy);
    facts.add_program(&root, program, policy);
    let forecast = Forecast::new(&facts, &policy.needs);
    let mut findings = rules::judge(&facts, forecast.as_ref(), policy).findings;
    blame_the_image(&root, &mut findings);
    // Every file seems to be missing once the process has ended. It loses its program before its root.
    if judged_file.is_none() || program_file(pid) != judged_file {
        return Err(Unreadable::new(
            format!("/proc/{pid}"),
            "its program has ended",
        ));
    }
    let talker = talker(&facts, forecast.as_ref(), &process);
    let gloo_store_port = gloo_store_port(&process, &facts.launch);
    let may_start_gloo = process.has_torch && !process.runs_gloo && talker.is_none();
    Ok(Judged {
        findings,
        talker,
        gloo_store_port,
        may_start_gloo,
        launch: facts.launch.clone(),
    })
}

fn program_file(pid: u32) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/{pid}/exe")).ok()
}

fn gloo_store_port(process: &Live, launch: &Launch) -> Option<u16> {
    if !process.runs_gloo || process.has_started_nccl {
        return None;
    }
    let port = launch.env.get("MASTER_PORT");
    Some(port.and_then(|port| port.parse().ok()).unwrap_or(0))
}

/// Gives the node's faults in files to the image, if the job has mounts of its own.
/// Such a job may have hidden the files itself.
fn blame_the_image(root: &Root, findings: &mut [Finding]) {
    if !findings.iter().any(|finding| finding.owner == Owner::Node) {
        return;
    }
    if !has_own_system(&mount_table(root), &mount_table(&Root::host())) {
        return;
    }
    for finding in findings {
        let is_about_files = !matches!(finding.id, Id::RdmaPortDown | Id::RdmaSlow);
        if is_about_files && finding.owner == Owner::Node {
            finding.owner = Owner::Image;
        }
    }
}

fn mount_table(root: &Root) -> String {
    root.read("/proc/self/mountinfo").unwrap_or_default()
}

/// Whether a mount table differs from the node's where devices, libraries or settings lie. A private /tmp is no image.
fn has_own_system(table: &str, nodes_table: &str) -> bool {
    table.is_empty() || !system_mounts(table).is_subset(&system_mounts(nodes_table))
}

/// Each mount is given as its device, the directory on it, and where that is mounted.
fn system_mounts(table: &str) -> BTreeSet<Vec<&str>> {
    let mut mounts = BTreeSet::new();
    for line in table.lines() {
        let mount: Vec<_> = line.split(' ').skip(2).take(3).collect();
        if mount.last().is_some_and(|place| is_system(place.as_ref())) {
            mounts.insert(mount);
        }
    }
    mounts
}

fn is_system(place: &Path) -> bool {
    const SYSTEM: [&str; 7] = ["/dev", "/sys", "/etc", "/usr", "/lib", "/lib64", "/opt"];
    if place.starts_with("/dev/shm") {
        return false;
    }
    place == Path::new("/") || SYSTEM.iter().any(|dir| place.starts_with(dir))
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
        ports: route
            .iter()
            .flat_map(|route| route.takes())
            .map(ToString::to_string)
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use protocol::finding::Level;
    use protocol::policy::{Options, Site};

    #[test]
    fn a_process_that_ends_while_it_is_judged_has_no_faults() {
        let mut policy = Policy::resolve(&Site::default(), &Options::default());
        policy.needs.shm = Some(1);
        let lacks_shm = |judged: Judged| {
            judged
                .findings
                .iter()
                .any(|finding| (finding.id, finding.level) == (Id::ShmMissing, Level::Fail))
        };
        for _ in 0..200 {
            let mut child = std::process::Command::new("sleep")
                .arg("0.005")
                .spawn()
                .unwrap();
            while child.try_wait().unwrap().is_none() {
                assert!(!judge(child.id(), None, &policy).is_ok_and(lacks_shm));
            }
        }
    }

    #[test]
    fn a_private_tmp_is_no_image_and_a_hidden_library_directory_is() {
        let node = "20 1 8:1 / / rw - ext4 sda rw\n21 20 0:5 / /dev rw - devtmpfs dev rw\n";
        let with = |place: &str| {
            has_own_system(
                &format!("{node}90 20 0:77 /job {place} rw - tmpfs none rw\n"),
                node,
            )
        };
        assert_eq!(
            ["/tmp", "/dev/shm", "/var/tmp", "/scratch"].map(with),
            [false; 4]
        );
        assert_eq!(
            ["/", "/dev/infiniband", "/usr/lib64/libibverbs"].map(with),
            [true; 3]
        );
    }
}
