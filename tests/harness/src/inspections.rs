//! The parsers of what comes after the start.

use super::target::{Target, assert_is_text};
use checks::workload::live::Live;
use cli::report::log_line::{self, Parsed};
use protocol::finding::{Finding, Id, Owner, When};
use protocol::inspection::Answer;
use protocol::report::logfmt::{self, Origin};
use protocol::report::{self, StepId, hostlist};
use step::signs::vetting::vet;

pub(super) const TARGETS: &[Target] = &[
    Target {
        name: "inspection-answer",
        run: answer,
        seed: || {
            let finding = Finding::warn(Id::TcpFallback, Owner::Job, "slow")
                .cause("why")
                .figure("bytes", 9u64);
            serde_json::to_vec(&Answer {
                findings: vec![finding],
                ..Answer::default()
            })
            .unwrap()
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
        name: "host-list",
        run: |input| drop(hostlist::expand(&String::from_utf8_lossy(input))),
        seed: || b"login,r[1-2]n[01-04,19]".into(),
    },
];

/// Whatever an inspection says, root's own fields stay as root wrote them.
fn answer(input: &[u8]) {
    let origin = Origin {
        step: StepId { job: 5, step: 0 },
        array_task: None,
        uid: 1000,
        node: "n1".into(),
    };
    let vetted = serde_json::from_slice(input).ok().map(vet);
    for finding in vetted.into_iter().flat_map(|answer| answer.findings) {
        report::for_user(&finding, "n1")
            .lines()
            .for_each(assert_is_text);
        let line = logfmt::line("finding", When::Run, &origin, &finding);
        let Parsed::Ours { fields, .. } = log_line::parse(&line) else {
            panic!("cannot read back {line}")
        };
        for key in ["event", "job", "uid", "node", "when"] {
            assert_eq!(
                fields.iter().filter(|(name, _)| *name == key).count(),
                1,
                "{line}"
            );
        }
    }
}
