//! The lines of an output that the plugin or Slurm has written, and their frames.
//!
//! The words of our lines are only shown, and never understood. What `why` knows comes from their fields.
//! A line without fields is only searched for the name of a step, so that it is not shown for another job.

use protocol::finding::{Id, Level};

/// A line that was found by its mark. It lacks that mark, and whatever stood before it.
pub struct Marked {
    /// The line is at this place in its file.
    pub offset: u64,
    pub writer: Writer,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Writer {
    Plugin,
    /// slurmstepd says that it ends the job.
    Slurm,
}

/// This is what one of the plugin's lines is, by its frame.
pub enum Frame<'a> {
    /// A report starts with `FAIL oom-kill on n1: message`.
    Headline(Headline<'a>),
    Detail(&'a str),
    Fix(&'a str),
    Fields(&'a str),
    Remark(&'a str),
}

pub struct Headline<'a> {
    pub level: Level,
    /// There is no id if a newer release has written the line.
    pub id: Option<Id>,
    pub nodes: &'a str,
    pub message: &'a str,
}

impl<'a> Frame<'a> {
    pub fn of(line: &'a str) -> Self {
        let text = line.trim();
        if text.starts_with("event=") {
            return Self::Fields(text);
        }
        if let Some(advice) = text.strip_prefix("fix: ") {
            return Self::Fix(advice);
        }
        if let Some(cause) = text.strip_prefix("cause: ") {
            return Self::Detail(cause);
        }
        // One space follows the mark, and a detail has more.
        if line.chars().take(2).all(char::is_whitespace) {
            return Self::Detail(text);
        }
        match headline(text) {
            Some(headline) => Self::Headline(headline),
            None => Self::Remark(text),
        }
    }
}

fn headline(text: &str) -> Option<Headline<'_>> {
    let (subject, message) = text.split_once(": ").unwrap_or((text, ""));
    let (level, subject) = subject.split_once(' ').unwrap_or((subject, ""));
    let (id, nodes) = subject.split_once(" on ").unwrap_or((subject, ""));
    if level.contains(char::is_lowercase) {
        return None;
    }
    Some(Headline {
        level: level_named(&level.to_ascii_lowercase())?,
        id: Id::from_name(id),
        nodes,
        message,
    })
}

pub fn level_named(name: &str) -> Option<Level> {
    let levels = [
        Level::Skip,
        Level::Ok,
        Level::Unknown,
        Level::Warn,
        Level::Fail,
    ];
    levels.into_iter().find(|level| level.name() == name)
}

/// Finds a step's name, such as `step 4182.0`, in a line that has no fields.
pub fn named_step(text: &str) -> Option<String> {
    for rest in text.split("step ").skip(1) {
        let word = rest.split([' ', ':', ',', ';', ')']).next()?;
        let word = word.trim_end_matches('.');
        if word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.') {
            return Some(word.into());
        }
    }
    None
}
