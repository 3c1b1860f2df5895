//! In a batch step: what the job's other steps say. Root never waits for it.

use nix::sys::stat::Mode;
use protocol::finding::text::excerpt;
use protocol::inspection::Usage;
use protocol::memory::Need;
use protocol::wire::StepNote;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::fchown;
use sys::batch_fifo::{open, path};

/// A step sends one or two about its nodes. A job that sends this many is left alone.
const MOST_NOTES: u32 = 16;
/// All that a pipe holds.
const LONGEST_READ: u64 = 64 << 10;

pub struct StepNotes {
    job: u32,
    fifo: File,
    notes: u32,
    /// A short step falls between two inspections, so they would not see which nodes it used.
    used_nodes: Option<Usage>,
    need: Option<Need>,
}

impl StepNotes {
    pub fn start(job: u32, uid: u32) -> io::Result<Self> {
        // A slurmstepd that was killed in an earlier run has left it behind.
        let _ = fs::remove_file(path(job));
        nix::unistd::mkfifo(&*path(job), Mode::S_IRUSR | Mode::S_IWUSR)?;
        let notes = Self { job, fifo: open(job)?, notes: 0, used_nodes: Some(Usage::default()), need: None };
        // slurmstepd has taken on the user's umask.
        nix::sys::stat::fchmod(&notes.fifo, Mode::S_IRUSR | Mode::S_IWUSR)?;
        fchown(&notes.fifo, Some(uid), None)?;
        Ok(notes)
    }

    fn read(&mut self) {
        let mut lines = Vec::new();
        let _ = (&self.fifo).take(LONGEST_READ).read_to_end(&mut lines);
        for note in lines.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice) {
            match (note, &mut self.used_nodes) {
                (StepNote::Needed(need), _) => {
                    self.need = Some(Need { node: excerpt(&need.node), ..need }.with(self.need.take()));
                    continue;
                }
                (StepNote::RunsHere, Some(used)) => used.here = used.here.saturating_add(1),
                (StepNote::HasNodes(nodes), Some(used)) => {
                    used.everywhere = used.everywhere.saturating_add(nodes)
                }
                (_, None) => {}
            }
            self.notes = self.notes.saturating_add(1);
        }
    }

    /// Only the first call has it.
    pub fn take_used_nodes(&mut self) -> Option<Usage> {
        self.read();
        self.used_nodes.take().filter(|_| self.notes < MOST_NOTES)
    }

    pub fn has_heard_no_step(&mut self) -> bool {
        self.read();
        self.notes == 0
    }

    pub fn take_need(&mut self) -> Option<Need> {
        self.read();
        self.need.take()
    }
}

impl Drop for StepNotes {
    fn drop(&mut self) {
        let _ = fs::remove_file(path(self.job));
    }
}
