//! RDMA devices, ports and libraries, against real verbs and real UCX.

use crate::lab::{BOTH, LIBRARIES, Lab, N1, N2, OVER_ANY, OVER_RXE, has_ucx_verbs};

const PING: &str = "srun -N2 --mpi=pmi2 /lab/ping-mpich";

/// The program exits 0 over TCP, and we say so beforehand.
fn falls_back_to_tcp(lab: &Lab, id: &str) {
    let (run, over_rdma) = lab.over_rdma(&format!("{OVER_ANY} {PING}"));
    run.succeeds()
        .says(&format!("FAIL {id}"))
        .expect(!over_rdma, "TCP");
}

#[test]
fn on_a_healthy_fabric_mpi_uses_it_and_we_are_silent() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    // A spare port that is down, and no rdma_cm, are no faults.
    lab.add_port(BOTH, 1, "down");
    lab.change(
        BOTH,
        "mv /dev/infiniband/rdma_cm /dev/",
        "mv /dev/rdma_cm /dev/infiniband/",
    );
    let (run, over_rdma) = lab.over_rdma(&format!("SLURM_PREFLIGHT=strict {OVER_ANY} {PING}"));
    run.is_left_alone().expect(over_rdma, "RDMA");
}

#[test]
fn missing_device_nodes_mean_silent_tcp() {
    let lab = Lab::take();
    lab.hide(BOTH, "/dev/infiniband");
    falls_back_to_tcp(&lab, "rdma-missing on n[1-2]");
}

#[test]
fn a_device_that_the_task_cannot_open_is_refused() {
    let lab = Lab::take();
    lab.change(
        N2,
        "chmod 600 /dev/infiniband/uverbs0",
        "chmod 666 /dev/infiniband/uverbs0",
    );
    lab.run("srun -w n2 /lab/register 1")
        .fails()
        .says("cannot open rxe0")
        .says("FAIL rdma-denied on n2")
        .says("mode 600");
    lab.run("srun -N2 --preflight true")
        .is_refused("rdma-denied on n2");
}

#[test]
fn the_device_cgroup_is_obeyed_without_opening_the_device() {
    let lab = Lab::take();
    lab.add_port(N1, 1, "up");
    lab.add_port(N1, 2, "up");
    let srun = |options: &str| {
        lab.run(&format!(
            "srun -w n1 {options} --preflight-require=ports=3 /lab/register 1 rxe2"
        ))
    };
    srun("")
        .fails()
        .says("cannot open rxe2")
        .says("FAIL rdma-denied")
        .says("the device cgroup denies /dev/infiniband/uverbs2");
    srun("--gres=nic --preflight")
        .is_left_alone()
        .says("registered");
}

#[test]
fn a_missing_provider_means_silent_tcp() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    lab.hide(BOTH, "/etc/libibverbs.d");
    falls_back_to_tcp(&lab, "rdma-provider");
    lab.mend();
    let providers = format!("{LIBRARIES}/libibverbs");
    lab.hide(N1, &providers);
    lab.run("srun -w n1 /lab/register 1")
        .says("cannot open rxe0")
        .says("FAIL rdma-provider")
        .says("is missing");
    lab.admin(N1, &format!("touch {providers}/librxe-rdmav25.so"));
    lab.run("srun -w n1 --preflight /lab/register 1")
        .is_refused("rdma-provider")
        .says("the installed file is librxe-rdmav25.so");
}

#[test]
fn ucx_without_its_verbs_module_means_silent_tcp() {
    let lab = Lab::take();
    lab.hide(BOTH, &format!("{LIBRARIES}/ucx"));
    falls_back_to_tcp(&lab, "rdma-library");
    lab.mend();
    lab.change(
        N1,
        &format!("mkdir /root/away; mv {LIBRARIES}/libibverbs.so* /root/away"),
        &format!("mv /root/away/* {LIBRARIES}; rmdir /root/away"),
    );
    lab.run(&format!("SLURM_PREFLIGHT=strict {PING}"))
        .is_refused("rdma-library on n1")
        .says("libibverbs.so.1");
}

#[test]
fn a_named_port_that_is_down_is_refused() {
    let lab = Lab::take();
    lab.add_port(BOTH, 1, "down");
    lab.run(&format!("{OVER_RXE} UCX_NET_DEVICES=rxe1:1 {PING}"))
        .fails()
        .says("not available")
        .says_once("FAIL rdma-port-down on n[1-2]");
    lab.run("srun --preflight --preflight-require=ports=2 true")
        .is_refused("rdma-port-down")
        .says("rxe1:1 is DOWN");
    lab.run("srun --preflight --preflight-require=rate=200 true")
        .is_refused("rdma-slow");
}

#[test]
fn a_device_without_its_port_is_judged_by_the_version_of_ucx() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    let run = lab.run(&format!("{OVER_RXE} UCX_NET_DEVICES=rxe0 {PING}"));
    if crate::lab::release().as_str() < "26" {
        run.fails()
            .says("not available")
            .says("FAIL ucx-env")
            .says("set UCX_NET_DEVICES=rxe0:1");
    } else {
        run.is_left_alone().says("rank 1 of 2");
    }
    lab.run(&format!(
        "{OVER_RXE} UCX_NET_DEVICES=mlx5_9:1 srun -N1 -n2 --mpi=pmi2 --preflight /lab/ping-mpich"
    ))
    .is_left_alone()
    .says("rank 1 of 2");
}

#[test]
fn tcp_by_choice_only_warns() {
    let lab = Lab::take();
    let (run, over_rdma) = lab.over_rdma(&format!(
        "SLURM_PREFLIGHT=strict UCX_TLS=tcp,self UCX_NET_DEVICES=eth1 {PING}"
    ));
    run.succeeds()
        .says_once("WARN ucx-env")
        .expect(!over_rdma, "TCP");
}
