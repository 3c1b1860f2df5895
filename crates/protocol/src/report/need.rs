//! The words for the memory that a job has needed.

use super::step_id::StepName;
use crate::finding::{Bytes, MIB};
use crate::memory::{Bound, Need};

impl Need {
    /// Returns the line that tells the user of this need. That of a batch step is the whole job's.
    pub fn words(&self, step: &StepName) -> String {
        let subject = if step.id.is_batch() {
            format!("job {}", step.job_name())
        } else {
            format!("step {step}")
        };
        let about = match self.overall_bound() {
            Bound::TooLittle => {
                return format!("memory: {subject} had too little, so its real need is not known");
            }
            Bound::Exact => "",
            Bound::AtMost => "at most ",
            Bound::AtLeast => "at least ",
        };
        let verb = if self.has_succeeded { "needed" } else { "used" };
        let mut line = format!(
            "memory: {subject} {verb} {about}{} of its {} on {}",
            Bytes(self.figure()),
            Bytes(self.limit),
            self.node
        );
        if self.mapped > self.bytes / 10 + 16 * MIB {
            line += &format!(", and {} for mapped files", Bytes(self.mapped));
        }
        if !self.is_complete {
            line += " (some of its work on other nodes was not measured)";
        } else if self.bound == Bound::AtLeast {
            line += " (a short spike may not have been seen)";
        }
        line + &self.words_for_next_time()
    }

    fn words_for_next_time(&self) -> String {
        if !self.has_succeeded {
            return "; not all of it succeeded, so a full run may need more".into();
        }
        let Some(next) = self.next_request() else {
            return String::new();
        };
        if next == self.request && self.killed_at == 0 {
            return "; its request is about right".into();
        }
        format!("; next time, ask for {next}")
    }
}
