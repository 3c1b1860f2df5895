//! Turns our own English sentences back into data.
//!
//! No other module matches our wording, so a message that is reworded has to be mended only here.

use crate::cause::{Cause, Fix, MORE_TIME, MoreMemory};
use crate::remark::{Aftermath, Remark, RemarkKind};
use protocol::finding::{Id, Level};
use protocol::memory::MemoryRequest;

/// This is the meaning of one line that the plugin has printed.
pub enum Line {
    /// A finding starts with this line. Its details and its fix follow.
    Headline(Cause),
    Detail(String),
    Fix(Fix),
    Remark(Remark),
}

/// `text` is what follows `preflight: `.
pub fn line(text: &str) -> Line {
    if let Some(indented) = text.strip_prefix("  ") {
        return indented_line(indented);
    }
    if let Some(finding) = headline(text) {
        return Line::Headline(finding);
    }
    Line::Remark(Remark {
        step: named_step(text),
        text: text.into(),
        kind: remark_kind(text),
        is_worth_a_note: is_worth_a_note(text),
    })
}

fn indented_line(text: &str) -> Line {
    if let Some(advice) = text.strip_prefix("fix: ") {
        return Line::Fix(fix(advice));
    }
    Line::Detail(text.strip_prefix("cause: ").unwrap_or(text).into())
}

/// Reads `FAIL oom-kill on n1: …`.
fn headline(text: &str) -> Option<Cause> {
    let (level, rest) = text.split_once(' ')?;
    let level = match level {
        "FAIL" => Level::Fail,
        "WARN" => Level::Warn,
        _ => return None,
    };
    let (subject, message) = rest.split_once(": ")?;
    let (id, nodes) = subject.split_once(" on ").unwrap_or((subject, ""));
    Some(Cause {
        id: Some(Id::from_name(id)?),
        level,
        step: named_step(text),
        nodes: nodes.into(),
        ..Cause::plain(message, None)
    })
}

/// Finds `step 4182.0`, or `the batch shell of job 4182`.
fn named_step(text: &str) -> Option<String> {
    if let Some(step) = id_after("step ", text)
        && step.contains('.')
    {
        return Some(step.trim_end_matches('.').into());
    }
    let job = id_after("shell of job ", text)?;
    if text.contains("interactive shell") {
        return Some(format!("{job}.interactive"));
    }
    Some(format!("{job}.batch"))
}

/// Returns the first word that follows `phrase` and starts with a digit.
fn id_after<'a>(phrase: &str, text: &'a str) -> Option<&'a str> {
    for rest in text.split(phrase).skip(1) {
        let word = up_to(&[' ', ':', ',', ';', ')'], rest);
        if word.starts_with(|c: char| c.is_ascii_digit()) {
            return Some(word);
        }
    }
    None
}

fn up_to<'a>(ends: &[char], text: &'a str) -> &'a str {
    text.split(ends).next().unwrap_or_default()
}

fn remark_kind(text: &str) -> RemarkKind {
    if text.starts_with("this job was requeued") || text.starts_with("this job was restarted") {
        return RemarkKind::NewRun;
    }
    if text.starts_with("at the time limit, ") {
        let observation = up_to(&[';'], text).into();
        return RemarkKind::StillAtTimeLimit { observation };
    }
    if text.starts_with("after ") {
        return RemarkKind::Aftermath(aftermath(text));
    }
    if let Some(because_of) = reasons_for_a_stop(text) {
        return RemarkKind::Stopped { because_of };
    }
    RemarkKind::Other
}

fn aftermath(text: &str) -> Aftermath {
    let others_kept_running = text.contains("more task") && text.contains("kept running");
    Aftermath {
        follows_a_kill: text.starts_with("after that kill"),
        kept_running: text.contains(" running"),
        results_may_be_incomplete: text.ends_with("incomplete"),
        lacks_advice: others_kept_running && !text.contains("--kill-on-bad-exit"),
    }
}

/// Returns the ids in a line that refuses or ends a step.
fn reasons_for_a_stop(text: &str) -> Option<Vec<Id>> {
    let (_, rest) = if text.starts_with("step ") {
        text.split_once("--preflight-skip=")
            .or(text.split_once("slurm-preflight explain "))?
    } else if text.starts_with("ending ") {
        text.split_once(" because of ")?
    } else {
        return None;
    };
    let list = up_to(&['.', '`', ' '], rest);
    Some(list.split(',').filter_map(Id::from_name).collect())
}

fn is_worth_a_note(text: &str) -> bool {
    text.contains(" was not requeued: ")
        || text.ends_with("without a requeue")
        || text.contains(" is requeued with ")
        || text.starts_with("memory: ")
}

/// Finds out what a fix asks for. The plugin, the manual or `why` itself may have worded it.
pub fn fix(text: &str) -> Fix {
    Fix {
        text: text.into(),
        job_memory: job_memory(text),
        is_for_the_step: text.contains(" for the step"),
        asks_for_more_time: text == MORE_TIME,
        excludes_the_nodes: text.contains("again with --exclude="),
        is_for_admins: text.starts_with("admins: "),
    }
}

/// Reads `(first try: --mem=200M)`, if those options are the job's own.
fn job_memory(fix: &str) -> Option<MoreMemory> {
    if fix.contains("for the step (") {
        return None;
    }
    let (_, rest) = fix.split_once("(first try: ")?;
    let (options, _) = rest.split_once(')')?;
    let first_option = up_to(&[' '], options);
    let request = MemoryRequest::among(&[first_option.into()])?;
    Some(MoreMemory {
        bytes: request.bytes,
        options: options.into(),
    })
}
