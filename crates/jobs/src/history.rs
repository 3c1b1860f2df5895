//! What the plugin and Slurm have printed during one run of a job.

use crate::cause::Cause;
use protocol::memory::{Bound, Per};
use step::history::first_cause;

/// A history has the findings and the other lines of one run, each in the order of the output.
#[derive(Debug, Default)]
pub struct History {
    /// The run's output starts at this place in the file.
    pub start: u64,
    pub findings: Vec<Cause>,
    pub remarks: Vec<Remark>,
    pub cancellation: Option<Cancellation>,
}

/// A remark is a line of the plugin that is not part of a finding.
#[derive(Debug)]
pub struct Remark {
    /// The step is as in `4182.0`, if that is known.
    pub step: Option<String>,
    pub text: String,
    pub kind: RemarkKind,
}

#[derive(Debug)]
pub enum RemarkKind {
    /// The line is only shown.
    Plain,
    /// The line says that a step was refused or ended, or that the job runs again. `why` has its own words for that.
    Understood,
    /// The step had shown no sign of life when it reached the time limit.
    StillAtTimeLimit,
    Measured(MeasuredNeed),
}

/// This is the memory that the plugin has measured on the fullest node of a job or a step.
#[derive(Clone, Copy, Debug)]
pub struct MeasuredNeed {
    pub bytes: u64,
    pub bound: Bound,
    /// A request must have room for this, which includes the mapped files.
    pub to_fit: u64,
    pub limit: u64,
    /// The job has asked for its memory in this form.
    pub per: Option<Per>,
    /// Every node was measured.
    pub is_complete: bool,
}

/// slurmstepd has said that it ends the job, as for its time limit or a scancel.
#[derive(Clone, Debug)]
pub struct Cancellation {
    /// The line is at this place in the file. Errors after it are only results of that end.
    pub offset: u64,
    pub job: String,
    /// The reason is Slurm's, such as `TIME LIMIT`. A scancel has none.
    pub reason: String,
}

impl History {
    pub fn first_cause(&self) -> Option<&Cause> {
        let first = self.first_cause_as_the_plugin_chooses();
        if first.is_some_and(Cause::has_happened) {
            return first;
        }
        // What only warns can end a step too, if that was asked for.
        let fatal = self.findings.iter().find(|finding| finding.was_fatal);
        fatal.or(first)
    }

    fn first_cause_as_the_plugin_chooses(&self) -> Option<&Cause> {
        let mut known = Vec::new();
        let mut entries = Vec::new();
        for (place, finding) in self.findings.iter().enumerate() {
            if let Some(entry) = finding.entry(place) {
                known.push(finding);
                entries.push(entry);
            }
        }
        Some(known[first_cause(&entries)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use protocol::finding::Id;

    #[test]
    fn a_finding_with_an_unknown_id_does_not_take_the_place_of_the_first_cause() {
        let kill = Cause {
            id: Some(Id::OomKill),
            ..Cause::plain("killed", None)
        };
        let history = History {
            findings: vec![Cause::plain("from a newer release", None), kill],
            ..History::default()
        };
        assert_eq!(history.first_cause().unwrap().message, "killed");
    }
}
