//! Puts the plugin's lines together into findings, and those into the runs of a job.

use crate::cause::Fix;
use crate::history::History;
use crate::remark::{Remark, RemarkKind};
use crate::sentences::{self, Line};
use protocol::finding::Id;

/// Returns each run that is still in the output, oldest first. There is at least one.
pub fn from_lines(lines: &[String]) -> Vec<History> {
    let mut runs = Vec::new();
    let mut run = History::default();
    let mut is_in_a_finding = false;
    for line in lines {
        match sentences::line(line) {
            Line::Headline(finding) => {
                run.findings.push(finding);
                is_in_a_finding = true;
            }
            Line::Detail(detail) => {
                if is_in_a_finding && let Some(finding) = run.findings.last_mut() {
                    finding.details.push(detail);
                }
            }
            Line::Fix(fix) => {
                if is_in_a_finding && let Some(finding) = run.findings.last_mut() {
                    finding.fix = Some(fix);
                } else {
                    add_late_fix(&mut run, &fix);
                }
            }
            Line::Remark(remark) => {
                if matches!(remark.kind, RemarkKind::NewRun) {
                    runs.push(std::mem::take(&mut run));
                }
                add_remark(&mut run, remark);
                is_in_a_finding = false;
            }
        }
    }
    runs.push(run);
    runs
}

/// The fix of a kill follows the line that says why the job was not requeued.
fn add_late_fix(run: &mut History, fix: &Fix) {
    for finding in &mut run.findings {
        if finding.id == Some(Id::OomKill) && finding.fix.is_none() {
            finding.fix = Some(fix.clone());
        }
    }
}

fn add_remark(run: &mut History, remark: Remark) {
    // The findings before a refusal name no step, and the refusal lists their ids.
    if let RemarkKind::Stopped { because_of } = &remark.kind {
        for id in because_of {
            let latest = run
                .findings
                .iter_mut()
                .rfind(|finding| finding.id == Some(*id));
            if let Some(finding) = latest {
                finding.was_fatal = true;
                finding.step = remark.step.clone();
            }
        }
    }
    run.remarks.push(remark);
}
