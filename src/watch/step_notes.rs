//! In a batch step: what the job's other steps say. Each note comes on a connection of its own, and root
//! never waits for one.

use protocol::inspection::Usage;
use protocol::wire::{LARGEST_BODY, StepNote};
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use step::memory::other_steps::OtherSteps;
use sys::job_socket::{self, Purpose};

/// A step sends one or two about its nodes. A job that sends this many is left alone.
const MOST_NOTES: u32 = 16;
/// This is as many as the kernel queues. Whoever keeps connecting gets no more of root's time.
const MOST_AT_A_TIME: usize = 4096;
/// Each takes one of slurmstepd's descriptors.
const MOST_SILENT: usize = 16;

pub struct StepNotes {
    listener: UnixListener,
    owner: u32,
    /// These have connected, and have not sent their note yet.
    silent: Vec<UnixStream>,
    notes: u32,
    /// A short step falls between two inspections, so they would not see which nodes it used.
    used_nodes: Option<Usage>,
    other_steps: OtherSteps,
}

impl StepNotes {
    pub fn start(job: u32, owner: u32) -> io::Result<Self> {
        Ok(Self {
            listener: job_socket::listen_for(job, Purpose::StepNotes)?,
            owner,
            silent: Vec::new(),
            notes: 0,
            used_nodes: Some(Usage::default()),
            other_steps: OtherSteps::default(),
        })
    }

    /// Takes in what has arrived.
    pub fn read(&mut self) {
        for stream in std::mem::take(&mut self.silent) {
            self.read_from(stream);
        }
        for _ in 0..MOST_AT_A_TIME {
            let Ok((stream, _)) = self.listener.accept() else {
                break;
            };
            let is_the_jobs =
                job_socket::peer_of(&stream).is_some_and(|uid| uid == self.owner || uid == 0);
            if is_the_jobs && stream.set_nonblocking(true).is_ok() {
                self.read_from(stream);
            }
        }
    }

    fn read_from(&mut self, stream: UnixStream) {
        let mut message = Vec::new();
        let result = (&stream)
            .take(LARGEST_BODY as u64)
            .read_to_end(&mut message);
        let is_still_open = result.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        if let Ok(note) = serde_json::from_slice(&message) {
            self.hear(note);
        } else if is_still_open && message.is_empty() && self.silent.len() < MOST_SILENT {
            self.silent.push(stream);
        }
    }

    fn hear(&mut self, note: StepNote) {
        let mut used = Usage::default();
        match note {
            StepNote::Needed(report) => return self.other_steps.reported(report),
            StepNote::RunsHere => used.here = 1,
            StepNote::HasNodes(nodes) => {
                self.other_steps.started(nodes);
                used.everywhere = nodes;
            }
        }
        self.notes = self.notes.saturating_add(1);
        if let Some(sum) = &mut self.used_nodes {
            sum.here = sum.here.saturating_add(used.here);
            sum.everywhere = sum.everywhere.saturating_add(used.everywhere);
        }
    }

    /// Only the first call returns them.
    pub fn take_used_nodes(&mut self) -> Option<Usage> {
        self.read();
        let used = self.used_nodes.take();
        if self.notes < MOST_NOTES { used } else { None }
    }

    pub fn has_heard_no_step(&mut self) -> bool {
        self.read();
        self.notes == 0
    }

    pub fn into_other_steps(mut self) -> OtherSteps {
        self.read();
        self.other_steps
    }
}
