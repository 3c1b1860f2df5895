//! What all the parts of one look share.

use crate::inspection::census::{Census, Code, socket_inodes};
use crate::inspection::sockets::{self, Connection};
use protocol::finding::Finding;
use protocol::inspection::{Request, Suspicion};
use std::cell::OnceCell;

/// Of a program's processes, this many have their sockets counted.
const MOST_SAMPLED: usize = 16;

/// What this look has read and found so far.
pub struct Survey<'a> {
    pub request: &'a Request,
    pub now: u64,
    pub census: Census,
    pub connections: OnceCell<Option<Vec<Connection>>>,
    pub findings: Vec<Finding>,
    pub suspicions: Vec<Suspicion>,
}

impl<'a> Survey<'a> {
    /// Begins a look with a census of the step's processes.
    pub fn start(request: &'a Request, now: u64) -> Self {
        Self {
            request,
            now,
            census: Census::of(&request.cgroup),
            connections: OnceCell::new(),
            findings: Vec::new(),
            suspicions: Vec::new(),
        }
    }

    /// The step's connections, which are listed at most once in a look.
    pub fn connections(&self) -> Option<&[Connection]> {
        let read = || {
            sockets::of_cgroups(&self.census.cgroup_ids)
                .inspect_err(|error| log::debug!("no sockets: {error}"))
                .ok()
        };
        self.connections.get_or_init(read).as_deref()
    }

    /// The connections of a sample of the processes that run this code.
    pub fn connections_of(&self, code: Code) -> Vec<Connection> {
        let sample = self
            .census
            .processes
            .iter()
            .filter(|process| process.code == code)
            .take(MOST_SAMPLED);
        let inodes = socket_inodes(sample.map(|process| process.pid));
        self.connections()
            .unwrap_or_default()
            .iter()
            .filter(|connection| inodes.contains(&connection.inode))
            .cloned()
            .collect()
    }
}
