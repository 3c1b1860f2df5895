//! Records and outputs of made-up jobs, for the tests of `why` and `usage`.

use crate::run::Run;
use crate::tree::Tree;
use jiff::tz::TimeZone;
use jobs::evidence::Evidence;
use jobs::read::gather::Gatherer;
use jobs::read::slurm::Slurm;
use jobs::record::{Outcome, Record};
use jobs::why::explanation::Explanation;
use jobs::why::job::explain;
use protocol::finding::{Finding, Id, MIB, Owner};
use protocol::report::{self, StepId, StepName};
use std::time::{Duration, Instant};
use step::exit::Status;

pub fn batch_step(job: &str) -> StepName {
    let number = job.split('_').next().unwrap().parse().unwrap();
    let mut step = StepName::plain(number, StepId::BATCH);
    if job.contains('_') {
        step.array_task = Some(job.into());
    }
    step
}

/// Returns today's report of a kill at 100 MiB.
pub fn kill_in(job: &str) -> String {
    let kill = Finding::fail(Id::OomKill, Owner::Job, "python3 was killed")
        .fix("ask for more memory (first try: --mem=200M)")
        .figure("limit", 100 * MIB)
        .figure("option", "--mem")
        .figure("next", 200 * MIB);
    report::with_fields(&kill, &batch_step(job), "n1")
}

pub fn outcome(state: &str) -> Outcome {
    Outcome {
        state: state.into(),
        nodes: "n1".into(),
        ..Outcome::default()
    }
}

pub fn job(id: &str, state: &str) -> Record {
    Record {
        outcome: outcome(state),
        is_batch: true,
        is_forgotten: false,
        time_limit: Some(300),
        ..Record::forgotten(id)
    }
}

pub fn failed(id: &str, code: u8) -> Record {
    let mut job = job(id, if code == 0 { "COMPLETED" } else { "FAILED" });
    job.outcome.status = Some(Status::Code(code));
    job
}

pub fn gatherer() -> Gatherer<'static> {
    Gatherer::new(Slurm::default(), Instant::now() + Duration::from_secs(600))
}

pub fn evidence(job: &Record, output: impl AsRef<[u8]>) -> Evidence {
    let tree = Tree::empty();
    tree.file("out", output);
    let path = tree.path("out");
    let mut gatherer = gatherer();
    gatherer.chosen = Some(&path);
    gatherer.evidence(job)
}

pub fn explanation(job: &Record, output: impl AsRef<[u8]>) -> Explanation {
    explain(job, None, evidence(job, output))
}

pub fn as_run(text: String) -> Run {
    Run {
        command: "why".into(),
        code: 0,
        stdout: String::new(),
        text,
    }
}

pub fn why(job: &Record, output: impl AsRef<[u8]>) -> Run {
    as_run(explanation(job, output).text(&TimeZone::UTC))
}
