//! The areas into which findings are grouped. Users type their names, so never rename or remove one.

use std::fmt;

/// Reports list their findings by area, and a list to skip may name a whole area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// These say where the task runs, and what could not be checked there.
    Where,
    Shm,
    Memlock,
    Cgroup,
    Gpu,
    Rdma,
    Net,
    Mpi,
    Step,
    Oom,
    /// Only `why` gives these, after the job has ended.
    Why,
}

impl Area {
    pub fn name(self) -> &'static str {
        match self {
            Self::Where => "where",
            Self::Shm => "shm",
            Self::Memlock => "memlock",
            Self::Cgroup => "cgroup",
            Self::Gpu => "gpu",
            Self::Rdma => "rdma",
            Self::Net => "net",
            Self::Mpi => "mpi",
            Self::Step => "step",
            Self::Oom => "oom",
            Self::Why => "why",
        }
    }
}

impl fmt::Display for Area {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
