//! Finding ids. Scripts depend on them: add, but never rename or remove.

use super::area::Area;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::fmt;

macro_rules! ids {
    ($($area:ident: $($variant:ident = $name:literal),+;)+) => {
        /// The kind of a finding. The ids are in the order in which reports list them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Id { $($($variant,)+)+ }

        impl Id {
            pub const ALL: &[Id] = &[$($(Id::$variant,)+)+];
            pub const AREAS: &[Area] = &[$(Area::$area,)+];

            pub fn name(self) -> &'static str {
                match self { $($(Id::$variant => $name,)+)+ }
            }

            pub fn area(self) -> Area {
                match self { $($(Id::$variant => Area::$area,)+)+ }
            }
        }
    };
}

ids! {
    Where: Surroundings = "surroundings", ContainerUnchecked = "container-unchecked",
        ProbeFailed = "probe-failed";
    Shm: ShmMissing = "shm-missing", ShmUnwritable = "shm-unwritable", ShmSmall = "shm-small",
        ShmOverMemory = "shm-over-memory", ShmRemoveIpc = "shm-remove-ipc";
    Memlock: MemlockLow = "memlock-low";
    Cgroup: MemoryHeadroom = "memory-headroom", CpuQuota = "cpu-quota",
        CpuAffinity = "cpu-affinity", PidsLow = "pids-low", FilesLow = "files-low", CgroupV1 = "cgroup-v1",
        AddressSpaceLow = "address-space-low", CpuTimeLow = "cpu-time-low";
    Gpu: GpuMissing = "gpu-missing", GpuDriver = "gpu-driver", GpuIsolated = "gpu-isolated", GpuError = "gpu-error";
    Rdma: RdmaMissing = "rdma-missing", RdmaDenied = "rdma-denied",
        RdmaPortDown = "rdma-port-down", RdmaSlow = "rdma-slow", RdmaMixed = "rdma-mixed",
        RdmaGid = "rdma-gid", RdmaLibrary = "rdma-library", RdmaProvider = "rdma-provider",
        TcpFallback = "tcp-fallback", RdmaLinkLost = "rdma-link-lost", RdmaUnreachable = "rdma-unreachable";
    Net: NetNamespace = "net-namespace", NetInterface = "net-interface", NcclEnv = "nccl-env",
        UcxEnv = "ucx-env", Rendezvous = "rendezvous";
    Mpi: MpiAbi = "mpi-abi", MpiBootstrap = "mpi-bootstrap", MpiTransport = "mpi-transport";
    Step: NodeDiffers = "node-differs", LaunchShape = "launch-shape", DiskFull = "disk-full",
        StepStalled = "step-stalled", TaskFailed = "task-failed", SbatchIgnored = "sbatch-ignored";
    Oom: OomKill = "oom-kill", ShmExhausted = "shm-exhausted",
        MemoryThrottled = "memory-throttled", OomUnwatched = "oom-unwatched",
        MemoryThrashing = "memory-thrashing";
    Why: CommandMissing = "command-missing", ModuleMissing = "module-missing",
        PackageMissing = "package-missing", LibraryMissing = "library-missing", FileMissing = "file-missing",
        PermissionDenied = "permission-denied", AllocationFailed = "allocation-failed", HeapFull = "heap-full",
        GpuMemoryFull = "gpu-memory-full", OutputUnwritable = "output-unwritable";
}

impl Id {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|id| id.name() == name)
    }

    /// Says whether only `why` gives this id, after the job has ended.
    pub fn comes_afterwards(self) -> bool {
        self.area() == Area::Why
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Self::from_name(&name).ok_or_else(|| de::Error::custom("unknown finding id"))
    }
}
