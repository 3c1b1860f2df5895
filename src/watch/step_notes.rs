//! In a batch step: what the job's other steps say. Each note comes on a connection of its own, and root
//! never waits for one.

use protocol::inspection::Usage;
use protocol::wire::LARGEST_BODY;
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use step::memory::other_steps::OtherSteps;
use step::signs::step_notes::Tally;
use sys::job_socket::{self, Purpose};

/// This is as many as the kernel queues. Whoever keeps connecting gets no more of root's time.
const MOST_AT_A_TIME: usize = 4096;
/// Each takes one of slurmstepd's descriptors.
const MOST_SILENT: usize = 16;

pub struct StepNotes {
    listener: UnixListener,
    owner: u32,
    /// These have connected, and have not sent their note yet.
    silent: Vec<UnixStream>,
    tally: Tally,
}

impl StepNotes {
    pub fn start(job: u32, owner: u32) -> io::Result<Self> {
        Ok(Self {
            listener: job_socket::listen_for(job, Purpose::StepNotes)?,
            owner,
            silent: Vec::new(),
            tally: Tally::default(),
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
            self.tally.hear(note);
        } else if is_still_open && message.is_empty() && self.silent.len() < MOST_SILENT {
            self.silent.push(stream);
        }
    }

    /// Only the first call returns them.
    pub fn take_used_nodes(&mut self) -> Option<Usage> {
        self.read();
        self.tally.take_used_nodes()
    }

    pub fn has_heard_no_step(&mut self) -> bool {
        self.read();
        self.tally.has_heard_no_step()
    }

    pub fn is_a_requeue_under_way(&mut self) -> bool {
        self.read();
        self.tally.is_a_requeue_under_way()
    }

    pub fn into_other_steps(mut self) -> OtherSteps {
        self.read();
        self.tally.other_steps
    }
}
