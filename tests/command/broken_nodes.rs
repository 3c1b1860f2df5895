//! Jobs and nodes that look right and are broken, most of them beside a healthy twin.

use crate::parts::{ACTIVE, APP, DRIVER, EMPTY_GID, INIT, MIB_8, POLLING, PYTHON, gpus};
use crate::tree::Tree;

// A dead fabric behind a live port.

#[test]
fn a_live_storage_port_does_not_hide_ports_that_wait_for_a_subnet_manager() {
    for (ports, state) in [(8, INIT), (1, INIT), (2, ("3: ARMED", "5: LinkUp"))] {
        let tree = Tree::node();
        tree.infiniband(0..ports, state)
            .roce("mlx5_an0", 100)
            .verbs(&["mlx5"])
            .nccl_app();
        tree.judge("", APP).finds("FAIL rdma-port-down");
        tree.judge("", "--node")
            .finds("WARN rdma-port-down|FAIL rdma-port-down");
        (0..ports).for_each(|number| _ = tree.state(&format!("mlx5_{number}"), ACTIVE));
        tree.judge("", APP).passes();
    }
}

#[test]
fn a_few_live_infiniband_ports_do_not_hide_many_dead_ones() {
    for (live, dead, state) in [(1, 2, INIT), (2, 6, INIT), (1, 4, POLLING), (2, 5, POLLING)] {
        let tree = Tree::node();
        tree.infiniband(0..live, ACTIVE)
            .infiniband(live..live + dead, state)
            .verbs(&["mlx5"])
            .nccl_app();
        tree.judge("", APP).finds("FAIL rdma-port-down");
        tree.judge_on(1, "", APP).passes();
    }
}

#[test]
fn one_port_has_a_cable_and_several_have_cables() {
    for (stuck, words) in [
        (1, "mlx5_6:1 has a cable but is not active"),
        (2, "mlx5_6:1, mlx5_7:1 have cables but are not active"),
    ] {
        let tree = Tree::node();
        tree.infiniband(0..6, ACTIVE)
            .infiniband(6..6 + stuck, INIT)
            .verbs(&["mlx5"])
            .nccl_app();
        tree.judge("", APP).says(words);
    }
}

#[test]
fn an_ethernet_fabric_port_that_is_up_without_a_carrier_is_a_fault() {
    let tree = Tree::node();
    tree.uncabled("mlx5_0", 400)
        .verbs(&["mlx5"])
        .nccl_app()
        .judge("", APP)
        .passes();
    tree.netdev("mlx5_0", "ens1f0", 3, "down", "0x1003")
        .judge("", APP)
        .finds("FAIL rdma-port-down");
}

// Each stack has its own route.

#[test]
fn an_mpi_on_tcp_does_not_excuse_the_nccl_beside_it() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .verbs(&["mlx5"])
        .memlock(MIB_8)
        .library("libnccl.so.2", &[]);
    tree.open_mpi_app(&[]).judge("", APP).passes();
    tree.mpi_app(&["libmpi.so.40", "libnccl.so.2"])
        .judge("", APP)
        .finds("FAIL memlock-low");
}

#[test]
fn nccl_on_sockets_does_not_excuse_the_mpi_beside_it() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .verbs(&["mlx5"])
        .memlock(MIB_8)
        .ucx()
        .library("libnccl.so.2", &[]);
    tree.mpich_app("ch4:ucx", &["libucp.so.0"])
        .mpi_app(&["libmpi.so.12", "libnccl.so.2"]);
    tree.judge("NCCL_IB_DISABLE=1", APP)
        .finds("FAIL memlock-low");
    tree.judge("NCCL_IB_DISABLE=1 UCX_TLS=tcp,sm,self", APP)
        .passes();
}

#[test]
fn nccl_takes_even_an_ordinary_nic_if_it_has_the_provider() {
    let tree = Tree::node();
    tree.roce("mlx5_0", 25)
        .verbs(&[])
        .nccl_app()
        .memlock(MIB_8)
        .judge("", APP)
        .passes();
    tree.verbs(&["mlx5"])
        .judge("", APP)
        .finds("FAIL memlock-low");
}

