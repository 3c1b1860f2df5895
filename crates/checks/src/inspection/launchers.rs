//! torchrun and its like, while they run. The shell has filled in their options by now.
//!
//! Only under torchrun, accelerate and deepspeed do the nodes compare where their ranks meet.

use super::census::{Census, command_line, read};
use crate::files::Root;
use crate::probe::net;
use crate::rules::ranks::FIRST_NODE;
use crate::workload::launchers;
use crate::workload::live::Live;
use crate::workload::python::invocation::{Invocation, is_interpreter};
use protocol::finding::{Finding, Id, Owner, Subject};
use protocol::inspection::{Request, Suspicion, Topic};
use std::ffi::OsString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::net::IpAddr;

const NAMES: [&str; 4] = ["torchrun", "pt_elastic", "accelerate", "deepspeed"];
/// A launcher starts before its workers.
const MOST_CANDIDATES: usize = 8;

/// A running launcher and its arguments.
pub struct Launcher {
    pub pid: u32,
    name: &'static str,
    words: Vec<OsString>,
}

/// A hash that is the same on every node.
pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Finds the launchers among the step's first processes.
pub fn find(census: &Census) -> Vec<Launcher> {
    census
        .processes
        .iter()
        .filter(|process| may_be_a_launcher(&process.name))
        .take(MOST_CANDIDATES)
        .filter_map(|process| Launcher::of(process.pid))
        .collect()
}

fn may_be_a_launcher(name: &str) -> bool {
    NAMES.contains(&name) || is_interpreter(name.as_ref())
}

impl Launcher {
    fn of(pid: u32) -> Option<Self> {
        let command = command_line(pid)?;
        let words = Invocation::parse(command.get(1..)?).program_and_arguments();
        let (name, arguments) = launchers::launcher_of(&words)?;
        Some(Self {
            pid,
            name,
            words: arguments.into(),
        })
    }

    /// The options that may be wrong, which only a comparison with the other nodes can show.
    /// Returns `None` unless all the step's nodes are to form one group.
    pub fn suspicions(&self, request: &Request) -> Option<Vec<Suspicion>> {
        let root = Root::of_process(self.pid).ok()?;
        let launch = Live::default().launch(&root, None).ok()?;
        let (ranks, _) = launchers::parse(&root, &launch, self.name, &self.words);
        let (least_nodes, _) = ranks.nodes?;
        if request.nodes <= 1 || least_nodes < request.nodes {
            return None;
        }

        let mut suspicions = Vec::new();
        if let Some((option, host)) = ranks.address
            && is_this_node(&host, request)
        {
            let what = format!("each node's own address in {option}");
            let fix = format!("name the job's first node on all of them: {option}={FIRST_NODE}");
            suspicions.push(Suspicion {
                topic: Topic::MeetingHost,
                value: 0,
                finding: self.never_meets(&what, &fix),
            });
        }
        if let Some((option, rank)) = ranks.node_rank {
            let what = format!("the same {option} on several nodes");
            let fix = format!(
                "let each node expand the variable: srun bash -c '... {option}=$SLURM_NODEID ...'"
            );
            suspicions.push(Suspicion {
                topic: Topic::NodeRank,
                value: rank.into(),
                finding: self.never_meets(&what, &fix),
            });
        }
        if let Some(id) = ranks.group_id {
            let what = "an --rdzv-id that differs between nodes";
            let fix = "use --rdzv-id=$SLURM_JOB_ID";
            suspicions.push(Suspicion {
                topic: Topic::GroupId,
                value: hash(id),
                finding: self.never_meets(what, fix),
            });
        }
        Some(suspicions)
    }

    fn never_meets(&self, what: &str, fix: &str) -> Finding {
        let message = format!(
            "{} runs with {what}, so its nodes will never meet",
            self.name
        );
        Finding::warn(Id::Rendezvous, Owner::Job, message)
            .fix(fix)
            .about(Subject::aspect(what))
    }
}

fn is_this_node(host: &str, request: &Request) -> bool {
    if let Ok(address) = host.parse::<IpAddr>() {
        let interfaces = net::read(&Root::host()).unwrap_or_default();
        let mut own_addresses = interfaces.iter().flat_map(|interface| &interface.addresses);
        return own_addresses.any(|own| own.ip == address);
    }
    let hostname = read("/proc/sys/kernel/hostname").unwrap_or_default();
    let own_names = [hostname.as_str(), request.node.as_str(), "localhost"];
    own_names
        .iter()
        .any(|own| first_label(own) == first_label(host))
}

fn first_label(name: &str) -> &str {
    name.trim().split('.').next().unwrap_or_default()
}
