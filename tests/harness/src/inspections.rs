//! The parsers of what comes after the start.

use super::target::{Target, assert_is_text};
use checks::workload::live::Live;
use cli::report::log_line::{self, Parsed};
use jobs::evidence::{Evidence, NamedBy, Output};
use jobs::marked::{Marked, Writer};
use jobs::read::{sacct, squeue};
use jobs::why::{array, explanation::Explained, job::explain};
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
        name: "job-record",
        run: job_record,
        seed: || {
            b"7|7|FAILED|0:11|n1|1:00|9|5|a|b|/|preflight: event=oom id=oom-kill step=0 limit=9 signal=11||sbatch -a 1|x\n\
              FAIL oom-kill on n1: in step 7.0\n  fix: more (first try: --mem=1G)\nstep 7.0 was not started. --preflight-skip=oom-kill.\n"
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

/// The same text stands for Slurm's records and for our lines in the job's output.
fn job_record(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for job in sacct::parse(&text, "|", 14)
        .iter()
        .chain(&squeue::parse(&text, "|"))
    {
        let lines = (0..).zip(text.lines()).map(|(offset, line)| Marked {
            offset,
            writer: if line.contains(" ON ") {
                Writer::Slurm
            } else {
                Writer::Plugin
            },
            text: line.into(),
        });
        let output = Output {
            path: "out".into(),
            lines: lines.collect(),
            unread_bytes: 0,
            is_untouched: true,
        };
        let explanation = explain(job, None, Evidence::of(job, output, NamedBy::User));
        assert_is_text(&explanation.text());
        assert_is_text(&array::summary(
            "7",
            &[Explained { job, explanation }],
            None,
            None,
        ));
    }
}
