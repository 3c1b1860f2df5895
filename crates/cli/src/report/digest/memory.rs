//! How much memory a user's jobs have reserved, and how much of it they have left unused.

use super::ledger::{Entry, Event, Measurement};
use protocol::finding::MIB;
use serde::Serialize;

const MIB_SECONDS_IN_A_GIB_HOUR: f64 = 1024.0 * 3600.0;

/// The sums over one user's measured jobs.
#[derive(Default)]
pub struct Sums {
    jobs: u64,
    jobs_without_length: u64,
    requested_mib: u64,
    needed_mib: u64,
    reserved_mib_seconds: f64,
    unused_mib_seconds: f64,
}

/// What is shown of one user. The means are in bytes, and are of each job's fullest node.
#[derive(Serialize)]
pub struct Memory {
    pub jobs: u64,
    /// These count in the means, but not in the hours.
    pub jobs_without_length: u64,
    pub mean_needed: u64,
    pub mean_requested: u64,
    pub reserved_gib_hours: f64,
    pub unused_gib_hours: f64,
}

/// A time in which a job had at least one step on a node.
struct Stretch {
    node: u32,
    start: i64,
    end: i64,
    fullest: Measurement,
}

impl Sums {
    /// `entries` are those of one job, as the ledger orders them.
    pub fn add_job(&mut self, entries: &[Entry]) {
        let stretches = stretches(entries);
        let measurements = stretches.iter().map(|stretch| stretch.fullest);
        let Some(fullest) = measurements.max_by_key(|measurement| measurement.needed_mib) else {
            return;
        };
        self.jobs += 1;
        self.requested_mib += u64::from(fullest.limit_mib);
        self.needed_mib += u64::from(fullest.needed_mib);
        if !fullest.has_length {
            self.jobs_without_length += 1;
        }
        for stretch in stretches {
            let seconds = (stretch.end - stretch.start) as f64;
            let limit = stretch.fullest.limit_mib;
            let unused = limit.saturating_sub(stretch.fullest.needed_mib);
            self.reserved_mib_seconds += f64::from(limit) * seconds;
            self.unused_mib_seconds += f64::from(unused) * seconds;
        }
    }

    /// Returns `None` if no job was measured.
    pub fn memory(&self) -> Option<Memory> {
        Some(Memory {
            jobs: self.jobs,
            jobs_without_length: self.jobs_without_length,
            mean_needed: self.needed_mib.checked_div(self.jobs)? * MIB,
            mean_requested: self.requested_mib.checked_div(self.jobs)? * MIB,
            reserved_gib_hours: self.reserved_mib_seconds / MIB_SECONDS_IN_A_GIB_HOUR,
            unused_gib_hours: self.unused_mib_seconds / MIB_SECONDS_IN_A_GIB_HOUR,
        })
    }
}

/// Each step logs the memory of its whole job on its node, so steps that overlap there count once.
/// Lines without a time all end at 0, and so only the longest of them counts.
fn stretches(entries: &[Entry]) -> Vec<Stretch> {
    let mut stretches: Vec<Stretch> = Vec::new();
    for entry in entries {
        let Event::Measured(measurement) = entry.event else {
            continue;
        };
        let end = i64::from(entry.time);
        let start = end - i64::from(measurement.seconds);
        if let Some(last) = stretches.last_mut()
            && last.node == entry.node
            && start <= last.end
        {
            last.start = last.start.min(start);
            last.end = last.end.max(end);
            if measurement.needed_mib > last.fullest.needed_mib {
                last.fullest = measurement;
            }
            continue;
        }
        stretches.push(Stretch {
            node: entry.node,
            start,
            end,
            fullest: measurement,
        });
    }
    stretches
}
