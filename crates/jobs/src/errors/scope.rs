//! Which part of a file is the latest run of the job that is asked about.

use std::ops::Range;

/// This says which lines of a file count.
pub struct Scope<'a> {
    pub file: &'a str,
    /// The latest run's output lies between these places.
    pub run: Range<u64>,
    /// Slurm's lines have one of these numbers for the job. There are none if it is not known.
    pub job_numbers: Vec<&'a str>,
}

impl Scope<'_> {
    /// A job may print another job's output, with Slurm's lines in it.
    pub(super) fn is_named_in(&self, line: &[u8]) -> bool {
        let Some(start) = memchr::memmem::find(line, b"StepId=") else {
            return true;
        };
        let first_number = line[start..]
            .split(|byte| !byte.is_ascii_digit())
            .find(|digits| !digits.is_empty());
        self.job_numbers.is_empty()
            || self
                .job_numbers
                .iter()
                .any(|own| Some(own.as_bytes()) == first_number)
    }
}
