//! A cause from our line in AdminComment, for when the output is gone. That line has only ids and figures.

use crate::job_history::Cause;
use checks::manual;
use protocol::finding::{Bytes, Id};
use protocol::report::comment::{self, Fields};
use step::exit::{Status, larger_stack};

/// Each with the run that it is about.
pub fn causes(admin_comment: &str, job: &str) -> Vec<(u32, Cause)> {
    let (mut requeues, mut found) = (0, Vec::new());
    for line in comment::parse(admin_comment) {
        if comment::is_a_requeue(&line) {
            requeues += 1;
        } else {
            found.push((
                line.get("run")
                    .and_then(|run| run.parse().ok())
                    .unwrap_or(requeues),
                cause(&line, job),
            ));
        }
    }
    found
}

fn cause(fields: &Fields, job: &str) -> Cause {
    let field = |key: &str| *fields.get(key).unwrap_or(&"?");
    let bytes = |key: &str| {
        field(key)
            .parse()
            .ok()
            .filter(|bytes| *bytes > 0)
            .map(Bytes)
    };
    let (step, node, id) = (field("step"), field("node"), Id::from_name(field("id")));
    let rank = fields
        .get("rank")
        .filter(|_| step.parse::<u32>().is_ok())
        .map_or(String::new(), |rank| format!(", rank {rank}"));
    let what = match field("event") {
        "refused" => "was refused",
        "ended" => "was ended, as asked",
        _ => "had a fault",
    };
    let newer = format!("Only a newer slurm-preflight can explain {}.", field("id"));
    let mut message = format!(
        "step {step} {what}{rank}. {}",
        id.map_or(newer, |id| manual::headline(id).into())
    );
    if let Some(limit) = bytes("limit") {
        let whose = match field("scope") {
            "cap" => "a cap that the site has set".into(),
            "ancestor" => "shared by all jobs on the node".into(),
            "inner" => "set for a container".into(),
            scope => format!("set for the {scope}"),
        };
        message += &format!(" The limit was {limit}, {whose}.");
        message.extend(
            bytes("shmem")
                .filter(|files| files.0 >= limit.0 / 4)
                .map(|files| format!(" Files in memory used {files} of it.")),
        );
    }
    message.extend(
        field("signal")
            .parse()
            .ok()
            .map(|number| format!(" It {}.", Status::Signal(number).words())),
    );
    message.extend(fields.get("xid").map(|xid| format!(" It was Xid {xid}.")));
    let whose = if field("scope") == "step" {
        " for the step"
    } else {
        ""
    };
    let fix = match (bytes("next"), bytes("try")) {
        (Some(next), _) => Some(format!(
            "ask for more memory{whose} (first try: {}={})",
            field("option"),
            next.slurm_syntax()
        )),
        (_, Some(more)) => Some(format!(
            "ask for more memory{whose}: first try {more} on each node, with the option that the job used"
        )),
        _ if fields.contains_key("stack") => {
            Some(larger_stack(bytes("stack").map(|limit| limit.0)))
        }
        _ if field("owner") == "node" => Some(format!(
            "the node was at fault; submit the job again with --exclude={node}, and tell the admins"
        )),
        _ if field("scope") == "numa" => {
            Some("let the job use all NUMA nodes: leave out --membind or --mem-bind".into())
        }
        _ if id == Some(Id::OomKill) && field("owner") == "site" => {
            Some("the site has set this limit; use less memory, or ask the admins".into())
        }
        _ => id.map(manual::first_fix),
    };
    let was_fatal = ["refused", "ended"].contains(&field("event"));
    Cause {
        id,
        step: Some(format!("{job}.{step}")),
        nodes: node.into(),
        was_fatal,
        ..Cause::plain(message, fix)
    }
}
