//! Puts marked lines together into findings, and those into the runs of a job.

use crate::cause::{Cause, Fix};
use crate::history::{Cancellation, History, MeasuredNeed, Remark, RemarkKind};
use crate::logfmt::Fields;
use crate::marked::{Frame, Headline, Marked, Writer, level_named, named_step};
use protocol::finding::{Id, Level};
use protocol::memory::{Bound, Per};
use protocol::report::fields;

/// A run that is being ended prints at most this many bytes after Slurm's line.
const LAST_WORDS: u64 = 64 << 10;
/// No report of ours has more, so the rest is an imitation.
const MOST_DETAILS: usize = 16;

/// Returns each run that is still in the output, oldest first. There is at least one.
pub fn from_lines(lines: &[Marked]) -> Vec<History> {
    let mut reader = Reader::default();
    for line in lines {
        match line.writer {
            Writer::Plugin => reader.add_ours(line),
            Writer::Slurm => reader.add_slurms(line),
        }
    }
    reader.finish()
}

/// This is the report that is being read. Its fields may still follow.
#[derive(Default)]
enum Open {
    #[default]
    Nothing,
    Finding(Cause),
    Remark(Remark),
    /// A fix has come without a headline.
    Advice(String),
}

#[derive(Default)]
struct Reader {
    earlier: Vec<History>,
    run: History,
    open: Open,
    /// Slurm's line about a requeue has begun this run. The plugin may still say where it really begins.
    follows_slurms_requeue: bool,
}

impl Reader {
    fn add_ours(&mut self, line: &Marked) {
        match Frame::of(&line.text) {
            Frame::Headline(headline) => {
                self.close();
                self.open = Open::Finding(self.finding(&headline));
            }
            Frame::Detail(detail) => {
                if let Open::Finding(finding) = &mut self.open
                    && finding.details.len() < MOST_DETAILS
                {
                    finding.details.push(detail.into());
                }
            }
            Frame::Fix(advice) => self.add_fix(advice),
            Frame::Remark(text) => {
                self.close();
                self.open = Open::Remark(Remark {
                    step: named_step(text),
                    text: text.into(),
                    kind: RemarkKind::Plain,
                });
            }
            Frame::Fields(text) => {
                self.apply(&Fields::of(text), line.offset);
                self.close();
            }
        }
    }

    fn finding(&self, headline: &Headline) -> Cause {
        Cause {
            id: headline.id,
            level: headline.level,
            step: named_step(headline.message),
            nodes: headline.nodes.into(),
            follows_the_cancel: self.run.cancellation.is_some(),
            ..Cause::plain(headline.message, None)
        }
    }

    fn add_fix(&mut self, advice: &str) {
        if let Open::Finding(finding) = &mut self.open {
            finding.fix = Some(Fix::plain(advice));
            return;
        }
        self.close();
        self.open = Open::Advice(advice.into());
    }

    fn close(&mut self) {
        match std::mem::take(&mut self.open) {
            Open::Finding(finding) if finding.level >= Level::Warn => {
                self.run.findings.push(finding);
            }
            Open::Remark(remark) => self.run.remarks.push(remark),
            Open::Finding(_) | Open::Advice(_) | Open::Nothing => {}
        }
    }

    fn apply(&mut self, line: &Fields, offset: u64) {
        let kind = match line.get("event").unwrap_or_default() {
            fields::FINDING => return self.describe_finding(line),
            fields::ADVICE => return self.add_late_fix(line),
            fields::REFUSED | fields::ENDED => {
                self.mark_as_fatal(line);
                RemarkKind::Understood
            }
            fields::RESTARTED => {
                self.restart(offset);
                RemarkKind::Understood
            }
            fields::STILL => RemarkKind::StillAtTimeLimit,
            fields::USAGE => measured(line).map_or(RemarkKind::Plain, RemarkKind::Measured),
            _ => RemarkKind::Plain,
        };
        if let Open::Remark(remark) = &mut self.open {
            remark.step = step_of(line);
            remark.kind = kind;
        }
    }

