//! Jobs and nodes that look wrong and work. Where one change would break them, that is tried too.

use crate::parts::{ACTIVE, APP, DISABLED, DRIVER, MIB_8, POLLING, PYTHON, gpus};
use crate::tree::Tree;

// Devices that are not the fabric.

#[test]
fn an_onboard_iwarp_nic_is_no_fabric() {
    let tree = Tree::node();
    tree.iwarp("irdma0", "i40e", 10)
        .netdev("irdma0", "eth0", 2, "up", "0x1003")
        .memlock(MIB_8);
    tree.verbs(&["irdma"])
        .ucx()
        .open_mpi_app(&["libucp.so.0"])
        .python();
    tree.judge("", APP).passes();
    tree.judge_on(1, "", APP).passes();
    tree.judge("", PYTHON).passes();
    tree.memlock("unlimited")
        .remove("etc/libibverbs.d/irdma.driver");
    tree.judge("", APP).passes();
    tree.judge("NCCL_IB_HCA=^irdma", PYTHON).passes();
}

#[test]
fn nccl_has_no_use_for_iwarp_however_fast() {
    let tree = Tree::node();
    tree.iwarp("cxgb4_0", "cxgb4", 100)
        .verbs(&["cxgb4"])
        .nccl_app()
        .memlock(MIB_8);
    tree.judge("", APP).passes();
}

#[test]
fn an_ordinary_nic_with_an_rdma_function_is_no_fabric() {
    for (device, driver, gbps) in [
        ("irdma0", "ice", 25),
        ("bnxt_re0", "bnxt_en", 50),
        ("qedr0", "qede", 25),
        ("mana_0", "mana", 200),
        ("mlx5_0", "mlx5_core", 25),
        ("mlx4_0", "mlx4_core", 10),
    ] {
        let tree = Tree::node();
        tree.adapter(device, driver, "Ethernet", gbps)
            .verbs(&[])
            .python()
            .memlock(MIB_8);
        tree.judge("", PYTHON).passes();
        tree.judge("", "").passes();
        tree.remove("dev/infiniband").judge("", "--node").passes();
    }
}

#[test]
fn an_ethernet_card_that_nobody_brought_up_is_uncabled() {
    let tree = Tree::node();
    tree.uncabled("mlx5_0", 40).python();
    tree.judge("", PYTHON).passes();
    tree.judge("", "--node").passes();
    tree.judge("", "--require rdma").finds("FAIL rdma-");
}

#[test]
fn a_disabled_infiniband_card_is_uncabled() {
    let tree = Tree::node();
    tree.infiniband(0..2, DISABLED)
        .verbs(&["mlx5"])
        .python()
        .memlock(MIB_8);
    tree.judge("", PYTHON).passes();
    tree.judge("", "--node").passes();
}

#[test]
fn spare_ports_beside_a_live_fabric_are_no_fault() {
    for (live, down, state) in [
        (1, 1, POLLING),
        (1, 3, POLLING),
        (2, 4, POLLING),
        (1, 8, DISABLED),
    ] {
        let tree = Tree::node();
        tree.infiniband(0..live, ACTIVE)
            .infiniband(live..live + down, state)
            .verbs(&["mlx5"])
            .nccl_app();
        tree.judge("", APP).passes();
        tree.judge("", "--node").passes();
    }
}

#[test]
fn ports_that_manage_nvswitches_are_neither_slow_nor_a_way_to_other_nodes() {
    for board in ["MT_0000001121", "NVD0000000079"] {
        let tree = Tree::node();
        (0..4).for_each(|number| _ = tree.switch_port(&format!("mlx5_{number}"), board));
        tree.infiniband(4..12, ACTIVE).verbs(&["mlx5"]).nccl_app();
        tree.judge("", APP).is_clean();
        tree.judge("", "--require rate=400 -- /bin/app").passes();
        (4..12).for_each(|number| _ = tree.state(&format!("mlx5_{number}"), POLLING));
        tree.judge("", APP).finds("FAIL rdma-port-down");
    }
}

#[test]
fn a_slower_front_end_port_is_mentioned_only_in_a_report() {
    let tree = Tree::node();
    tree.infiniband(0..8, ACTIVE)
        .roce("mlx5_an0", 100)
        .verbs(&["mlx5"])
        .nccl_app();
    tree.judge("", APP).passes().finds("WARN rdma-mixed");
    tree.judge("", "--mode report -- /bin/app")
        .passes()
        .finds("WARN rdma-mixed");
    tree.judge("", "--mode strict -- /bin/app").is_clean();
    tree.judge("", "--mode warn -- /bin/app").is_clean();
}

