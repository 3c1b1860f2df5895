//! Our line in a job's AdminComment or Comment, written and read. Every user can read it, so it has no free text.

use super::logfmt::{MARKER, Origin};
use crate::finding::text::excerpt;
use crate::finding::{Figure, Finding};
use crate::memory::MemoryRequest;
use std::collections::BTreeMap;
use std::fmt::Write;

const SEPARATOR: &str = "; ";
/// Of a finding's numbers, only these go into the line.
const NUMBERS: [&str; 13] = [
    "rank", "signal", "exit", "stack", "xid", "limit", "shmem", "try", "had", "next", "argument",
    "tries", "run",
];
/// Of its texts only these do, since root chooses their values from a few words.
const WORDS: [&str; 2] = ["scope", "option"];

/// Returns our line for one event of a step.
pub fn line(event: &str, origin: &Origin, finding: &Finding) -> String {
    let id = finding.id;
    let owner = finding.owner.name();
    let step = origin.step.step_name();
    let node = &origin.node;
    let mut line = format!("{MARKER}{event} id={id} owner={owner} step={step} node={node}");
    for (key, figure) in &finding.figures {
        match figure {
            Figure::Number(number) if NUMBERS.contains(&key.as_str()) => {
                let _ = write!(line, " {key}={number}");
            }
            Figure::Text(word) if WORDS.contains(&key.as_str()) => {
                let _ = write!(line, " {key}={word}");
            }
            _ => {}
        }
    }
    line
}

/// Adds `line` to a comment. Whatever was there stays in front.
pub fn append(comment: &[u8], line: &str) -> Vec<u8> {
    let separator = if comment.is_empty() { "" } else { SEPARATOR };
    [comment, separator.as_bytes(), line.as_bytes()].concat()
}

/// The values of one of our lines, by their keys.
pub type Fields<'a> = BTreeMap<&'a str, &'a str>;

pub fn is_a_requeue(line: &Fields) -> bool {
    line.get("event") == Some(&"requeued")
}

/// Returns what the job had and what it was to get, if `line` is about a requeue for more memory.
pub fn requests(line: &Fields) -> Option<(MemoryRequest, MemoryRequest)> {
    let option = line.get("option")?;
    let request = |key| MemoryRequest::parse(option, &format!("{}b", line.get(key)?));
    Some((request("had")?, request("next")?))
}

/// Adds the note of a requeue. It replaces an earlier try's note for the same run.
pub fn with_requeue(comment: &[u8], note: &str) -> Vec<u8> {
    let Some(new) = parse(note).next() else {
        return comment.into();
    };
    // Slurm keeps a comment short, and of the requeues for more memory only the latest matters.
    let is_replaced = |old: &Fields| {
        let are_both_for_memory = requests(old).is_some() && requests(&new).is_some();
        old.get("run") == new.get("run") || are_both_for_memory
    };
    append(&without_requeues(comment, is_replaced), note)
}

/// Takes back the note of a requeue that was to end `run`.
pub fn without_requeue(comment: &[u8], run: u32) -> Vec<u8> {
    let run = run.to_string();
    without_requeues(comment, |note| note.get("run") == Some(&run.as_str()))
}

/// The user's own text stays as it is, even if it is not UTF-8.
fn without_requeues(comment: &[u8], is_unwanted: impl Fn(&Fields) -> bool) -> Vec<u8> {
    let mut kept: Vec<&[u8]> = Vec::new();
    for part in comment.split(|byte| *byte == b';') {
        let text = str::from_utf8(part).unwrap_or_default().trim_start();
        let is_dropped = text.starts_with(MARKER)
            && parse(text).any(|line| is_a_requeue(&line) && is_unwanted(&line));
        if !is_dropped {
            kept.push(part);
        }
    }
    kept.join(&b';')
}

/// Returns the reason for the requeue that `line` is about, in words.
pub fn reason(line: &Fields) -> String {
    let field = |key| excerpt(line.get(key).unwrap_or(&"?"));
    match requests(line) {
        Some((had, _)) => format!("it ran out of memory with {had}"),
        None => format!("{} had the fault {}", field("node"), field("id")),
    }
}

/// Returns the requeues that have happened, by the run that each has ended.
pub fn requeues(comment: &str, restarts: u32) -> BTreeMap<u32, Fields<'_>> {
    let mut by_run = BTreeMap::new();
    for line in parse(comment).filter(is_a_requeue) {
        // A line is written before its requeue, so one of this very run has had none.
        if let Some(run) = run_of(&line)
            && run < restarts
        {
            by_run.insert(run, line);
        }
    }
    by_run
}

fn run_of(line: &Fields) -> Option<u32> {
    line.get("run")?.parse().ok()
}

/// Returns our lines, oldest first.
pub fn parse(comment: &str) -> impl Iterator<Item = Fields<'_>> {
    comment.split(MARKER).skip(1).map(parse_line)
}

/// Reads what follows a marker. The line ends at the first word that is not a field.
fn parse_line(after_marker: &str) -> Fields<'_> {
    let line = after_marker.split([';', '\n']).next().unwrap_or_default();
    let mut words = line.split(' ');
    let event = words.next().unwrap_or_default();
    let mut fields = Fields::new();
    for (key, value) in words.map_while(|word| word.split_once('=')) {
        fields.insert(key, value);
    }
    // The event comes last, so that no field of the same name replaces it.
    fields.insert("event", event);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::{Id, Owner};
    use crate::report::StepId;

    #[test]
    fn a_note_replaces_its_own_earlier_try_and_leaves_the_users_text_alone() {
        let bad_node = "preflight: event=requeued id=rdma-denied tries=1 run=0";
        let for_memory = |run: u32| {
            format!("preflight: event=requeued id=oom-kill option=--mem had=1 next=2 run={run}")
        };
        let mut comment = b"caf\xe9;a; b".to_vec();
        for note in [
            bad_node,
            bad_node,
            &for_memory(1),
            &for_memory(2),
            &for_memory(2),
        ] {
            comment = with_requeue(&comment, note);
        }
        let text = String::from_utf8_lossy(&comment);
        assert!(
            text.ends_with(&format!(";a; b; {bad_node}; {}", for_memory(2))),
            "{text}"
        );
        assert_eq!(
            without_requeue(&without_requeue(&comment, 2), 0),
            b"caf\xe9;a; b"
        );
    }

    #[test]
    fn it_has_no_name_and_reads_back_beside_the_sites_text() {
        let origin = Origin {
            step: StepId { job: 7, step: 2 },
            array_task: None,
            uid: 1000,
            node: "n2".into(),
        };
        let finding = Finding::fail(Id::OomKill, Owner::Job, "secret")
            .figure("comm", "secret")
            .figure("rank", 3u32);
        let line = line("oom", &origin, &finding.figure("scope", "job"));
        assert_eq!(
            line,
            "preflight: event=oom id=oom-kill owner=job step=2 node=n2 rank=3 scope=job"
        );
        let comment =
            String::from_utf8(append(&append(br#"{"a": 1}"#, &line), "site=later")).unwrap();
        let lines: Vec<_> = parse(&comment).collect();
        assert!(comment.starts_with(r#"{"a": 1}; preflight"#));
        assert_eq!(
            (
                lines.len(),
                lines[0]["event"],
                lines[0]["scope"],
                lines[0].get("site")
            ),
            (1, "oom", "job", None)
        );
    }
}