    fn describe_finding(&mut self, line: &Fields) {
        let Open::Finding(finding) = &mut self.open else {
            return;
        };
        // Steps that share a file may have mixed their lines.
        if finding.id != line.get("id").and_then(Id::from_name) {
            return;
        }
        finding.level = line
            .get("level")
            .and_then(level_named)
            .unwrap_or(finding.level);
        finding.step = step_of(line);
        finding.nodes = line.get("node").unwrap_or_default().into();
        finding.is_the_nodes_fault = line.get("owner") == Some("node");
        finding.limit = line.number("limit");
        if let Some(fix) = &mut finding.fix {
            fix.take_request_from(|key| line.get(key));
        }
    }

    fn add_late_fix(&mut self, line: &Fields) {
        let Open::Advice(advice) = &self.open else {
            return;
        };
        let mut fix = Fix::plain(advice);
        fix.take_request_from(|key| line.get(key));
        let id = line.get("id").and_then(Id::from_name);
        for finding in &mut self.run.findings {
            if finding.id == id && finding.fix.is_none() && finding.step == step_of(line) {
                finding.fix = Some(fix.clone());
            }
        }
    }

    fn mark_as_fatal(&mut self, line: &Fields) {
        let step = step_of(line);
        let names = line.get("ids").unwrap_or_default().split(',');
        for id in names.filter_map(Id::from_name).take(Id::ALL.len()) {
            let mut findings = self.run.findings.iter_mut();
            if let Some(latest) =
                findings.rfind(|finding| finding.id == Some(id) && finding.step == step)
            {
                latest.was_fatal = true;
            }
        }
    }

    /// Reads `106 ON n1 CANCELLED AT … DUE TO TIME LIMIT ***`.
    fn add_slurms(&mut self, line: &Marked) {
        let text = line.text.trim_end().trim_end_matches(['*', ' ']);
        let Some((job, rest)) = text.split_once(" ON ") else {
            return;
        };
        if !rest.contains(" CANCELLED AT ") {
            return;
        }
        let (_, reason) = rest.split_once(" DUE TO ").unwrap_or_default();
        self.run.cancellation.get_or_insert(Cancellation {
            offset: line.offset,
            job: job.into(),
            reason: reason.into(),
        });
        if reason == "JOB REQUEUE" {
            self.close();
            self.begin_run(line.offset);
            self.follows_slurms_requeue = true;
        }
    }

    fn restart(&mut self, offset: u64) {
        // More output than a step's last words means that a whole run lies between the two lines.
        let is_the_same_requeue = offset.saturating_sub(self.run.start) <= LAST_WORDS;
        self.begin_run(offset);
        if !std::mem::take(&mut self.follows_slurms_requeue) || !is_the_same_requeue {
            return;
        }
        // What was printed since Slurm's line still belongs to the run that was requeued.
        if let Some(rest) = self.earlier.pop()
            && let Some(requeued) = self.earlier.last_mut()
        {
            requeued.findings.extend(rest.findings);
            requeued.remarks.extend(rest.remarks);
        }
    }

    fn begin_run(&mut self, offset: u64) {
        self.earlier.push(std::mem::take(&mut self.run));
        self.run.start = offset;
    }

    fn finish(mut self) -> Vec<History> {
        self.close();
        self.earlier.push(self.run);
        self.earlier
    }
}

/// Returns the step's name, as in `4182.0` or `4182_7.batch`.
fn step_of(line: &Fields) -> Option<String> {
    let job = line.get("array").or(line.get("job"))?;
    Some(format!("{job}.{}", line.get("step")?))
}

fn measured(line: &Fields) -> Option<MeasuredNeed> {
    Some(MeasuredNeed {
        bytes: line.number("needed")?,
        bound: Bound::from_name(line.get("bound")?)?,
        to_fit: line.number("to_fit").or(line.number("needed"))?,
        limit: line.number("limit")?,
        per: line.get("option").and_then(Per::from_option),
        is_complete: line.number("complete") == Some(1),
    })
}
