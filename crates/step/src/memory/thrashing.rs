//! Whether a step at its limit spends its time fetching the same pages again.
//!
//! Pressure cannot tell, since a job that streams a file has as much. But that job reads ahead, or
//! calls `read`, while one that thrashes stops in a page fault for every few pages.

use super::advice::Shortage;
use super::sample::Paging;
use crate::facts::Step;
use crate::history::Moment;
use crate::prelude::*;
use protocol::finding::text::{excerpt, span};
use protocol::finding::{Bytes, Finding, Id, Owner};

/// A slow start, or one pass through an index, is over by then.
const SUSTAINED: Duration = Duration::from_secs(45);
/// Even a busy hard disk serves more.
const LEAST_FAULTS_IN_A_SECOND: u64 = 20;
/// The kernel reads 32 pages around a random fault, and far more ahead of a steady reader.
const MOST_PAGES_FOR_A_FAULT: u64 = 64;
/// A program that computes for longer after each fault is not waiting for them.
const MICROSECONDS_FOR_A_FAULT: u64 = 50;

/// The step's counters at one moment.
#[derive(Clone, Copy)]
struct Reading {
    paging: Paging,
    at: Moment,
}

/// By how much the counters have risen between two readings.
struct Rise {
    time: Duration,
    faults: u64,
    major_faults: u64,
    from_files: u64,
    from_swap: u64,
    user_microseconds: u64,
}

impl Rise {
    fn between(earlier: &Reading, later: &Reading) -> Self {
        let before = &earlier.paging;
        let now = &later.paging;
        Self {
            time: later.at - earlier.at,
            faults: now.faults.saturating_sub(before.faults),
            major_faults: now.major_faults.saturating_sub(before.major_faults),
            from_files: now.file_refaults.saturating_sub(before.file_refaults),
            from_swap: now.swap_refaults.saturating_sub(before.swap_refaults),
            user_microseconds: now
                .user_microseconds
                .saturating_sub(before.user_microseconds),
        }
    }

    fn is_thrashing(&self) -> bool {
        let least_faults = LEAST_FAULTS_IN_A_SECOND * self.time.as_secs().max(1);
        self.major_faults >= least_faults && self.fetches_pages_again() && self.mostly_waits()
    }

    fn fetches_pages_again(&self) -> bool {
        let major = self.major_faults;
        if self.from_swap >= major / 2 {
            return true;
        }
        let is_scattered =
            self.from_files <= MOST_PAGES_FOR_A_FAULT * major || self.faults <= 3 * major;
        self.from_files >= major / 2 && is_scattered
    }

    fn mostly_waits(&self) -> bool {
        let a_third_of_the_time = self.time.as_micros() as u64 / 3;
        let time_for_the_faults = MICROSECONDS_FOR_A_FAULT * self.major_faults;
        self.user_microseconds < a_third_of_the_time.max(time_for_the_faults)
    }
}

/// This follows a step's samples until they have shown thrashing for long enough.
#[derive(Default)]
pub struct Thrashing {
    last: Option<Reading>,
    /// The reading with which the thrashing began.
    since: Option<Reading>,
    was_calm: bool,
}

impl Thrashing {
    /// Says whether the next sample may be the one that tells.
    pub fn is_suspected(&self, now: Moment) -> bool {
        self.since
            .is_some_and(|first| now - first.at >= SUSTAINED / 4 * 3)
    }

    /// Adds a sample, and returns a finding if the step has now thrashed for long enough.
    ///
    /// `program` is the name of the step's largest process, if that has been read.
    pub fn add(
        &mut self,
        step: &Step,
        paging: Paging,
        program: Option<&str>,
        now: Moment,
    ) -> Option<Finding> {
        let latest = Reading { paging, at: now };
        let previous = self.last.replace(latest)?;
        let is_calm = !Rise::between(&previous, &latest).is_thrashing();
        // One calm sample may be a hiccup of the disk.
        if is_calm && self.was_calm {
            self.since = None;
        }
        if !is_calm && self.since.is_none() {
            self.since = Some(previous);
        }
        self.was_calm = is_calm;

        let rise = Rise::between(self.since.as_ref()?, &latest);
        if rise.time < SUSTAINED || !rise.is_thrashing() {
            return None;
        }
        describe(step, &paging, &rise, program)
    }
}

fn describe(step: &Step, now: &Paging, rise: &Rise, program: Option<&str>) -> Option<Finding> {
    let (limit, is_the_steps) = now.limit?;
    let source;
    let wanted;
    if rise.from_swap > rise.from_files {
        source = format!("swap, where {} of its memory is", Bytes(now.swapped));
        wanted = now.pinned + now.swapped;
    } else {
        source = "the files that it has mapped".into();
        wanted = now.pinned + now.mappings;
    }
    let request = if is_the_steps {
        step.step_request.or(step.job_request)
    } else {
        step.job_request
    };
    let shortage = Shortage {
        limit,
        is_the_steps,
        request,
        at_least: wanted / 4 * 5,
    };
    let fix = shortage.fix(step);

    let rate = rise.major_faults / rise.time.as_secs();
    let message = format!(
        "{} is very slow, since the memory limit of {} is too small (in step {})",
        excerpt(program.unwrap_or("the program")),
        Bytes(limit),
        step.origin
    );
    let cause = format!(
        "for {}, {rate} times a second, it has read the same pages again from {source}",
        span(rise.time)
    );
    let mut finding = Finding::warn(Id::MemoryThrashing, Owner::Job, message)
        .cause(cause)
        .fix(&fix.words)
        .figure("limit", limit);
    fix.add_figures(&mut finding);
    Some(finding)
}
