//! A cause from our line in AdminComment, for when the output is gone. That line has only ids and figures.

use crate::cause::{Cause, Fix};
use checks::manual;
use protocol::finding::{Bytes, Id};
use protocol::report::comment::{self, Fields};
use step::exit::{Status, larger_stack};

/// Files in memory are named if they used at least one part in this many of the limit.
const NOTABLE_PART: u64 = 4;

/// This is the cause in one line of the comment.
pub struct CommentedCause {
    /// The line is about this run. The first run is 0.
    pub run: u32,
    pub cause: Cause,
}

pub fn causes(admin_comment: &str, job: &str) -> Vec<CommentedCause> {
    let mut requeues = 0;
    let mut causes = Vec::new();
    for fields in comment::parse(admin_comment) {
        if comment::is_a_requeue(&fields) {
            requeues += 1;
            continue;
        }
        let line = Line(fields);
        causes.push(CommentedCause {
            run: line.field("run").parse().unwrap_or(requeues),
            cause: cause(&line, job),
        });
    }
    causes
}

/// This says what the plugin did about a finding.
#[derive(PartialEq)]
enum Event {
    Refused,
    Ended,
    OnlyReported,
}

/// This is one of our lines in the comment.
struct Line<'a>(Fields<'a>);

impl Line<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).copied()
    }

    /// A field that is missing is shown as `?`.
    fn field(&self, key: &str) -> &str {
        self.get(key).unwrap_or("?")
    }

    /// A size of 0 counts as missing.
    fn bytes(&self, key: &str) -> Option<Bytes> {
        match self.get(key)?.parse().ok()? {
            0 => None,
            bytes => Some(Bytes(bytes)),
        }
    }

    fn id(&self) -> Option<Id> {
        Id::from_name(self.get("id")?)
    }

    fn event(&self) -> Event {
        match self.field("event") {
            "refused" => Event::Refused,
            "ended" => Event::Ended,
            _ => Event::OnlyReported,
        }
    }
}

fn cause(line: &Line, job: &str) -> Cause {
    let mut fix = fix(line).map(|text| Fix::plain(&text));
    if let Some(fix) = &mut fix {
        fix.take_request_from(|key| line.get(key));
        fix.excludes_the_nodes = line.field("owner") == "node";
        // The comment does not say whether the step has a request of its own.
        if line.field("scope") == "step" && line.get("try").is_some() {
            fix.is_for_the_step = true;
            fix.job_memory = None;
        }
    }
    Cause {
        id: line.id(),
        step: Some(format!("{job}.{}", line.field("step"))),
        nodes: line.field("node").into(),
        limit: line.bytes("limit").map(|limit| limit.0),
        was_fatal: line.event() != Event::OnlyReported,
        ..Cause::plain(message(line), fix)
    }
}

fn message(line: &Line) -> String {
    let mut parts = vec![what_happened(line), meaning(line)];
    if let Some(limit) = line.bytes("limit") {
        parts.push(format!("The limit was {limit}, {}.", whose_limit(line)));
        if let Some(files) = line.bytes("shmem")
            && files.0 >= limit.0 / NOTABLE_PART
        {
            parts.push(format!("Files in memory used {files} of it."));
        }
    }
    if let Ok(signal) = line.field("signal").parse() {
        parts.push(format!("It {}.", Status::Signal(signal).words()));
    }
    if let Some(xid) = line.get("xid") {
        parts.push(format!("It was Xid {xid}."));
    }
    parts.join(" ")
}

fn what_happened(line: &Line) -> String {
    let step = line.field("step");
    let what = match line.event() {
        Event::Refused => "was refused",
        Event::Ended => "was ended, as asked",
        Event::OnlyReported => "had a fault",
    };
    let is_sruns = step.parse::<u32>().is_ok();
    if is_sruns && let Some(rank) = line.get("rank") {
        return format!("step {step} {what}, rank {rank}.");
    }
    format!("step {step} {what}.")
}

fn meaning(line: &Line) -> String {
    match line.id() {
        Some(id) => manual::headline(id).into(),
        None => format!(
            "Only a newer slurm-preflight can explain {}.",
            line.field("id")
        ),
    }
}

fn whose_limit(line: &Line) -> String {
    match line.field("scope") {
        "cap" => "a cap that the site has set".into(),
        "ancestor" => "shared by all jobs on the node".into(),
        "inner" => "set for a container".into(),
        scope => format!("set for the {scope}"),
    }
}

fn fix(line: &Line) -> Option<String> {
    if let Some(fix) = more_memory(line) {
        return Some(fix);
    }
    if line.get("stack").is_some() {
        return Some(larger_stack(line.bytes("stack").map(|limit| limit.0)));
    }
    if line.field("owner") == "node" {
        let node = line.field("node");
        return Some(format!(
            "the node was at fault; submit the job again with --exclude={node}, and tell the admins"
        ));
    }
    if line.field("scope") == "numa" {
        return Some("let the job use all NUMA nodes: leave out --membind or --mem-bind".into());
    }
    if line.id() == Some(Id::OomKill) && line.field("owner") == "site" {
        return Some("the site has set this limit; use less memory, or ask the admins".into());
    }
    line.id().map(manual::first_fix)
}

fn more_memory(line: &Line) -> Option<String> {
    let ask = if line.field("scope") == "step" {
        "ask for more memory for the step"
    } else {
        "ask for more memory"
    };
    if let Some(next) = line.bytes("next") {
        let option = line.field("option");
        return Some(format!(
            "{ask} (first try: {option}={})",
            next.slurm_syntax()
        ));
    }
    let more = line.bytes("try")?;
    Some(format!(
        "{ask}: first try {more} on each node, with the option that the job used"
    ))
}
