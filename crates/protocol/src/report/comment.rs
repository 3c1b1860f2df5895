//! Our line in a job's AdminComment or Comment, written and read. Every user can read it, so it has no free text.

use super::logfmt::{MARKER, Origin};
use crate::finding::text::excerpt;
use crate::finding::{Figure, Finding};
use crate::memory::MemoryRequest;
use std::collections::BTreeMap;
use std::fmt::Write;

const SEPARATOR: &str = "; ";
const NUMBERS: [&str; 12] =
    ["rank", "signal", "exit", "stack", "xid", "limit", "shmem", "try", "had", "next", "tries", "run"];
/// Root chooses their values from a few words.
const WORDS: [&str; 2] = ["scope", "option"];

pub fn line(event: &str, origin: &Origin, finding: &Finding) -> String {
    let (id, owner, step, node) = (finding.id, finding.owner.name(), origin.step.step_name(), &origin.node);
    let mut line = format!("{MARKER}{event} id={id} owner={owner} step={step} node={node}");
    for (key, figure) in &finding.figures {
        match figure {
            Figure::Number(number) if NUMBERS.contains(&key.as_str()) => _ = write!(line, " {key}={number}"),
            Figure::Text(word) if WORDS.contains(&key.as_str()) => _ = write!(line, " {key}={word}"),
            _ => {}
        }
    }
    line
}

/// Whatever was there stays in front.
pub fn append(comment: &[u8], line: &str) -> Vec<u8> {
    [comment, if comment.is_empty() { b"" } else { SEPARATOR.as_bytes() }, line.as_bytes()].concat()
}

pub type Fields<'a> = BTreeMap<&'a str, &'a str>;

pub fn is_a_requeue(line: &Fields) -> bool {
    line.get("event") == Some(&"requeued")
}

/// Of a requeue for more memory: what the job had, and what it was to get.
pub fn requests(line: &Fields) -> Option<(MemoryRequest, MemoryRequest)> {
    let request = |key| MemoryRequest::parse(line.get("option")?, &format!("{}b", line.get(key)?));
    request("had").zip(request("next"))
}

/// Slurm keeps a comment short, and only the latest such line matters.
pub fn without_requeues_for_memory(comment: &[u8]) -> Vec<u8> {
    let Ok(text) = str::from_utf8(comment) else { return comment.into() };
    let is_kept = |part: &&str| !part.starts_with(&format!("{MARKER}requeued id=oom-kill "));
    text.split(SEPARATOR).filter(is_kept).collect::<Vec<_>>().join(SEPARATOR).into()
}

/// Of a requeue.
pub fn reason(line: &Fields) -> String {
    let field = |key| excerpt(line.get(key).unwrap_or(&"?"));
    match requests(line) {
        Some((had, _)) => format!("it ran out of memory with {had}"),
        None => format!("{} had the fault {}", field("node"), field("id")),
    }
}

/// By the run that each has ended. A line is written before its requeue, so one of this very run has had none.
pub fn requeues(comment: &str, restarts: u32) -> BTreeMap<u32, Fields<'_>> {
    let numbered =
        parse(comment).filter(is_a_requeue).filter_map(|line| Some((line.get("run")?.parse().ok()?, line)));
    numbered.filter(|(run, _)| *run < restarts).collect()
}

/// Our lines, oldest first.
pub fn parse(comment: &str) -> impl Iterator<Item = Fields<'_>> {
    comment.split(MARKER).skip(1).map(|rest| {
        let mut words = rest.split([';', '\n']).next().unwrap_or_default().split(' ');
        let event = ("event", words.next().unwrap_or_default());
        words.map_while(|word| word.split_once('=')).chain([event]).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::{Id, Owner};
    use crate::report::StepId;

    #[test]
    fn it_has_no_name_and_reads_back_beside_the_sites_text() {
        let origin =
            Origin { step: StepId { job: 7, step: 2 }, array_task: None, uid: 1000, node: "n2".into() };
        let finding =
            Finding::fail(Id::OomKill, Owner::Job, "secret").figure("comm", "secret").figure("rank", 3u32);
        let line = line("oom", &origin, &finding.figure("scope", "job"));
        assert_eq!(line, "preflight: event=oom id=oom-kill owner=job step=2 node=n2 rank=3 scope=job");
        let comment = String::from_utf8(append(&append(br#"{"a": 1}"#, &line), "site=later")).unwrap();
        let lines: Vec<_> = parse(&comment).collect();
        assert!(comment.starts_with(r#"{"a": 1}; preflight"#));
        assert_eq!(
            (lines.len(), lines[0]["event"], lines[0]["scope"], lines[0].get("site")),
            (1, "oom", "job", None)
        );
    }
}
