//! Which of the node's GPU errors a step looks into.

use crate::kernel_log::gpu_errors::{Blame, GpuError};
use crate::prelude::*;
use protocol::report::StepId;

/// Other jobs' errors count too, over all the days of a step.
const MOST_ERRORS: usize = 256;

/// The step's GPUs, with a bit for each number of a device file.
#[derive(Clone, Copy, Default)]
pub struct OwnGpus([u32; 8]);

impl OwnGpus {
    /// A task gives the number. One that no device file can have is ignored.
    pub fn add(&mut self, number: u32) {
        if let Some(word) = self.0.get_mut((number / u32::BITS) as usize) {
            *word |= 1 << (number % u32::BITS);
        }
    }

    pub fn contains(&self, number: u32) -> bool {
        let word = self.0.get((number / u32::BITS) as usize);
        word.is_some_and(|word| word & (1 << (number % u32::BITS)) != 0)
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }
}

/// The errors that have been looked into. That is done once, although a driver repeats an error many times.
#[derive(Default)]
pub struct SeenErrors(Vec<Seen>);

struct Seen {
    address: String,
    meaning: &'static str,
}

impl SeenErrors {
    /// Remembers the error, and returns whether it is to be looked into.
    pub fn admit(&mut self, error: &GpuError) -> bool {
        let is_the_same =
            |seen: &Seen| seen.address == error.address && seen.meaning == error.meaning;
        if self.0.iter().any(is_the_same) || self.0.len() >= MOST_ERRORS {
            return false;
        }
        self.0.push(Seen {
            address: error.address.clone(),
            meaning: error.meaning,
        });
        true
    }
}

/// Says whether to pass over an error that names none of the step's processes.
pub fn is_left_to_others(
    error: &GpuError,
    step: StepId,
    job_has_a_step: impl FnOnce() -> bool,
    is_in_another_step: impl FnOnce(i32) -> bool,
) -> bool {
    // A batch script has all the job's GPUs, and each of its steps speaks for its own.
    let is_a_steps = step.is_shell() && job_has_a_step();
    // Steps may share a GPU, and one program's fault does not touch the others.
    let is_another_programs =
        error.blame == Blame::Program && error.pid.is_some_and(is_in_another_step);
    error.is_of_a_slice || is_a_steps || is_another_programs
}

/// Finds the number of a GPU's device file in the `information` that NVIDIA's driver gives about it.
pub fn device_minor(information: &str) -> Option<u32> {
    let mut lines = information.lines();
    let minor = lines.find_map(|line| line.strip_prefix("Device Minor:"))?;
    minor.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel_log::gpu_errors::parse;
    use crate::signs::{BATCH_STEP, test_step};

    fn xid(number: u32) -> GpuError {
        parse(&format!(
            "NVRM: Xid (PCI:0000:3b:00): {number}, pid=42, name=python"
        ))
        .unwrap()
    }

    #[test]
    fn a_gpu_counts_once_and_an_impossible_one_not_at_all() {
        let mut own = OwnGpus::default();
        for number in [0, 129, 129, 256, u32::MAX] {
            own.add(number);
        }
        assert_eq!(own.count(), 2);
        assert!(own.contains(129));
        assert!(!own.contains(1));
        assert!(!own.contains(u32::MAX));
    }

    #[test]
    fn an_error_is_looked_into_once() {
        let mut seen = SeenErrors::default();
        assert!(seen.admit(&xid(31)));
        assert!(!seen.admit(&xid(31)));
        assert!(seen.admit(&xid(79)));
    }

    #[test]
    fn another_steps_process_matters_only_for_a_programs_fault() {
        let step = test_step().origin.step;
        assert!(is_left_to_others(
            &xid(31),
            step,
            || unreachable!(),
            |_| true
        ));
        assert!(!is_left_to_others(
            &xid(79),
            step,
            || unreachable!(),
            |_| true
        ));
    }

    #[test]
    fn a_batch_script_leaves_errors_to_its_steps() {
        assert!(is_left_to_others(&xid(79), BATCH_STEP, || true, |_| false));
        assert!(!is_left_to_others(
            &xid(79),
            BATCH_STEP,
            || false,
            |_| false
        ));
    }

    #[test]
    fn the_device_number_is_found() {
        assert_eq!(device_minor("Model: H100\nDevice Minor: \t 3\n"), Some(3));
    }
}
