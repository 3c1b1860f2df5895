//! A broad set of made-up nodes, healthy and broken, each with a few launches.

use crate::parts::{ACTIVE, APP, DISABLED, EMPTY_GID, INIT, MIB_8, POLLING, PYTHON};
use crate::run::Run;
use crate::tree::Tree;

pub struct Scenario {
    pub name: &'static str,
    build: fn(&Tree) -> &Tree,
    pub launches: &'static [Launch],
}

/// The number of nodes, the variables, and the arguments of `check`.
pub struct Launch(pub u32, pub &'static str, pub &'static str);

impl Scenario {
    pub fn tree(&self) -> Tree {
        let tree = Tree::node();
        (self.build)(tree.python().hostname());
        tree
    }
}

impl Launch {
    pub fn check(&self, tree: &Tree, options: &str) -> Run {
        tree.check_on(self.0, self.1, &format!("{options} {}", self.2))
    }
}

const HOSTNAME: &str = "-- /usr/bin/hostname";
const NO_PMI: &str = "SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2";
const PMI2: &str = "SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2 PMI_PORT=host:1";
const PMIX: &str =
    "SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2 PMIX_NAMESPACE=job PMIX_SERVER_URI4=server";
const TWO_GPUS: &str = "SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE=2 CUDA_VISIBLE_DEVICES=0,1";

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "ethernet",
        build: |tree| tree,
        launches: &[
            Launch(2, "", PYTHON),
            Launch(2, "", "--require rdma,gpus=1"),
            Launch(2, "NCCL_SOCKET_IFNAME=eth7", PYTHON),
            Launch(1, "OMP_NUM_THREADS=99", PYTHON),
        ],
    },
    Scenario {
        name: "small_shm",
        build: |tree| tree.shm("64m"),
        launches: &[
            Launch(1, "", HOSTNAME),
            Launch(1, "", PYTHON),
            Launch(1, "", "--require shm=32M"),
        ],
    },
    Scenario {
        name: "tight_cgroup",
        build: |tree| {
            tree.cgroup(
                "job",
                &[
                    ("memory.max", "1073741824"),
                    ("memory.current", "1020000000"),
                ],
            )
            .cgroup(
                "job",
                &[(
                    "memory.stat",
                    "file 900000000\nshmem 900000000\ninactive_file 0\n",
                )],
            )
            .cgroup(
                "job",
                &[
                    ("cpu.max", "50000 100000"),
                    ("pids.max", "10"),
                    ("pids.current", "10"),
                ],
            )
        },
        launches: &[Launch(1, "", PYTHON)],
    },
    Scenario {
        name: "cgroup_v1_and_logind",
        build: |tree| {
            tree.remove("sys/fs/cgroup")
                .file("proc/self/cgroup", "4:memory:/job\n")
                .cgroup("memory/job", &[("memory.limit_in_bytes", "68719476736")])
                .cgroup(
                    "memory/job",
                    &[
                        ("memory.usage_in_bytes", "0"),
                        ("memory.stat", "total_inactive_file 0"),
                    ],
                )
                .file("run/systemd/seats/seat0", "")
                .file("run/systemd/system/.keep", "")
        },
        launches: &[Launch(1, "", PYTHON)],
    },
    Scenario {
        name: "infiniband_nccl",
        build: |tree| tree.infiniband(0..2, ACTIVE).verbs(&["mlx5"]).nccl_app(),
        launches: &[
            Launch(2, "", APP),
            Launch(2, "NCCL_IB_HCA=ib0", APP),
            Launch(2, "NCCL_IB_DISABLE=1", APP),
            Launch(2, "UCX_NET_DEVICES=mlx4_0:1", APP),
        ],
    },
    Scenario {
        name: "infiniband_low_memlock",
        build: |tree| {
            tree.infiniband(0..1, ACTIVE)
                .verbs(&["mlx5"])
                .nccl_app()
                .memlock(MIB_8)
        },
        launches: &[
            Launch(2, "", APP),
            Launch(1, "", APP),
            Launch(2, "", PYTHON),
            Launch(2, "NCCL_DEBUG=INFO OMP_NUM_THREADS=99", HOSTNAME),
        ],
    },
    Scenario {
        name: "infiniband_slow_and_down",
        build: |tree| {
            tree.infiniband(0..2, ACTIVE)
                .port_file("mlx5_1", "rate", "100 Gb/sec (1X NDR)")
                .infiniband(2..3, POLLING)
                .infiniband(3..4, DISABLED)
                .verbs(&["mlx5"])
                .nccl_app()
        },
        launches: &[
            Launch(2, "NCCL_IB_HCA=mlx5_0,mlx5_2", APP),
            Launch(2, "", "--require ports=3,rate=400"),
        ],
    },
    Scenario {
        name: "infiniband_without_provider",
        build: |tree| tree.infiniband(0..1, ACTIVE).verbs(&[]).nccl_app(),
        launches: &[Launch(2, "", APP), Launch(2, "", PYTHON)],
    },
    Scenario {
        name: "dead_fabric_behind_storage",
        build: |tree| {
            tree.infiniband(0..4, INIT)
                .roce("mlx5_an0", 100)
                .verbs(&["mlx5"])
                .nccl_app()
        },
        launches: &[Launch(2, "", APP)],
    },
    Scenario {
        name: "front_end_beside_infiniband",
        build: |tree| {
            tree.infiniband(0..2, ACTIVE)
                .roce("mlx5_an0", 100)
                .verbs(&["mlx5"])
                .nccl_app()
        },
        launches: &[Launch(2, "", APP)],
    },
    Scenario {
        name: "nvswitch_port",
        build: |tree| {
            tree.infiniband(0..2, ACTIVE)
                .switch_port("mlx5_2", "MT_0000001121")
                .verbs(&["mlx5"])
        },
        launches: &[Launch(2, "", PYTHON)],
    },
    Scenario {
        name: "roce",
        build: |tree| {
            tree.roce("mlx5_0", 400)
                .port_file(
                    "mlx5_0",
                    "gids/3",
                    "0000:0000:0000:0000:0000:ffff:0a00:0001",
                )
                .port_file("mlx5_0", "gids/5", EMPTY_GID)
                .file("etc/nccl.conf", "NCCL_IB_GID_INDEX=3\n")
                .file(
                    "home/u/.nccl.conf",
                    "# for the old cluster\nNCCL_IB_GID_INDEX=5\n",
                )
                .verbs(&["mlx5"])
                .nccl_app()
        },
        launches: &[Launch(2, "", APP), Launch(2, "HOME=/home/u", APP)],
    },
    Scenario {
        name: "onboard_and_uncabled",
        build: |tree| {
            tree.iwarp("irdma0", "i40e", 10)
                .uncabled("mlx5_0", 40)
                .verbs(&["irdma", "mlx5"])
                .memlock(MIB_8)
        },
        launches: &[Launch(2, "", PYTHON)],
    },
    Scenario {
        name: "efa",
        build: |tree| {
            tree.efa().verbs(&["efa"]).nccl_app().libfabric().build(
                "opt/ofi/libnccl-net.so",
                "",
                &["libfabric.so.1"],
            )
        },
        launches: &[
            Launch(2, "", APP),
            Launch(2, "LD_LIBRARY_PATH=/opt/ofi", APP),
        ],
    },
    Scenario {
        name: "slingshot",
        build: |tree| {
            tree.device("dev/cxi0")
                .libfabric()
                .mpich_app("ch4:ofi", &["libfabric.so.1"])
        },
        launches: &[
            Launch(2, PMI2, APP),
            Launch(2, "NCCL_NET='AWS Libfabric'", PYTHON),
        ],
    },
    Scenario {
        name: "omni_path",
        build: |tree| {
            tree.adapter("hfi1_0", "hfi1", "InfiniBand", 100)
                .device("dev/hfi1_0")
                .verbs(&["hfi1verbs"])
                .library("libpsm2.so.2", &[])
                .open_mpi_app(&["libpsm2.so.2"])
        },
        launches: &[Launch(2, PMIX, APP)],
    },
    Scenario {
        name: "open_mpi_without_its_ucx",
        build: |tree| {
            tree.infiniband(0..1, ACTIVE)
                .verbs(&["mlx5"])
                .ucx()
                .open_mpi_app(&["libucp.so.0"])
                .file("etc/openmpi/openmpi-mca-params.conf", "pml = ^ucx\n")
        },
        launches: &[Launch(2, NO_PMI, APP), Launch(2, "OMPI_MCA_pml=ucx", APP)],
    },
    Scenario {
        name: "mpich_on_ucx",
        build: |tree| {
            tree.infiniband(0..1, ACTIVE)
                .verbs(&["mlx5"])
                .ucx()
                .mpich_app("ch4:ucx", &["libucp.so.0"])
        },
        launches: &[
            Launch(2, PMIX, APP),
            Launch(2, "UCX_TLS=tcp", APP),
            Launch(2, "UCX_NET_DEVICES=mlx4_0:1", APP),
            Launch(1, "UCX_NET_DEVICES=mlx4_0:1", APP),
        ],
    },
    Scenario {
        name: "hidden_and_missing_mpi",
        build: |tree| {
            tree.intel_mpi_app()
                .remove("usr/lib/libmpi.so.12")
                .script("bin/wrapper", "#!/bin/sh\n/bin/app\n")
        },
        launches: &[Launch(2, PMI2, APP), Launch(2, NO_PMI, "-- /bin/wrapper")],
    },
    Scenario {
        name: "nvidia",
        build: |tree| tree.nvidia(2),
        launches: &[
            Launch(1, TWO_GPUS, PYTHON),
            Launch(
                1,
                "SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE=2 CUDA_VISIBLE_DEVICES=4,5",
                PYTHON,
            ),
        ],
    },
    Scenario {
        name: "nvidia_broken",
        build: |tree| {
            tree.nvidia(2)
                .off_the_bus(1)
                .driver_library("usr/lib", "libcuda", "570.148.08")
        },
        launches: &[Launch(1, TWO_GPUS, PYTHON)],
    },
    Scenario {
        name: "amd",
        build: |tree| tree.mi300(1),
        launches: &[Launch(
            1,
            "SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE=2 ROCR_VISIBLE_DEVICES=0,1",
            PYTHON,
        )],
    },
    Scenario {
        name: "docker_defaults",
        build: |tree| {
            tree.file(".dockerenv", "")
                .shm("64m")
                .interface("eth0", 2, 17)
                .roce("mlx5_0", 400)
                .remove("dev/infiniband")
                .nvidia(2)
                .remove("dev/nvidia-uvm")
        },
        launches: &[Launch(2, TWO_GPUS, PYTHON)],
    },
    Scenario {
        name: "container_launcher",
        build: |tree| tree.shm("64m").executable("usr/bin/apptainer", &[]),
        launches: &[Launch(2, "", "-- /usr/bin/apptainer exec image.sif app")],
    },
    Scenario {
        name: "unreadable_files",
        build: |tree| {
            tree.infiniband(0..2, ACTIVE)
                .port_file("mlx5_0", "rate", "fast")
                .remove("dev/infiniband/uverbs1")
                .cgroup("job", &[("pids.max", "many")])
        },
        launches: &[Launch(2, "", "--require ports=2")],
    },
];
