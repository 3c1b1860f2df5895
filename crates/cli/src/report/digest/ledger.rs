//! Keeps what must be added up job by job. A job's lines come from several steps and nodes, in any order.

use super::fields::{Fields, field};
use jiff::Timestamp;
use protocol::finding::{Id, MIB};
use protocol::memory::Bound;
use std::collections::HashMap;

/// One log line, in so few bytes that a million of them fit into 32 MiB.
#[derive(Clone, Copy)]
pub struct Entry {
    pub job: u32,
    pub uid: u32,
    /// This number stands for the node's name.
    pub node: u32,
    /// The line was written at this second since 1970. It is 0 if the line has no time.
    pub time: u32,
    pub event: Event,
}

#[derive(Clone, Copy)]
pub enum Event {
    Measured(Measurement),
    Killed,
    RequeuedForMemory,
    RequeuedForBadNodes,
}

/// The job's memory on one node, while one of its steps ran there.
#[derive(Clone, Copy)]
pub struct Measurement {
    pub limit_mib: u32,
    pub needed_mib: u32,
    /// Earlier releases did not log this, and then it is 0.
    pub seconds: u32,
    pub has_length: bool,
    pub is_batch: bool,
    pub has_succeeded: bool,
}

impl Entry {
    /// Returns when the step began, or for any other line its time.
    pub fn start(&self) -> u32 {
        match self.event {
            Event::Measured(measurement) => self.time.saturating_sub(measurement.seconds),
            _ => self.time,
        }
    }
}

#[derive(Default)]
pub struct Ledger {
    entries: Vec<Entry>,
    nodes: HashMap<String, u32>,
}

impl Ledger {
    pub fn add(&mut self, fields: &Fields, time: Option<Timestamp>) {
        let Some(event) = event_of(fields) else {
            return;
        };
        let (Ok(job), Ok(uid)) = (field(fields, "job").parse(), field(fields, "uid").parse())
        else {
            return;
        };
        let next_number = self.nodes.len() as u32;
        let name = field(fields, "node").into();
        let node = *self.nodes.entry(name).or_insert(next_number);
        let seconds = time.map_or(0, |time| time.as_second());
        self.entries.push(Entry {
            job,
            uid,
            node,
            time: seconds.try_into().unwrap_or(0),
            event,
        });
    }

    /// Returns the entries of each job, node by node, and on a node in the order of their starts.
    pub fn jobs(&mut self) -> impl Iterator<Item = &[Entry]> {
        self.entries
            .sort_unstable_by_key(|entry| (entry.job, entry.uid, entry.node, entry.start()));
        self.entries
            .chunk_by(|one, other| one.job == other.job && one.uid == other.uid)
    }
}

fn event_of(fields: &Fields) -> Option<Event> {
    match field(fields, "event") {
        "usage" => measurement_of(fields).map(Event::Measured),
        "oom" => Some(Event::Killed),
        "requeued" if field(fields, "id") == Id::OomKill.name() => Some(Event::RequeuedForMemory),
        "requeued" => Some(Event::RequeuedForBadNodes),
        _ => None,
    }
}

fn measurement_of(fields: &Fields) -> Option<Measurement> {
    let limit_mib = mib(field(fields, "limit"))?;
    let mut needed_mib = mib(field(fields, "needed"))?;
    // A job that was killed or slowed at its limit had nothing to spare, whatever the samples saw.
    if field(fields, "bound") == Bound::TooLittle.name() {
        needed_mib = limit_mib;
    }
    let seconds = field(fields, "seconds").parse().ok();
    let has_succeeded = match fields.get("succeeded") {
        Some(succeeded) => succeeded == "1",
        // Earlier releases show a success only by their advice.
        None => fields.contains_key("next"),
    };
    Some(Measurement {
        limit_mib,
        needed_mib,
        seconds: seconds.unwrap_or(0),
        has_length: seconds.is_some(),
        is_batch: field(fields, "step") == "batch",
        has_succeeded,
    })
}

fn mib(bytes: &str) -> Option<u32> {
    let bytes: u64 = bytes.parse().ok()?;
    bytes.div_ceil(MIB).try_into().ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_million_entries_leave_room_within_50_mib() {
        assert!(size_of::<super::Entry>() <= 32);
    }
}
