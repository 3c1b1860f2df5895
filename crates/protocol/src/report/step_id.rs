//! A step as Slurm numbers and names it.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