#[test]
fn a_skip_hides_only_its_own_finding() {
    let tree = Tree::node();
    tree.roce("mlx5_0", 100)
        .port_file("mlx5_0", "gids/3", EMPTY_GID)
        .verbs(&["mlx5"])
        .nccl_app();
    tree.judge(
        "NCCL_IB_GID_INDEX=3",
        "--require rate=400 --skip rdma-slow -- /bin/app",
    )
    .finds("FAIL rdma-gid")
    .never_finds("FAIL rdma-slow");
}

// Settings and libraries that cannot work with these devices.

#[test]
fn open_mpi_prefers_ucx_only_on_mellanox_adapters() {
    let on = |device: &str, driver: &str, provider: &str| {
        let tree = Tree::node();
        tree.adapter(device, driver, "Ethernet", 400)
            .verbs(&[provider])
            .ucx()
            .open_mpi_app(&["libucp.so.0"]);
        tree
    };
    let tree = on("bnxt_re0", "bnxt_en", "bnxt_re");
    tree.judge("", APP).finds("WARN mpi-transport");
    tree.judge("OMPI_MCA_pml=ucx", APP)
        .never_finds("WARN mpi-transport|FAIL mpi-transport");
    on("rocep1s0", "mlx5_core", "mlx5")
        .judge("", APP)
        .is_clean();
}

#[test]
fn open_mpis_override_file_beats_the_variables() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .verbs(&["mlx5"])
        .ucx()
        .open_mpi_app(&["libucp.so.0"]);
    tree.file("etc/openmpi/openmpi-mca-params.conf", "pml = ^ucx\n")
        .judge("OMPI_MCA_pml=ucx", APP)
        .is_clean();
    tree.file(
        "etc/openmpi/openmpi-mca-params-override.conf",
        "pml = ^ucx\n",
    )
    .judge("OMPI_MCA_pml=ucx", APP)
    .finds("WARN mpi-transport")
    .says("openmpi-mca-params-override.conf");
}

#[test]
fn nccl_has_no_fallback_from_a_named_network_on_one_node_either() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE).verbs(&["mlx5"]).nccl_app();
    tree.judge("NCCL_NET='AWS Libfabric'", APP)
        .finds("WARN nccl-env|FAIL nccl-env|WARN rdma-library|FAIL rdma-library");
    tree.judge_on(1, "NCCL_NET=IB NCCL_IB_HCA=mlx4", APP)
        .finds("FAIL");
    tree.judge_on(1, "NCCL_NET=IB NCCL_IB_DISABLE=1", APP)
        .finds("FAIL");
    tree.judge_on(1, "NCCL_IB_HCA=mlx4", APP).passes();
    tree.judge("NCCL_NET=ib NCCL_IB_HCA=mlx5", APP).is_clean();
}

#[test]
fn ucxs_transports_must_fit_its_devices() {
    let tree = Tree::node();
    tree.verbs(&["mlx5"]).ucx_app();
    tree.judge("UCX_TLS=rc,sm,self", APP).finds("FAIL ucx-env");
    tree.judge("UCX_TLS=rc,tcp,sm,self", APP).passes();
    tree.judge_on(1, "UCX_TLS=rc,sm,self", APP).passes();
    tree.infiniband(0..1, ACTIVE);
    tree.judge("UCX_TLS=tcp,sm,self UCX_NET_DEVICES=mlx5_0:1", APP)
        .finds("FAIL ucx-env");
    tree.judge("UCX_TLS=rc,sm,self UCX_NET_DEVICES=eth0", APP)
        .finds("FAIL ucx-env");
    tree.judge("UCX_TLS=rc,sm,self UCX_NET_DEVICES=mlx5_0:1", APP)
        .is_clean();
}

#[test]
fn efa_needs_its_verbs_provider() {
    let tree = Tree::node();
    tree.efa().verbs(&["mlx5"]).nccl_app();
    tree.library("libfabric.so.1", &["libibverbs.so.1"])
        .library("libnccl-net.so", &["libfabric.so.1"]);
    tree.judge("", APP)
        .finds("WARN rdma-provider|FAIL rdma-provider");
    tree.verbs(&["efa"]).judge("", APP).is_clean();
}

