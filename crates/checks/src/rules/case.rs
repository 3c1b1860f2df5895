//! What a check is given, and what it returns.

use crate::forecast::{Forecast, Route};
use crate::probe::surroundings::Surroundings;
use crate::probe::{Facts, Network};
use crate::workload::{Launch, Stack, Workload};
use protocol::finding::{Finding, Owner};
use protocol::policy::{Needs, Policy};

/// Everything that a check may look at.
pub struct Case<'a> {
    pub facts: &'a Facts,
    /// This is `None` where the network was not read.
    pub forecast: Option<&'a Forecast<'a>>,
    pub policy: &'a Policy,
}

/// A `Case` whose network was read, for the checks that need it.
pub struct Net<'a> {
    pub launch: &'a Launch,
    pub workload: &'a Workload,
    pub surroundings: &'a Surroundings,
    pub needs: &'a Needs,
    pub network: &'a Network,
    pub forecast: &'a Forecast<'a>,
}

impl Net<'_> {
    /// A program that we cannot see whole may take even a route that is only guessed.
    pub fn may_take(&self, route: &Route) -> bool {
        route.stands_for_the_job() || self.workload.blind.is_some()
    }
}

impl<'a> Case<'a> {
    /// Returns `None` where the network was not read.
    pub fn net(&self) -> Option<Net<'a>> {
        let forecast = self.forecast?;
        Some(Net {
            launch: &self.facts.launch,
            workload: &self.facts.workload,
            surroundings: &self.facts.basics.surroundings,
            needs: &self.policy.needs,
            network: forecast.network,
            forecast,
        })
    }

    /// The way that `stack` will take to the other nodes, if the job may use it and the network was
    /// read.
    pub fn route(&self, stack: Stack) -> Option<&'a Route<'a>> {
        self.forecast?.route(stack)
    }
}

/// The user's own software belongs to the image in a container, and to the job elsewhere.
pub fn owner_of_users_software(surroundings: &Surroundings) -> Owner {
    if surroundings.in_container() {
        Owner::Image
    } else {
        Owner::Job
    }
}

/// Which jobs a fault would harm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Concern {
    Any,
    /// It harms a job that has stated this need.
    Need,
    /// It harms a job that does real work, unlike `hostname`.
    Work,
    /// It harms a job that obeys `OMP_NUM_THREADS` and similar variables.
    Threads,
    /// It harms a job that passes much data through /dev/shm.
    ShmRoom,
    /// It harms a job that uses /dev/shm at all.
    Shm,
    /// It harms a job that loads the GPU's driver library.
    GpuLibrary,
    /// The program at hand will not start.
    Start,
    /// It harms a job that starts MPI.
    Bootstrap,
    /// It harms a job that forms a group of PyTorch ranks.
    Ranks,
    /// It harms a job that writes to TMPDIR.
    TemporaryFiles,
    /// It harms a job that uses any network stack.
    Network,
    /// It harms a job in which this stack sends data to other nodes.
    Fabric(Stack),
    /// The job is as for `Fabric`, and the fault is in a library that the stack loads late.
    Library(Stack),
    /// The job is as for `Fabric`, and the fault is in a setting that steers the stack.
    Steering(Stack),
    /// It harms a job that starts this stack, even on one node.
    Setting(Stack),
    /// It harms a job in which this stack registers memory.
    Memlock(Stack),
}

impl Concern {
    /// Makes a fault with this concern of each finding.
    pub fn for_all(self, findings: Vec<Finding>) -> Vec<Fault> {
        findings
            .into_iter()
            .map(|finding| finding.concerning(self))
            .collect()
    }

    pub fn is_about_a_library(self) -> bool {
        matches!(self, Self::Start | Self::Library(_) | Self::GpuLibrary)
    }

    pub fn is_about_the_network(self) -> bool {
        matches!(
            self,
            Self::Network
                | Self::Fabric(_)
                | Self::Library(_)
                | Self::Steering(_)
                | Self::Setting(_)
                | Self::Memlock(_)
        )
    }
}

/// A finding at the level that it has for a job that it concerns.
pub struct Fault {
    pub finding: Finding,
    pub concern: Concern,
    /// Something that we could not read, or that comes after us, may make it harmless.
    pub is_doubtful: bool,
}

impl Fault {
    /// Marks the fault as doubtful, which makes it at most a WARN. An earlier doubt stays.
    pub fn doubtful_if(mut self, is_doubtful: bool) -> Self {
        self.is_doubtful |= is_doubtful;
        self
    }
}

/// Makes a `Fault` of a finding, by saying which jobs it would harm.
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
