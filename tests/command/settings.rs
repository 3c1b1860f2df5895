//! NCCL's and UCX's variables and files, read as those libraries read them.

use crate::tree::Tree;

#[test]
fn an_interface_list_must_select_something_that_reaches_other_nodes() {
    let tree = Tree::with_infiniband(1);
    tree.check("NCCL_SOCKET_IFNAME=eth2", "")
        .has_fail("net-interface")
        .says("choose from eth0");
    tree.check("NCCL_SOCKET_IFNAME=lo", "")
        .has_fail("net-interface");
    tree.check_on(1, "NCCL_SOCKET_IFNAME=lo", "").is_healthy();
    tree.check("NCCL_SOCKET_IFNAME=eno1,eth0", "")
        .is_healthy()
        .says("would find each other over eth0");
}

#[test]
fn an_adapter_list_that_selects_nothing_fails() {
    let tree = Tree::with_infiniband(2);
    for list in ["ib0", "'mlx5_*'"] {
        tree.check(&format!("NCCL_IB_HCA={list}"), "")
            .has_fail("nccl-env")
            .says("choose from mlx5_0, mlx5_1");
    }
    tree.check("NCCL_IB_HCA='mlx5_0, mlx5_1'", "")
        .only_warns("nccl-env")
        .says("NCCL would use mlx5_0:1\n");
}

#[test]
fn tcp_by_choice_warns() {
    let tree = Tree::with_infiniband(1);
    tree.check("NCCL_NET=Socket", "").only_warns("nccl-env");
    tree.check("NCCL_IB_DISABLE=1", "").only_warns("nccl-env");
    tree.check("NCCL_IB_DISABLE=true", "")
        .only_warns("nccl-env")
        .says("reads only numbers");
    tree.check("UCX_TLS=tcp", "").only_warns("ucx-env");
    tree.check("UCX_NET_DEVICES=eth0", "").only_warns("ucx-env");
}

#[test]
fn nccls_numbers_may_be_hexadecimal_or_octal() {
    let tree = Tree::with_infiniband(1);
    for on in ["0x2", "0XA", "0x01", "-0x1", "01", "2x"] {
        tree.judge(&format!("NCCL_IB_DISABLE={on}"), "")
            .finds("WARN nccl-env");
    }
    for off in ["0", "0x0", "0x", "08"] {
        tree.judge(&format!("NCCL_IB_DISABLE={off}"), "").is_clean();
    }

    let tree = Tree::node();
    tree.port("mlx5_0", "Ethernet", crate::tree::NDR).port_file(
        "mlx5_0",
        "gids/8",
        crate::parts::EMPTY_GID,
    );
    for index in ["8", "0x8", "010"] {
        tree.judge(&format!("NCCL_IB_GID_INDEX={index}"), "")
            .finds("FAIL rdma-gid|WARN rdma-gid");
    }
}

#[test]
fn nccls_first_source_wins_and_ucxs_last() {
    let tree = Tree::with_infiniband(3);
    tree.file("etc/nccl.conf", "NCCL_IB_HCA=mlx5_0\nNCCL_IB_HCA=mlx5_2")
        .check("", "")
        .says("NCCL would use mlx5_0:1\n");
    tree.file("home/.nccl.conf", "NCCL_IB_HCA=mlx5_1\n")
        .check("HOME=/home", "")
        .says("NCCL would use mlx5_1:1\n");
    tree.check("HOME=/home NCCL_IB_HCA=mlx5_2", "")
        .says("NCCL would use mlx5_2:1\n");
    tree.file(
        "etc/ucx/ucx.conf",
        "UCX_NET_DEVICES=mlx5_0:1\nUCX_NET_DEVICES = mlx5_1:1\n",
    )
    .check("", "")
    .says("UCX would use mlx5_1:1;");
    tree.file("ucx.conf", "UCX_NET_DEVICES=mlx5_2:1")
        .check("", "")
        .says("UCX would use mlx5_2:1;");
}

#[test]
fn what_nccl_takes_literally_is_pointed_out() {
    let tree = Tree::with_infiniband(1);
    for (line, cause) in [
        ("export NCCL_IB_HCA=mlx5\n", "not a shell script"),
        ("NCCL_IB_HCA=\"mlx5\"\n", "quotes"),
        ("NCCL_IB_HCA=mlx5\r\n", "CRLF"),
        ("NCCL_IB_HCA = mlx5\n", "spaces around the name"),
        ("\u{feff}NCCL_IB_HCA=mlx5\n", "byte-order mark"),
    ] {
        tree.file("etc/nccl.conf", line)
            .check("", "")
            .says("nccl-env:")
            .says(cause)
            .says("/etc/nccl.conf");
    }
}
