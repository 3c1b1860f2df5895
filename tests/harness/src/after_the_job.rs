//! The readers of what a job leaves behind: Slurm's record, its script, and its output with our fields.

use super::target::{Target, assert_is_text};
use jiff::tz::TimeZone;
use jobs::evidence::{Evidence, NamedBy};
use jobs::read::{output_file, sacct, squeue};
use jobs::record::Record;
use jobs::resources::Accounting;
use jobs::usage::{run::Run, summary::Summary, table};
use jobs::why::{array, explanation::Explained, job::explain};
use std::time::Instant;

const OUTPUT: &[u8] = b"0: Traceback (most recent call last):\n0:   File \"a.py\", line 1\n0: KeyError: 'x'\n\
    9%|#| 1/9 [00:01<00:09, 1it/s]\r./s: line 2: bwa: command not found\nError:\n  \x1b[1mNo such file or directory\n\
    preflight: FAIL oom-kill on n1: in step 7.0\npreflight:   fix: more\n\
    preflight: event=finding job=7 step=0 level=fail id=oom-kill owner=node node=\"n[1-2]\" option=--mem next=9 limit=5\n\
    preflight: refused\npreflight: event=refused job=7 step=0 ids=oom-kill\n\
    preflight: memory\npreflight: event=usage job=7 step=batch needed=9 bound=exact to_fit=9 limit=99 complete=1\n\
    *** JOB 7 ON n1 CANCELLED AT 1 DUE TO JOB REQUEUE ***\npreflight: event=restarted job=7 step=batch\n";
const RECORDS: &[u8] = b"7_1|7|FAILED|0:11|n1|1:00|0:09|1|9|5|a|b|p|/|preflight: event=oom id=oom-kill step=0 limit=9 signal=11||\
    sbatch -a 1 --mem-per-cpu=9 -c2 --wrap a|cpu=2,mem=9M,node=1|cpu=2|1|00:01.5|||%x||\n\
    7_1.batch|7.batch|OUT_OF_MEMORY|0:125|n1||0:09|1|9|||batch||||||cpu=2,mem=9M,node=1||1|00:01.5|9K|cpu=00:00:01,mem=9K|||\n";

pub(super) const TARGETS: &[Target] = &[
    Target {
        name: "job-record",
        run: records,
        seed: || RECORDS.into(),
    },
    Target {
        name: "job-output",
        run: output,
        seed: || OUTPUT.into(),
    },
    Target {
        name: "batch-script",
        run: script,
        seed: || {
            b"#!/bin/sh\n#SBATCH -a 1-9%2 --mem=1G\nulimit -v 9\n#SBATCH -t 9 -c2 --gres=gpu:2\ncat <<E\n#SBATCH\nE\n".into()
        },
    },
];

fn records(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let accounted = sacct::parse(&text, "|", &sacct::FIELDS);
    for job in accounted.iter().chain(&squeue::parse(&text, "|")) {
        ask_about(job, b"");
    }
}

fn job_that_ended_as(state: &str) -> Record {
    let text = String::from_utf8_lossy(RECORDS)
        .replace("FAILED", state)
        .replace("OUT_OF_MEMORY", state);
    sacct::parse(&text, "|", &sacct::FIELDS).remove(0)
}

fn output(input: &[u8]) {
    for state in ["FAILED", "COMPLETED", "TIMEOUT"] {
        ask_about(&job_that_ended_as(state), input);
    }
}

fn script(input: &[u8]) {
    let job = Record {
        script_text: Some(String::from_utf8_lossy(input).into()),
        ..job_that_ended_as("FAILED")
    };
    ask_about(&job, b"MemoryError\n");
}

fn ask_about(job: &Record, output: &[u8]) {
    let read_at = |buffer: &mut [u8], offset: u64| {
        std::io::Read::read(&mut &output[offset as usize..], buffer)
    };
    let Ok(output) =
        output_file::scan("out".as_ref(), output.len() as u64, read_at, Instant::now())
    else {
        return;
    };
    let evidence = Evidence::of(job, output, NamedBy::User, true);
    if let Some(summary) = Summary::of(
        &[Run::of(job, &evidence, Accounting::default())],
        None,
        Accounting::default(),
    ) {
        let style = table::Style {
            has_utf8: true,
            has_colour: false,
        };
        assert_is_text(&table::text(&summary, style));
    }
    let explanation = explain(job, None, evidence);
    assert_is_text(&explanation.text(&TimeZone::UTC));
    assert_is_text(&array::summary(
        "7",
        &[Explained { job, explanation }],
        None,
        None,
    ));
}
