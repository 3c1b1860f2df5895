//! Reads the lines that the plugin has printed back into findings.

use protocol::finding::{Id, Level};
use serde::Serialize;
use std::time::Duration;
use step::history::{Entry, first_cause};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Cause {
    /// `None` if only Slurm's state tells of it.
    pub id: Option<Id>,
    #[serde(skip)]
    pub is_a_warning: bool,
    /// As in `4182.0`, if the lines say so.
    pub step: Option<String>,
    pub nodes: String,
    pub message: String,
    pub details: Vec<String>,
    pub fix: Option<String>,
    /// The step was refused or ended for it.
    #[serde(skip)]
    pub was_fatal: bool,
}

impl Cause {
    pub fn plain(message: impl Into<String>, fix: impl Into<Option<String>>) -> Self {
        Self {
            message: message.into(),
            fix: fix.into(),
            ..Self::default()
        }
    }

    /// It was seen, and not just predicted.
    pub fn has_happened(&self) -> bool {
        self.entry(0)
            .is_some_and(|entry| entry.is_harm() || entry.id == Id::TaskFailed)
    }

    /// Only the order of the lines is known. A failure that was printed before a kill was a crash, and well before it.
    pub fn entry(&self, place: usize) -> Option<Entry> {
        let level = if self.is_a_warning {
            Level::Warn
        } else {
            Level::Fail
        };
        Some(Entry {
            id: self.id?,
            level,
            at: Duration::from_secs(60 * place as u64),
            has_crashed: true,
        })
    }
}

/// One run of a job.
#[derive(Debug, Default)]
pub struct History {
    pub findings: Vec<Cause>,
    /// Our other lines, each with the step that it names.
    pub remarks: Vec<(Option<String>, String)>,
}

impl History {
    pub fn first_cause(&self) -> Option<&Cause> {
        let entries: Vec<_> = (0..)
            .zip(&self.findings)
            .filter_map(|(place, finding)| finding.entry(place))
            .collect();
        let first = first_cause(&entries).map(|place| &self.findings[place]);
        // What only warns can end a step too, if that was asked for.
        let fatal = self.findings.iter().find(|finding| finding.was_fatal);
        first
            .filter(|first| fatal.is_none() || first.has_happened())
            .or(fatal)
    }

    pub fn remark(&self, start: &str) -> Option<&(Option<String>, String)> {
        self.remarks
            .iter()
            .rfind(|(_, line)| line.starts_with(start))
    }

    /// The fix of a kill follows the line that says why the job was not requeued.
    fn add_late_fix(&mut self, line: &str) {
        let Some(fix) = line.strip_prefix("fix: ") else {
            return;
        };
        for kill in self
            .findings
            .iter_mut()
            .filter(|finding| finding.id == Some(Id::OomKill))
        {
            kill.fix.get_or_insert(fix.into());
        }
    }

    fn add(&mut self, line: &str) {
        let step = named_step(line);
        if let Some(finding) = headline(line) {
            return self.findings.push(Cause { step, ..finding });
        }
        // The findings before a refusal name no step, and the refusal lists their ids.
        let ids = line
            .split_once("--preflight-skip=")
            .or(line.split_once("slurm-preflight explain "));
        let ids = ids.filter(|_| line.starts_with("step ")).or(line
            .split_once(" because of ")
            .filter(|_| line.starts_with("ending ")));
        for id in ids
            .iter()
            .flat_map(|(_, rest)| rest.split(['.', '`', ' ']).next())
            .flat_map(|ids| ids.split(','))
        {
            if let Some(finding) = self
                .findings
                .iter_mut()
                .rfind(|finding| finding.id == Id::from_name(id))
            {
                (finding.was_fatal, finding.step) = (true, step.clone());
            }
        }
        self.remarks.push((step, line.into()));
    }
}

/// Each run that is still in the output, oldest first. There is at least one.
pub fn runs(lines: &[String]) -> Vec<History> {
    let (mut runs, mut is_in_a_finding) = (vec![History::default()], false);
    for line in lines {
        let is_a_new_run = ["this job was requeued", "this job was restarted"]
            .iter()
            .any(|start| line.starts_with(start));
        runs.extend(is_a_new_run.then(History::default));
        let Some(run) = runs.last_mut() else { break };
        match (
            line.strip_prefix("  "),
            run.findings.last_mut().filter(|_| is_in_a_finding),
        ) {
            (Some(line), Some(finding)) => match line.strip_prefix("fix: ") {
                Some(fix) => finding.fix = Some(fix.into()),
                None => finding
                    .details
                    .push(line.strip_prefix("cause: ").unwrap_or(line).into()),
            },
            (Some(line), None) => run.add_late_fix(line),
            (None, _) => {
                let before = run.findings.len();
                run.add(line);
                is_in_a_finding = run.findings.len() > before;
            }
        }
    }
    runs
}

/// `FAIL oom-kill on n1: …`
fn headline(line: &str) -> Option<Cause> {
    let (level, rest) = line
        .split_once(' ')
        .filter(|(level, _)| ["FAIL", "WARN"].contains(level))?;
    let (subject, message) = rest.split_once(": ")?;
    let (id, nodes) = subject.split_once(" on ").unwrap_or((subject, ""));
    Some(Cause {
        id: Some(Id::from_name(id)?),
        is_a_warning: level == "WARN",
        nodes: nodes.into(),
        ..Cause::plain(message, None)
    })
}

/// From `step 4182.0`, or from `the batch shell of job 4182`.
fn named_step(line: &str) -> Option<String> {
    let word_after = |start| {
        let words = line
            .split(start)
            .skip(1)
            .filter_map(|rest: &str| rest.split([' ', ':', ',', ';', ')']).next());
        words
            .into_iter()
            .find(|word| word.starts_with(|c: char| c.is_ascii_digit()))
    };
    let shell = if line.contains("interactive shell") {
        "interactive"
    } else {
        "batch"
    };
    let step = word_after("step ")
        .filter(|step| step.contains('.'))
        .map(|step| step.trim_end_matches('.').into());
    step.or_else(|| Some(format!("{}.{shell}", word_after("shell of job ")?)))
}