#[test]
fn psm2_needs_omni_paths_own_device_node() {
    let tree = Tree::node();
    tree.adapter("hfi1_0", "hfi1", "InfiniBand", 100)
        .verbs(&["hfi1verbs"]);
    tree.library("libpsm2.so.2", &[])
        .open_mpi_app(&["libpsm2.so.2"]);
    tree.judge("", APP).finds("WARN rdma-|FAIL rdma-");
    tree.device("dev/hfi1_0").judge("", APP).is_clean();
}

#[test]
fn intel_mpi_needs_a_pmi_that_it_speaks() {
    let tree = Tree::node();
    let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS=2";
    tree.intel_mpi_app();
    tree.judge(
        "SLURM_STEP_NUM_TASKS=2 PMIX_NAMESPACE=x PMIX_SERVER_URI4=x",
        APP,
    )
    .finds("FAIL mpi-bootstrap");
    let with_library = format!("{step} I_MPI_PMI_LIBRARY=/usr/lib64/libpmi.so");
    tree.judge(&with_library, APP)
        .finds("WARN mpi-bootstrap|FAIL mpi-bootstrap");
    tree.build("usr/lib64/libpmi.so", "", &[])
        .judge(&with_library, APP)
        .is_clean();
}

// GPUs.

#[test]
fn fabric_managers_capability_files_do_not_hide_a_lost_gpu() {
    let tree = Tree::node();
    tree.nvidia(8).python().remove("dev/nvidia7");
    (0..3).for_each(|cap| _ = tree.file(&format!("dev/nvidia-caps/nvidia-cap{cap}"), ""));
    tree.judge_on(1, &gpus(8), PYTHON).finds("FAIL gpu-missing");
    tree.judge("", "--node --require gpus=8")
        .finds("FAIL gpu-missing");
}

#[test]
fn spare_render_nodes_do_not_hide_a_lost_mi300() {
    let tree = Tree::node();
    tree.mi300(7).python();
    tree.judge_on(1, "", "--require gpus=8")
        .finds("FAIL gpu-missing");
    let job = "SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE=8 ROCR_VISIBLE_DEVICES=0,1,2,3,4,5,6,7";
    tree.judge_on(1, job, PYTHON).finds("FAIL gpu-missing");
    tree.judge_on(1, "", "--require gpus=7").passes();
}

#[test]
fn a_gpu_that_fell_off_the_bus_fails_the_node_and_the_jobs_that_have_it() {
    let tree = Tree::node();
    tree.nvidia(2).python().judge("", "--node").is_clean();
    tree.off_the_bus(1)
        .judge("", "--node")
        .exits(78)
        .finds("FAIL gpu-missing owner=node");
    tree.judge_on(1, &gpus(2), PYTHON)
        .finds("FAIL gpu-missing owner=node");
    tree.judge_on(
        1,
        &format!("{} SLURM_STEP_ID=0 SLURM_STEP_GPUS=0", gpus(1)),
        PYTHON,
    )
    .passes();
}

#[test]
fn an_upgrade_that_left_the_old_module_loaded_fails() {
    for upgraded in [
        &["libcuda", "libnvidia-ml"][..],
        &["libcuda"],
        &["libnvidia-ml"],
    ] {
        let tree = Tree::node();
        tree.nvidia(8)
            .executable("bin/app", &["libcuda.so.1", "libnvidia-ml.so.1"]);
        upgraded
            .iter()
            .for_each(|name| _ = tree.driver_library("usr/lib", name, "570.148.08"));
        tree.judge("", "--node")
            .exits(78)
            .finds("FAIL gpu-driver")
            .says(DRIVER)
            .says("570.148.08");
        tree.judge_on(1, &gpus(8), APP).finds("FAIL gpu-driver");
    }
}

