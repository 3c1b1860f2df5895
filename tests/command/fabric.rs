//! Fabrics that the test cluster lacks.

use crate::tree::{NDR, Tree};

#[test]
fn a_required_port_that_is_down_fails_despite_its_old_lid() {
    let tree = Tree::with_infiniband(8);
    tree.check("", "--require ports=8,rate=400").is_healthy();
    tree.port_file("mlx5_3", "state", "1: DOWN")
        .port_file("mlx5_3", "phys_state", "2: Polling")
        .port_file("mlx5_3", "lid", "0x2a");
    tree.check("", "--require ports=8")
        .has_fail("rdma-port-down")
        .says("mlx5_3:1 is DOWN, Polling");
    tree.check("NCCL_IB_HCA=mlx5_3", "")
        .has_fail("rdma-port-down");
    tree.check("NCCL_IB_HCA=mlx5_2,mlx5_3", "")
        .only_warns("rdma-port-down");
}

#[test]
fn a_slow_port_fails_a_required_rate_and_otherwise_warns() {
    let tree = Tree::node();
    tree.port("mlx5_0", "InfiniBand", "200 Gb/sec (4X HDR)")
        .port("mlx5_1", "InfiniBand", "100 Gb/sec (2X HDR)");
    tree.check("", "--require rate=200")
        .has_fail("rdma-slow")
        .says("mlx5_1:1 runs at 100 Gb/s");
    tree.check("", "").only_warns("rdma-slow");
    tree.check("", "--require ports=1,rate=200").is_healthy();
}

#[test]
fn an_h100_host_warns_only_if_nccl_would_mix_link_layers() {
    let tree = Tree::node();
    [0, 1, 4, 5, 6, 7, 8, 9]
        .iter()
        .for_each(|number| _ = tree.port(&format!("mlx5_{number}"), "InfiniBand", NDR));
    tree.port("mlx5_bond_0", "Ethernet", "200 Gb/sec (2X NDR)");
    tree.check("", "--require ports=8,rate=400")
        .only_warns("rdma-mixed")
        .says("NCCL_IB_HCA==mlx5_0:1,mlx5_1:1,mlx5_4:1");
    tree.check("NCCL_IB_HCA=^mlx5_bond", "--require ports=8,rate=400")
        .is_healthy();
}

#[test]
fn an_unused_second_port_is_healthy() {
    let tree = Tree::with_infiniband(1);
    tree.port("mlx5_1", "InfiniBand", "10 Gb/sec (4X)")
        .port_file("mlx5_1", "state", "1: DOWN")
        .port_file("mlx5_1", "phys_state", "3: Disabled");
    tree.check("NCCL_IB_HCA=mlx5", "--require rdma")
        .is_healthy();
}

#[test]
fn bonded_roce_is_healthy_and_its_gid_index_is_checked() {
    let tree = Tree::node();
    tree.port("mlx5_bond_0", "Ethernet", "25 Gb/sec (1X EDR)")
        .port_file("mlx5_bond_0", "lid", "0x0");
    tree.port_file(
        "mlx5_bond_0",
        "gids/3",
        "0000:0000:0000:0000:0000:ffff:0a00:0001",
    );
    tree.port_file(
        "mlx5_bond_0",
        "gids/5",
        "0000:0000:0000:0000:0000:0000:0000:0000",
    );
    tree.check("NCCL_IB_GID_INDEX=3", "--require rdma")
        .is_healthy();
    tree.check("NCCL_IB_GID_INDEX=5", "").has_fail("rdma-gid");
    Tree::with_infiniband(1)
        .check("NCCL_IB_GID_INDEX=3", "")
        .is_healthy();
}

#[test]
fn efa_is_healthy_but_nccl_needs_its_plugin_there() {
    let tree = Tree::node();
    tree.port("rdmap16s27", "Unspecified", "100 Gb/sec (4X EDR)");
    tree.check("", "--require rdma").is_healthy().says("EFA");
    tree.compile("usr/lib/libnccl.so.2", "", "").compile(
        "app",
        "main() {}",
        "@/usr/lib/libnccl.so.2",
    );
    tree.check("", "-- /app")
        .has_fail("rdma-library")
        .says("aws-ofi-nccl");
    tree.compile("opt/ofi/libnccl-net.so", "", "");
    tree.check("LD_LIBRARY_PATH=/opt/ofi", "-- /app")
        .is_healthy();
}

