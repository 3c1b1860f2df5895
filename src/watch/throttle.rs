//! A stall at `memory.high`, which leaves no kill.

use super::cgroup::{JOB, Level, Memory, STEP};
use super::context::Context;
use super::sources::{Source, Woke};
use crate::finding::{Bytes, Finding, Id, Owner, When};
use crate::report::StepId;
use nix::fcntl::OFlag;
use nix::poll::PollFlags;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};

/// Stalled for a fifth of two seconds, the shortest window that needs no real-time thread.
const TRIGGER: &[u8] = b"some 400000 2000000\0";

pub struct Throttle {
    trigger: File,
    level: usize,
    high: u64,
    max: Option<u64>,
}

impl Throttle {
    /// `None` unless the step can be throttled before it is killed.
    pub fn arm(memory: &Memory, context: &Context) -> Option<Self> {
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
        let name = if context.slurm.fault("no-psi") { "absent" } else { "memory.pressure" };
        let file = memory.levels[STEP].dir.dir.file_with(name, OFlag::O_RDWR);
        match file.and_then(|mut trigger| trigger.write_all(TRIGGER).map(|()| trigger)) {
            Ok(trigger) => Some(Self { trigger, level, high, max }),
            Err(error) => {
                context.complain(&format!("the watch for memory-throttled is off, since the kernel gives no pressure information (PSI): {error}"));
                None
            }
        }
    }

    /// File cache also causes pressure at the limit, but is simply dropped.
    fn diagnose(&self, memory: &Memory, step: StepId) -> Option<Finding> {
        let stat = memory.levels[self.level].stat();
        let pinned = stat.anon?.saturating_add(stat.shmem?);
        if pinned < self.high / 10 * 9 {
            return None;
        }
        let kill = self.max.map_or(String::new(), |max| format!(", and kills it only at {}", Bytes(max)));
        let mut report = Finding::warn(
            Id::MemoryThrottled,
            Owner::Job,
            format!("step {step} is stalled: it holds {} that cannot be reclaimed", Bytes(pinned)),
        )
        .cause(format!("the kernel makes the step very slow above {} (memory.high){kill}", Bytes(self.high)))
        .fix(format!(
            "use less memory, or ask for more than --mem={}",
            Bytes(pinned.max(self.high)).slurm_syntax()
        ));
        report.add_figure("high", self.high);
        report.add_figure("held", pinned);
        Some(report)
    }
}

impl Source for Throttle {
    fn interest<'a>(&'a self, _: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((self.trigger.as_fd(), PollFlags::POLLPRI))
    }

    fn wake(&mut self, ready: PollFlags, context: &mut Context) -> Woke {
        // The kernel has dropped the trigger, with its cgroup.
        if ready.intersects(PollFlags::POLLERR | PollFlags::POLLNVAL) || context.is_ending {
            return Woke::ForTheLastTime;
        }
        let report =
            context.memory.as_ref().and_then(|memory| self.diagnose(memory, context.step.origin.step));
        let Some(report) = report else { return Woke::InVain };
        context.publish("finding", When::Run, report);
        Woke::ForTheLastTime
    }
}