#[test]
fn nccl_passes_over_named_ports_that_are_cabled_nowhere() {
    let tree = Tree::node();
    tree.infiniband(0..4, ACTIVE).verbs(&["mlx5"]).nccl_app();
    for device in ["mlx5_1", "mlx5_3"] {
        tree.state(device, DISABLED)
            .port_file(device, "rate", "10 Gb/sec (4X)");
    }
    tree.judge("NCCL_IB_HCA=mlx5_0,mlx5_1,mlx5_2,mlx5_3", APP)
        .passes();
    tree.judge("NCCL_IB_HCA=mlx5_1,mlx5_3", APP).finds("FAIL");
}

// Settings for a stack that the job does not use.

#[test]
fn open_mpi_on_efa_does_without_a_stale_ucx_list_unless_it_must_use_ucx() {
    let tree = Tree::node();
    tree.efa()
        .verbs(&["efa"])
        .ucx()
        .libfabric()
        .open_mpi_app(&["libucp.so.0", "libfabric.so.1"]);
    tree.judge(
        "UCX_NET_DEVICES=mlx5_0:1 OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi",
        APP,
    )
    .passes();
    tree.judge("UCX_NET_DEVICES=mlx5_0:1", APP).passes();
    tree.judge("UCX_NET_DEVICES=mlx5_0:1 OMPI_MCA_pml=ucx", APP)
        .finds("FAIL");
}

#[test]
fn an_mpi_that_was_told_to_use_tcp_needs_no_port() {
    let tree = Tree::node();
    tree.infiniband(0..1, POLLING)
        .verbs(&["mlx5"])
        .libfabric()
        .intel_mpi_app();
    tree.judge("I_MPI_OFI_PROVIDER=tcp", APP).passes();
    tree.mpich_app("ch4:ofi", &["libfabric.so.1"])
        .judge("FI_PROVIDER=tcp", APP)
        .passes();
    tree.ucx()
        .open_mpi_app(&["libucp.so.0"])
        .judge("OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self", APP)
        .passes();
}

#[test]
fn ucxs_settings_do_not_choose_nccls_ports() {
    let tree = Tree::node();
    tree.infiniband(0..4, ACTIVE)
        .infiniband(4..5, DISABLED)
        .verbs(&["mlx5"])
        .nccl_app();
    tree.port_file("mlx5_4", "rate", "100 Gb/sec (4X)");
    for variables in [
        "UCX_NET_DEVICES=mlx5_4:1",
        "UCX_NET_DEVICES=mlx4_0:1",
        "UCX_TLS=tcp",
    ] {
        tree.judge(variables, APP).passes();
    }
    tree.file("etc/ucx/ucx.conf", "UCX_NET_DEVICES=mlx5_4:1\n")
        .judge("", APP)
        .passes();
}

#[test]
fn nccls_settings_do_not_choose_ucxs_ports() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .infiniband(1..2, DISABLED)
        .verbs(&["mlx5"])
        .ucx_app();
    for variables in [
        "NCCL_IB_HCA=mlx5_1",
        "NCCL_IB_HCA=ib0",
        "NCCL_SOCKET_IFNAME=bond0",
    ] {
        tree.judge(variables, APP).passes();
    }
    tree.judge("UCX_NET_DEVICES=mlx5_1:1", APP).finds("FAIL");
}

#[test]
fn rccl_reads_files_of_its_own() {
    let tree = Tree::node();
    tree.adapter("bnxt_re0", "bnxt_en", "Ethernet", 400)
        .verbs(&["bnxt_re"]);
    tree.library("librccl.so.1", &[])
        .executable("bin/app", &["librccl.so.1"]);
    tree.file("home/u/.nccl.conf", "NCCL_IB_HCA=mlx5\n")
        .judge("HOME=/home/u", APP)
        .passes();
    tree.file("etc/rccl.conf", "NCCL_SOCKET_IFNAME=nothing0\n")
        .judge("", APP)
        .finds("FAIL net-interface");
    tree.nccl_app().judge("", APP).passes();
}

#[test]
fn a_new_nccl_strips_a_carriage_return_and_an_old_one_does_not() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .verbs(&["mlx5"])
        .nccl_app()
        .file("etc/nccl.conf", "NCCL_SOCKET_IFNAME=eth0\r\n");
    let with_nccl = |version: &str| {
        let source = format!(r#"const char version[] = "NCCL version {version}";"#);
        tree.build("usr/lib/libnccl.so.2", &source, &[])
            .judge("", APP)
    };
    with_nccl("2.30.7+cuda13.0").passes();
    with_nccl("2.26.2+cuda12.2").finds("FAIL");
}

#[test]
fn a_variable_that_is_merely_set_refuses_only_those_who_asked() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .verbs(&["mlx5"])
        .python()
        .script("bin/run", "#!/bin/sh\n./solve\n");
    for variables in ["NCCL_SOCKET_IFNAME=bond0", "NCCL_IB_HCA=mlx4"] {
        for program in [PYTHON, "-- /bin/run"] {
            tree.judge(variables, &format!("--mode warn {program}"))
                .passes();
            for asked in ["", "--mode strict", "--mode report"] {
                tree.judge(variables, &format!("{asked} {program}"))
                    .finds("FAIL");
            }
        }
    }
    tree.nccl_app()
        .judge("NCCL_SOCKET_IFNAME=bond0", "--mode warn -- /bin/app")
        .finds("FAIL net-interface");
}

