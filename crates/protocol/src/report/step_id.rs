//! A step as Slurm numbers and names it.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepId {
    pub job: u32,
    pub step: u32,
}

impl StepId {
    const INTERACTIVE: u32 = 0xffff_fffa;
    pub const BATCH: u32 = 0xffff_fffb;
    const EXTERN: u32 = 0xffff_fffc;

    /// Says whether the step is a batch script or salloc's interactive shell.
    pub fn is_shell(self) -> bool {
        matches!(self.step, Self::BATCH | Self::INTERACTIVE)
    }

    pub fn is_batch(self) -> bool {
        self.step == Self::BATCH
    }

    pub fn is_interactive(self) -> bool {
        self.step == Self::INTERACTIVE
    }

    pub fn is_extern(self) -> bool {
        self.step == Self::EXTERN
    }

    /// Returns what follows the dot in `4182.0` or `4182.batch`.
    pub fn step_name(self) -> String {
        match self.step {
            Self::INTERACTIVE => "interactive".into(),
            Self::BATCH => "batch".into(),
            Self::EXTERN => "extern".into(),
            number => number.to_string(),
        }
    }
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.step_name())
    }
}

/// A step as its user knows it. It prints as `4182.0` or `4182_7.batch`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepName {
    pub id: StepId,
    /// The name of a task of an array, as in `4182_7`.
    pub array_task: Option<String>,
}

impl StepName {
    /// Names a step of a job that is in no array.
    pub fn plain(job: u32, step: u32) -> Self {
        Self {
            id: StepId { job, step },
            array_task: None,
        }
    }

    pub fn job_name(&self) -> String {
        self.array_task.clone().unwrap_or(self.id.job.to_string())
    }
}

impl fmt::Display for StepName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job_name(), self.id.step_name())
    }
}
