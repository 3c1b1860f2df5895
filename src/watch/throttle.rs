//! Has the kernel wake the watcher when the step stalls at `memory.high`.

use super::cgroup::{JOB, Memory, STEP};
use super::level::Level;
use crate::slurm::{api, fault};
use nix::fcntl::OFlag;
use protocol::finding::Finding;
use protocol::report::StepId;
use protocol::report::logfmt::Origin;
use std::fs::File;
use std::io::{self, Write};
use step::signs::complaints;
use step::signs::throttle::{Limits, PRESSURE_TRIGGER};

/// An armed pressure trigger, with the limits by which its wake-ups are judged.
pub struct Throttle {
    pub trigger: File,
    /// This level has the lower `memory.high`.
    level: usize,
    limits: Limits,
}

struct LimitAt {
    level: usize,
    bytes: u64,
}

impl Throttle {
    /// Returns `None` unless the step can be throttled before it is killed.
    pub fn arm(memory: &Memory, step: StepId) -> Option<Self> {
        let high = lowest(memory, Level::high)?;
        let max = lowest(memory, Level::max).map(|max| max.bytes);
        let limits = Limits::if_throttling(high.bytes, max)?;
        match open_trigger(memory) {
            Ok(trigger) => Some(Self {
                trigger,
                level: high.level,
                limits,
            }),
            Err(error) => {
                api::complain(step, &complaints::no_pressure_information(&error));
                None
            }
        }
    }

    pub fn diagnose(&self, memory: &Memory, step: &Origin) -> Option<Finding> {
        self.limits
            .diagnose(&memory.levels[self.level].stat(), step)
    }
}

/// Returns the lower of the job's limit and the step's, or the job's if they are equal.
fn lowest(memory: &Memory, limit_of: fn(&Level) -> Option<u64>) -> Option<LimitAt> {
    let limit_at = |level: usize| {
        let bytes = limit_of(&memory.levels[level])?;
        Some(LimitAt { level, bytes })
    };
    let limits = [JOB, STEP].into_iter().filter_map(limit_at);
    limits.min_by_key(|limit| limit.bytes)
}

fn open_trigger(memory: &Memory) -> io::Result<File> {
    let name = if fault::point("no-psi") {
        "absent"
    } else {
        "memory.pressure"
    };
    let mut trigger = memory.levels[STEP].dir.file_with(name, OFlag::O_RDWR)?;
    trigger.write_all(PRESSURE_TRIGGER)?;
    Ok(trigger)
}
