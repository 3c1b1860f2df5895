//! The plugin's lines that are no findings.

use protocol::finding::Id;

/// A remark is a line of the plugin that is not part of a finding.
#[derive(Debug)]
pub struct Remark {
    /// The step is as in `4182.0`, if the line names one.
    pub step: Option<String>,
    pub text: String,
    pub kind: RemarkKind,
    /// It tells of a requeue or of the memory that was needed, so `why` repeats it.
    pub is_worth_a_note: bool,
}

#[derive(Debug)]
pub enum RemarkKind {
    /// The job was requeued or restarted, so the lines before are from an earlier run.
    NewRun,
    /// The step was refused or ended because of these findings.
    Stopped {
        because_of: Vec<Id>,
    },
    /// The step had shown no sign of life when it reached the time limit.
    StillAtTimeLimit {
        observation: String,
    },
    Aftermath(Aftermath),
    Other,
}

/// An aftermath is what a step did after a kill, or after a task had failed.
#[derive(Debug)]
pub struct Aftermath {
    pub follows_a_kill: bool,
    pub kept_running: bool,
    pub results_may_be_incomplete: bool,
    /// Other tasks kept running, and the line does not name the option that would have ended them.
    pub lacks_advice: bool,
}
