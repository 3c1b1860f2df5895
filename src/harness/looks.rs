//! Real looks for the benchmark, and the parsers of what comes after the start.

use super::target::{Target, assert_is_text};
use crate::finding::{Finding, Id, Owner, When};
use crate::look::protocol::{Answer, Request, VERSION};
use crate::report::logfmt::{self, Origin, Parsed};
use crate::report::{self, StepId, hostlist, story};
use crate::sys::{Identity, wait_for};
use crate::watch::looker::{self, Looker};
use crate::workload::live::Live;
use std::ffi::CString;
use std::path::Path;
use std::time::{Duration, Instant};

pub(super) const TARGETS: &[Target] = &[
    Target {
        name: "look-answer",
        run: answer,
        seed: || {
            let finding =
                Finding::warn(Id::TcpFallback, Owner::Job, "slow").cause("why").figure("bytes", 9u64);
            serde_json::to_vec(&Answer { findings: vec![finding], ..Answer::default() }).unwrap()
        },
    },
    Target {
        name: "maps",
        run: |input| Live::default().read_maps(input).unwrap(),
        seed: || {
            b"7f0-7f1 r-xp 0 08:01 12   /lib/libmpi.so.40 (deleted)\n7f2-7f3 rw-s 0 00:19 3 /dev/shm/nccl-a\n"
                .into()
        },
    },
    Target {
        name: "job-record",
        run: |input| {
            let text = String::from_utf8_lossy(input);
            for record in story::from_scontrol(&text).iter().chain(&story::from_sacct(&text)) {
                story::tell(record, story::Focus::Job { first_bad_step: Some(record) })
                    .lines()
                    .for_each(assert_is_text);
            }
        },
        seed: || {
            b"7|FAILED|0:11|1:00|n1|preflight: event=oom id=oom-kill step=0 limit=9 signal=11\nJobId=7 JobName=a\n   JobState=TIMEOUT\n".into()
        },
    },
    Target {
        name: "host-list",
        run: |input| drop(hostlist::expand(&String::from_utf8_lossy(input))),
        seed: || b"login,r[1-2]n[01-04,19]".into(),
    },
];

/// Whatever a look says, root's own fields stay as root wrote them.
fn answer(input: &[u8]) {
    let origin = Origin { step: StepId { job: 5, step: 0 }, array_task: None, uid: 1000, node: "n1".into() };
    for finding in looker::vet(input).into_iter().flat_map(|answer| answer.findings) {
        report::for_user(&finding, "n1").lines().for_each(assert_is_text);
        let line = logfmt::line("finding", When::Run, &origin, &finding);
        let Parsed::Ours { fields, .. } = logfmt::parse(&line) else { panic!("cannot read back {line}") };
        for key in ["event", "job", "uid", "node", "when"] {
            assert_eq!(fields.iter().filter(|(name, _)| *name == key).count(), 1, "{line}");
        }
    }
}

/// As the watcher does it, so it needs root. Returns the notes for the next.
pub fn look(command: &str, cgroup: &Path, notes: String) -> String {
    let (nodes, tasks, local_tasks) = (2, 256, 128);
    let request = Request {
        version: VERSION,
        cgroup: cgroup.into(),
        nodes,
        tasks,
        local_tasks,
        notes,
        ..Request::default()
    };
    let patience = Duration::from_secs(60);
    let mut looker =
        Looker::start(&[CString::new(command).unwrap()], &Identity::default(), &request, patience).unwrap();
    loop {
        let (fd, event) = looker.interest();
        wait_for(fd, event, Instant::now() + patience);
        if looker.advance() {
            return looker.finish().unwrap().notes;
        }
    }
}