#[test]
fn a_container_with_the_devices_but_no_libcuda_fails_only_programs_that_link_cuda() {
    let tree = Tree::node();
    tree.nvidia(1)
        .python()
        .file(".singularity.d/libs/.keep", "");
    tree.file("home/u/train.py", "import torch\n")
        .file("usr/lib/python3.12/site-packages/torch/__init__.py", "");
    tree.executable("bin/driver", &["libcuda.so.1"]);
    tree.library("libcudart.so.12", &[])
        .executable("bin/runtime", &["libcudart.so.12"]);
    let judge = |program: &str| tree.judge_on(1, &gpus(1), &format!("-- {program}"));
    judge("/bin/runtime").is_clean();
    tree.without_driver_library("usr/lib", "libcuda")
        .without_driver_library("usr/lib", "libnvidia-ml");
    judge("python3 /home/u/train.py")
        .finds("WARN gpu-driver")
        .passes();
    judge("/bin/driver").finds("FAIL gpu-driver");
    judge("/bin/runtime").finds("FAIL gpu-driver");
}

// Whose fault it is, and what cannot be read.

#[test]
fn a_device_that_the_hosts_own_dev_lacks_is_the_nodes_fault_in_a_container_too() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .verbs(&["mlx5"])
        .nccl_app()
        .remove("dev/infiniband/uverbs0");
    let with_dev = |kind: &str| {
        let table = format!("{kind} /dev {kind} rw 0 0\nshm /dev/shm tmpfs rw,size=16g 0 0\n");
        tree.file(".dockerenv", "")
            .file("proc/self/mounts", table)
            .judge("", APP)
    };
    with_dev("devtmpfs")
        .finds("FAIL rdma-missing owner=node")
        .never_says("--device");
    with_dev("tmpfs")
        .finds("FAIL rdma-missing")
        .never_finds("FAIL rdma-missing owner=node");
}

#[test]
fn one_unreadable_rate_hides_no_other_fault_of_the_fabric() {
    let tree = Tree::node();
    tree.infiniband(0..2, ACTIVE)
        .port_file("mlx5_0", "rate", "fast")
        .verbs(&["mlx5"])
        .nccl_app();
    let judge = || tree.judge("", "--require ports=2,rate=400 -- /bin/app");
    let run = judge();
    run.finds("UNKNOWN rdma-slow")
        .succeeds()
        .expect(run.problems().len() == 1, "nothing else");
    tree.state("mlx5_1", POLLING);
    judge().finds("FAIL rdma-port-down");
    tree.state("mlx5_1", ACTIVE).remove("dev/infiniband");
    judge().finds("FAIL rdma-missing");
}

#[test]
fn an_unreadable_pids_controller_leaves_memory_judged() {
    let tree = Tree::node();
    let gib = "1073741824";
    tree.remove("sys/fs/cgroup")
        .file("proc/self/cgroup", "5:pids:/job\n4:memory:/job\n")
        .cgroup(
            "memory/job",
            &[
                ("memory.limit_in_bytes", gib),
                ("memory.usage_in_bytes", gib),
                ("memory.stat", "total_inactive_file 0"),
            ],
        );
    tree.judge("", "")
        .finds("UNKNOWN pids-low")
        .finds("FAIL memory-headroom")
        .never_finds("UNKNOWN memory-headroom|UNKNOWN cpu-quota");
}

#[test]
fn a_whole_fabric_that_is_unplugged_or_degraded_is_no_ordinary_card() {
    let tree = Tree::node();
    tree.infiniband(0..8, crate::parts::DISABLED)
        .judge("", "--node")
        .finds("FAIL rdma-port-down");
    let tree = Tree::node();
    for device in (0..8).map(|number| format!("bnxt_re{number}")) {
        tree.adapter(&device, "bnxt_en", "Ethernet", 400)
            .state(&device, POLLING);
    }
    tree.judge("", "--node").finds("FAIL rdma-port-down");
    let tree = Tree::node();
    tree.roce("mlx5_0", 400)
        .roce("mlx5_1", 25)
        .judge("", "--require rate=400")
        .finds("FAIL rdma-slow");
}

#[test]
fn a_need_that_is_unmet_for_two_reasons_has_two_findings() {
    let tree = Tree::node();
    tree.infiniband(0..1, POLLING)
        .adapter("mlx5_1", "mlx5_core", "InfiniBand", 100);
    tree.judge("", "--require ports=2,rate=400")
        .finds("FAIL rdma-port-down")
        .finds("FAIL rdma-slow");
}