#[test]
fn a_plain_program_hears_nothing_unless_the_user_asked() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .verbs(&["mlx5"])
        .hostname()
        .memlock(MIB_8);
    let variables = "NCCL_DEBUG=INFO OMP_NUM_THREADS=99";
    assert_eq!(
        tree.check(variables, "--mode warn -- /usr/bin/hostname")
            .succeeds()
            .text,
        ""
    );
    tree.judge(variables, "--mode strict -- hostname")
        .finds("FAIL memlock-low");
    tree.library("libgomp.so.1", &[])
        .executable("bin/app", &["libgomp.so.1"]);
    tree.judge(variables, "--mode warn -- /bin/app")
        .passes()
        .finds("WARN cpu-affinity");
}

// GPUs.

#[test]
fn gpu_variables_that_a_submitting_step_left_are_no_allocation() {
    let tree = Tree::node();
    tree.python();
    for list in ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"] {
        tree.judge_on(
            1,
            &format!("SLURM_JOB_ID=8 SLURM_STEP_GPUS=0 {list}=0"),
            PYTHON,
        )
        .is_clean();
    }
    tree.judge_on(1, &gpus(1), PYTHON).finds("FAIL gpu-missing");
}

#[test]
fn a_whole_nvswitch_host_and_a_whole_mi300_host_are_healthy() {
    let tree = Tree::node();
    tree.nvidia(8).python();
    (0..3).for_each(|cap| _ = tree.file(&format!("dev/nvidia-caps/nvidia-cap{cap}"), ""));
    tree.judge_on(1, &gpus(8), PYTHON).is_clean();
    tree.judge("", "--node --require gpus=8").is_clean();
    Tree::node()
        .mi300(8)
        .judge_on(1, "", "--require gpus=8")
        .is_clean();
}

#[test]
fn a_forward_compatibility_libcuda_is_newer_than_the_module_on_purpose() {
    let tree = Tree::node();
    tree.nvidia(1).executable("bin/app", &["libcuda.so.1"]);
    tree.driver_library("usr/local/cuda/compat", "libcuda", "580.65.06");
    tree.judge_on(
        1,
        &format!("{} LD_LIBRARY_PATH=/usr/local/cuda/compat", gpus(1)),
        APP,
    )
    .is_clean();
    tree.driver_library("usr/lib", "libcuda", DRIVER)
        .judge("", "--node")
        .is_clean();
}

#[test]
fn a_job_without_gpus_needs_no_driver() {
    let tree = Tree::node();
    tree.nvidia(1)
        .without_driver_library("usr/lib", "libcuda")
        .python();
    tree.judge_on(1, "SLURM_JOB_ID=7", &format!("--mode strict {PYTHON}"))
        .is_clean();
}

// What is not the node's fault.

#[test]
fn the_shm_size_of_slurmds_own_container_is_the_sites_choice() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .file(".dockerenv", "")
        .shm("64m");
    tree.judge("", "--node").passes();
    tree.remove("dev/infiniband/uverbs0")
        .judge("", "--node")
        .exits(78)
        .finds("FAIL rdma-missing owner=node");
}

#[test]
fn a_variable_that_a_job_inherited_is_never_the_nodes_fault() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE)
        .infiniband(1..2, DISABLED)
        .verbs(&["mlx5"])
        .nvidia(2)
        .nccl_app();
    let wrong_gpus = "SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE=2 CUDA_VISIBLE_DEVICES=4,5";
    for variables in ["NCCL_IB_HCA=mlx4", "NCCL_SOCKET_IFNAME=bond0", wrong_gpus] {
        let run = tree.judge(variables, APP);
        run.finds("FAIL").expect(
            run.problems().iter().all(|found| found["owner"] != "node"),
            "no owner=node",
        );
        tree.judge(variables, "--node").is_clean();
    }
}

#[test]
fn spare_ports_of_another_kind_never_outrank_a_live_fabric() {
    let tree = Tree::node();
    tree.infiniband(0..1, ACTIVE);
    for number in 1..5 {
        let device = format!("mlx5_{number}");
        tree.roce(&device, 100).state(&device, DISABLED).netdev(
            &device,
            &format!("ens{number}"),
            2 + number,
            "down",
            "0x1003",
        );
    }
    tree.judge("", "--node").is_clean();
    let tree = Tree::node();
    tree.infiniband(0..1, crate::parts::INIT)
        .roce("mlx5_1", 400)
        .roce("mlx5_2", 400)
        .judge("", "--node")
        .is_clean();
    let tree = Tree::node();
    tree.infiniband(0..1, crate::parts::INIT)
        .device("dev/cxi0")
        .judge("", "--node")
        .is_clean();
}
