//! torchrun and its like, while they run. The shell has filled in their options by now.

use super::census::{Census, command_line, read};
use crate::files::Root;
use crate::probe::net;
use crate::rules::ranks::FIRST_NODE;
use crate::workload::launchers;
use crate::workload::live::Live;
use crate::workload::python::invocation::{Invocation, is_interpreter};
use crate::workload::ranks::Ranks;
use protocol::finding::{Finding, Id, Owner, Subject};
use protocol::inspection::{Request, Suspicion, Topic};
use std::ffi::OsString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

const NAMES: [&str; 4] = ["torchrun", "pt_elastic", "accelerate", "deepspeed"];
/// A launcher starts before its workers.
const MOST_CANDIDATES: usize = 8;

pub struct Launcher {
    pub pid: u32,
    name: &'static str,
    words: Vec<OsString>,
}

/// The same on every node.
pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

pub fn find(census: &Census) -> Vec<Launcher> {
    let candidates = census
        .processes
        .iter()
        .filter(|process| NAMES.contains(&&*process.name) || is_interpreter(process.name.as_ref()));
    let launcher = |pid: u32| {
        let words = Invocation::parse(command_line(pid)?.get(1..)?).program_and_arguments();
        launchers::launcher_of(&words).map(|(name, words)| Launcher {
            pid,
            name,
            words: words.into(),
        })
    };
    candidates
        .take(MOST_CANDIDATES)
        .filter_map(|process| launcher(process.pid))
        .collect()
}

impl Launcher {
    /// Only where all the step's nodes are to form one group.
    pub fn suspicions(&self, request: &Request) -> Option<Vec<Suspicion>> {
        let root = Root::of_process(self.pid).ok()?;
        let launch = Live::default().launch(&root, None).ok()?;
        let (
            Ranks {
                nodes,
                node_rank,
                address,
                group_id,
                ..
            },
            _,
        ) = launchers::parse(&root, &launch, self.name, &self.words);
        nodes.filter(|(least, _)| *least >= request.nodes && request.nodes > 1)?;
        let suspect = |topic, value, what: String, fix: String| {
            let message = format!(
                "{} runs with {what}, so its nodes will never meet",
                self.name
            );
            let finding = Finding::warn(Id::Rendezvous, Owner::Job, message)
                .fix(fix)
                .about(Subject::aspect(&what));
            Suspicion {
                topic,
                value,
                finding,
            }
        };
        let host = address
            .filter(|(_, host)| is_this_node(host, request))
            .map(|(option, _)| {
                let fix =
                    format!("name the job's first node on all of them: {option}={FIRST_NODE}");
                suspect(
                    Topic::MeetingHost,
                    0,
                    format!("each node's own address in {option}"),
                    fix,
                )
            });
        let rank = node_rank.map(|(option, rank)| {
            let fix = format!(
                "let each node expand the variable: srun bash -c '... {option}=$SLURM_NODEID ...'"
            );
            suspect(
                Topic::NodeRank,
                rank.into(),
                format!("the same {option} on several nodes"),
                fix,
            )
        });
        let id = group_id.map(|id| {
            suspect(
                Topic::GroupId,
                hash(id),
                "an --rdzv-id that differs between nodes".into(),
                "use --rdzv-id=$SLURM_JOB_ID".into(),
            )
        });
        Some([host, rank, id].into_iter().flatten().collect())
    }
}

fn is_this_node(host: &str, request: &Request) -> bool {
    let label = |name: &str| name.trim().split('.').next().unwrap_or_default().to_owned();
    match host.parse::<std::net::IpAddr>() {
        Ok(address) => net::read(&Root::host())
            .iter()
            .flatten()
            .flat_map(|interface| &interface.addresses)
            .any(|own| own.ip == address),
        Err(_) => [
            read("/proc/sys/kernel/hostname").unwrap_or_default(),
            request.node.clone(),
            "localhost".into(),
        ]
        .iter()
        .any(|own| label(own) == label(host)),
    }
}
