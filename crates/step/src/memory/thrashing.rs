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

#[derive(Default)]
pub struct Thrashing {
    last: Option<(Paging, Moment)>,
    /// The sample with which it began.
    since: Option<(Paging, Moment)>,
    was_calm: bool,
}

fn thrashes(before: &Paging, now: &Paging, time: Duration) -> bool {
    let rise = |counter: fn(&Paging) -> u64| counter(now).saturating_sub(counter(before));
    let (major, from_files, from_swap) = (
        rise(|of| of.major_faults),
        rise(|of| of.file_refaults),
        rise(|of| of.swap_refaults),
    );
    let is_scattered =
        from_files <= MOST_PAGES_FOR_A_FAULT * major || rise(|of| of.faults) <= 3 * major;
    let waits = rise(|of| of.user_microseconds)
        < (time.as_micros() as u64 / 3).max(MICROSECONDS_FOR_A_FAULT * major);
    let is_fetched_again = from_swap >= major / 2 || from_files >= major / 2 && is_scattered;
    major >= LEAST_FAULTS_IN_A_SECOND * time.as_secs().max(1) && is_fetched_again && waits
}

impl Thrashing {
    /// The next sample may be the one that tells.
    pub fn is_suspected(&self, now: Moment) -> bool {
        self.since
            .is_some_and(|(_, start)| now - start >= SUSTAINED / 4 * 3)
    }

    /// `program` is the name of the step's largest process, if that has been read.
    pub fn add(
        &mut self,
        step: &Step,
        paging: Paging,
        program: Option<&str>,
        now: Moment,
    ) -> Option<Finding> {
        let (before, then) = self.last.replace((paging, now))?;
        let is_calm = !thrashes(&before, &paging, now - then);
        // One calm sample may be a hiccup of the disk.
        if core::mem::replace(&mut self.was_calm, is_calm) && is_calm {
            self.since = None;
        }
        let (first, start) = if is_calm {
            self.since?
        } else {
            *self.since.get_or_insert((before, then))
        };
        (now - start >= SUSTAINED && thrashes(&first, &paging, now - start))
            .then(|| describe(step, &first, &paging, program, now - start))?
    }
}

fn describe(
    step: &Step,
    first: &Paging,
    now: &Paging,
    program: Option<&str>,
    time: Duration,
) -> Option<Finding> {
    let (limit, is_the_steps) = now.limit?;
    let swaps = now.swap_refaults.saturating_sub(first.swap_refaults)
        > now.file_refaults.saturating_sub(first.file_refaults);
    let (source, wanted) = match swaps {
        true => (
            format!("swap, where {} of its memory is", Bytes(now.swapped)),
            now.pinned + now.swapped,
        ),
        false => (
            "the files that it has mapped".into(),
            now.pinned + now.mappings,
        ),
    };
    let request = step
        .step_request
        .filter(|_| is_the_steps)
        .or(step.job_request);
    let fix = Shortage {
        limit,
        is_the_steps,
        request,
        at_least: wanted / 4 * 5,
    }
    .fix(step);
    let rate = now.major_faults.saturating_sub(first.major_faults) / time.as_secs();
    let message = format!(
        "{} is very slow, since the memory limit of {} is too small (in step {})",
        excerpt(program.unwrap_or("the program")),
        Bytes(limit),
        step.origin
    );
    let mut finding = Finding::warn(Id::MemoryThrashing, Owner::Job, message)
        .cause(format!(
            "for {}, {rate} times a second, it has read the same pages again from {source}",
            span(time)
        ))
        .fix(&fix.words)
        .figure("limit", limit);
    fix.add_figures(&mut finding);
    Some(finding)
}
