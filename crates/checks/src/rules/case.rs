//! What a check is given, and what it returns.

use crate::forecast::Forecast;
use crate::probe::surroundings::Surroundings;
use crate::probe::{Facts, Network};
use crate::workload::{Launch, Stack, Workload};
use protocol::finding::Finding;
use protocol::policy::{Needs, Policy};

pub struct Case<'a> {
    pub facts: &'a Facts,
    /// `None` where the network was not read.
    pub forecast: Option<&'a Forecast<'a>>,
    pub policy: &'a Policy,
}

/// The same, for the checks that need the network.
pub struct Net<'a> {
    pub launch: &'a Launch,
    pub workload: &'a Workload,
    pub surroundings: &'a Surroundings,
    pub needs: &'a Needs,
    pub network: &'a Network,
    pub forecast: &'a Forecast<'a>,
}

impl<'a> Case<'a> {
    pub fn net(&self) -> Option<Net<'a>> {
        let (
            Facts {
                launch,
                workload,
                basics,
                ..
            },
            forecast,
        ) = (self.facts, self.forecast?);
        let (surroundings, needs) = (&basics.surroundings, &self.policy.needs);
        Some(Net {
            launch,
            workload,
            surroundings,
            needs,
            network: forecast.network,
            forecast,
        })
    }
}

/// Which jobs a fault would harm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Concern {
    Any,
    /// One that has stated this need.
    Need,
    /// One that does real work, unlike `hostname`.
    Work,
    /// One that obeys `OMP_NUM_THREADS` and similar variables.
    Threads,
    /// One that passes much data through /dev/shm.
    ShmRoom,
    /// One that uses /dev/shm at all.
    Shm,
    /// One that loads the GPU's driver library.
    GpuLibrary,
    /// This program, which will not start.
    Start,
    /// One that starts MPI.
    Bootstrap,
    /// One that forms a group of PyTorch ranks.
    Ranks,
    /// One that writes to TMPDIR.
    TemporaryFiles,
    /// One that uses any network stack.
    Network,
    /// One in which this stack sends data to other nodes.
    Fabric(Stack),
    /// The same, for a library that the stack loads late.
    Library(Stack),
    /// The same, for a setting that steers the stack.
    Steering(Stack),
    /// One that starts this stack, even on one node.
    Setting(Stack),
    /// One in which this stack registers memory.
    Memlock(Stack),
}

/// A finding at the level that it has for a job that it concerns.
pub struct Fault {
    pub finding: Finding,
    pub concern: Concern,
    /// Something that we could not read, or that comes after us, may make it harmless.
    pub is_doubtful: bool,
}

impl Fault {
    pub fn doubtful_if(mut self, is_doubtful: bool) -> Self {
        self.is_doubtful |= is_doubtful;
        self
    }
}

pub(super) trait Concerning {
    fn concerning(self, concern: Concern) -> Fault;
}

impl Concerning for Finding {
    fn concerning(self, concern: Concern) -> Fault {
        Fault {
            finding: self,
            concern,
            is_doubtful: false,
        }
    }
}
