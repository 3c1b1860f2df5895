//! A stall at `memory.high`, which leaves no kill.

use super::cgroup::{JOB, Level, Memory, STEP};
use crate::slurm::{api, fault};
use nix::fcntl::OFlag;
use protocol::finding::{Bytes, Finding, Id, Owner};
use protocol::report::StepId;
use protocol::report::logfmt::Origin;
use std::fs::File;
use std::io::Write;

/// Stalled for a fifth of two seconds, the shortest window that needs no real-time thread.
const TRIGGER: &[u8] = b"some 400000 2000000\0";

pub struct Throttle {
    pub trigger: File,
    level: usize,
    high: u64,
    max: Option<u64>,
}

impl Throttle {
    /// `None` unless the step can be throttled before it is killed.
    pub fn arm(memory: &Memory, step: StepId) -> Option<Self> {
        let lowest = |limit_of: fn(&Level) -> Option<u64>| {
            [JOB, STEP]
                .into_iter()
                .filter_map(|level| Some((level, limit_of(&memory.levels[level])?)))
                .min_by_key(|(_, limit)| *limit)
        };
        let (level, high) = lowest(Level::high)?;
        let max = lowest(Level::max).map(|(_, max)| max);
        if max.is_some_and(|max| max <= high) {
            return None;
        }
        let name = if fault::point("no-psi") {
            "absent"
        } else {
            "memory.pressure"
        };
        let file = memory.levels[STEP].dir.file_with(name, OFlag::O_RDWR);
        match file.and_then(|mut trigger| trigger.write_all(TRIGGER).map(|()| trigger)) {
            Ok(trigger) => Some(Self {
                trigger,
                level,
                high,
                max,
            }),
            Err(error) => {
                api::complain(
                    step,
                    &format!(
                        "the watch for memory-throttled is off, since the kernel gives no pressure information (PSI): {error}"
                    ),
                );
                None
            }
        }
    }

    /// File cache also causes pressure at the limit, but is simply dropped.
    pub fn diagnose(&self, memory: &Memory, step: &Origin) -> Option<Finding> {
        let stat = memory.levels[self.level].stat();
        let pinned = stat.anon?.saturating_add(stat.shmem?);
        if pinned < self.high / 10 * 9 {
            return None;
        }
        let kill = self.max.map_or(String::new(), |max| {
            format!(", and kills it only at {}", Bytes(max))
        });
        let mut report = Finding::warn(
            Id::MemoryThrottled,
            Owner::Job,
            format!(
                "step {step} is stalled: it holds {} that cannot be reclaimed",
                Bytes(pinned)
            ),
        )
        .cause(format!(
            "the kernel makes the step very slow above {} (memory.high){kill}",
            Bytes(self.high)
        ))
        .fix(format!(
            "use less memory, or ask for more than --mem={}",
            Bytes(pinned.max(self.high)).slurm_syntax()
        ));
        report.add_figure("high", self.high);
        report.add_figure("held", pinned);
        Some(report)
    }
}