#[test]
fn slingshot_and_omni_path_are_healthy() {
    let tree = Tree::node();
    tree.device("dev/cxi0")
        .compile("usr/lib/libnccl-net.so", "", "");
    tree.check("NCCL_NET='AWS Libfabric'", "--require rdma")
        .is_healthy()
        .says("Slingshot");
    let tree = Tree::node();
    tree.port("hfi1_0", "InfiniBand", "100 Gb/sec (4X EDR)")
        .check("", "--require rdma")
        .is_healthy()
        .says("Omni-Path");
}

#[test]
fn a_bridged_namespace_on_a_roce_node_warns() {
    let tree = Tree::node();
    tree.port("mlx5_0", "Ethernet", NDR)
        .interface("eth0", 2, 17);
    tree.check("", "").only_warns("net-namespace");
}

#[test]
fn memlock_is_judged_by_what_the_job_would_use() {
    Tree::node()
        .memlock("8388608")
        .check("", "")
        .is_healthy()
        .says("8 MiB");
    Tree::node()
        .check("", "--require rdma")
        .has_fail("rdma-missing");
    let tree = Tree::with_infiniband(1);
    tree.memlock("8388608")
        .check("", "")
        .has_fail("memlock-low");
    tree.check_on(1, "", "").is_healthy();
    tree.check("", "--skip memlock").is_healthy();
    tree.memlock("268435456")
        .check("", "")
        .only_warns("memlock-low");
    tree.check("NCCL_DEBUG=INFO", "").has_fail("memlock-low");
    tree.check("NCCL_DEBUG=INFO", "--require memlock=256M")
        .is_healthy();
}

#[test]
fn the_node_check_blames_only_the_node_in_one_line() {
    let tree = Tree::with_infiniband(2);
    assert_eq!(
        tree.memlock("65536")
            .check("NCCL_IB_HCA=ib0", "--node")
            .succeeds()
            .text,
        "preflight: OK\n"
    );
    let run = tree
        .mode("dev/infiniband/uverbs1", 0o600)
        .check("", "--node --require ports=2");
    run.exits(78)
        .says("preflight: FAIL rdma-denied")
        .says_once("\n");
}

#[test]
fn one_librarys_list_does_not_take_ports_from_the_other() {
    let tree = Tree::with_infiniband(8);
    tree.check("UCX_NET_DEVICES=mlx5_0:1", "--require ports=8")
        .is_healthy();
    tree.check("NCCL_IB_HCA=mlx5_0", "--require ports=8")
        .has_fail("rdma-missing");
}

#[test]
fn an_uncabled_ethernet_adapter_is_no_fabric() {
    let tree = Tree::node();
    tree.port("irdma0", "Ethernet", NDR)
        .port_file("irdma0", "state", "1: DOWN")
        .memlock("8388608");
    tree.check("", "").succeeds();
    tree.check("", "--node").succeeds();
    tree.check("", "--require rdma").has_fail("rdma-port-down");
}

#[test]
fn only_nccls_own_settings_say_how_it_communicates() {
    let tree = Tree::with_infiniband(1);
    tree.memlock("268435456")
        .check("NCCL_VERSION=2.21.5", "")
        .only_warns("memlock-low");
    tree.check("NCCL_DEBUG=INFO UCX_TLS=tcp", "")
        .has_fail("memlock-low");
    Tree::node().check("NCCL_NET=IB", "").has_fail("nccl-env");
}

#[test]
fn a_network_plugin_counts_only_if_it_would_load() {
    let tree = Tree::node();
    tree.device("dev/cxi0")
        .compile("opt/libfabric.so.1", "", "");
    tree.compile("usr/lib/libnccl-net-ofi.so", "", "@/opt/libfabric.so.1");
    tree.check("NCCL_NET_PLUGIN=ofi", "")
        .only_warns("rdma-library");
    tree.check("NCCL_NET_PLUGIN=ofi LD_LIBRARY_PATH=/opt", "")
        .is_healthy();
}
