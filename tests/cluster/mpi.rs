//! The bootstrap, the transport and the ABI, against real MPI programs.

use crate::lab::{LIBRARIES, Lab, N1, OVER_RXE, has_pmix};

fn verdict_agrees_with_the_program(program: &str, right: &str) {
    let lab = Lab::take();
    for offered in ["none", "pmi2", "pmix"]
        .into_iter()
        .filter(|offered| *offered != "pmix" || has_pmix())
    {
        let run = lab.run(&format!(
            "{OVER_RXE} srun -N1 -n2 --mpi={offered} /lab/{program}"
        ));
        run.expect(
            run.text.contains("rank 1 of 2") == (offered == right),
            &format!("only --mpi={right} to work"),
        );
        if offered == right {
            run.is_left_alone();
        } else {
            run.says_once("FAIL mpi-bootstrap")
                .says(&format!("use srun --mpi={right}"));
        }
    }
}

#[test]
fn bootstrap_verdicts_agree_with_open_mpi() {
    verdict_agrees_with_the_program("ping-openmpi", "pmix");
}

#[test]
fn bootstrap_verdicts_agree_with_mpich() {
    verdict_agrees_with_the_program("ping-mpich", "pmi2");
}

#[test]
fn debians_open_mpi_uses_tcp_and_then_needs_no_locked_memory() {
    if !has_pmix() {
        return;
    }
    let lab = Lab::take();
    let srun = "srun -N2 --mpi=pmix --preflight /lab/ping-openmpi";
    let (run, over_rdma) = lab.over_rdma(&format!("ulimit -l 8192; {srun}"));
    run.succeeds()
        .says_once("WARN mpi-transport")
        .says("openmpi-mca-params.conf")
        .says("WARN memlock-low")
        .expect(!over_rdma, "TCP");
    let (run, over_rdma) = lab.over_rdma(&format!(
        "OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any {OVER_RXE} {srun}"
    ));
    run.is_left_alone().expect(over_rdma, "RDMA");
    lab.run("ulimit -l 8192; srun -N1 -n2 --mpi=pmix --preflight /lab/ping-openmpi")
        .is_left_alone();
}

#[test]
fn launches_that_need_no_pmi_are_not_refused() {
    let lab = Lab::take();
    lab.run(&format!("{OVER_RXE} srun -n1 --preflight /lab/ping-mpich"))
        .is_left_alone()
        .says("rank 0 of 1");
    lab.sbatch(
        "-N1 -n2 --preflight",
        &format!("{OVER_RXE} mpiexec.mpich -n 2 /lab/ping-mpich"),
    )
    .is_left_alone()
    .says("rank 1 of 2");
    lab.run("srun -N1 -n2 /lab/farm").is_left_alone();
    lab.run(&format!(
        "ulimit -l 8192; {OVER_RXE} srun -n1 /lab/ping-mpich"
    ))
    .is_left_alone()
    .says("rank 0 of 1");
    lab.run("srun -N1 -n2 --preflight /lab/farm")
        .succeeds()
        .says("WARN mpi-bootstrap");
}

#[test]
fn a_library_of_the_other_family_is_refused() {
    let lab = Lab::take();
    let swap = "mkdir -p /tmp/alice.lib; ln -sf /usr/lib/x86_64-linux-gnu/libmpi.so.40 /tmp/alice.lib/libmpich.so.12";
    lab.run(&format!(
        "{swap}; LD_LIBRARY_PATH=/tmp/alice.lib srun -w n1 /lab/ping-mpich"
    ))
    .fails()
    .says("FAIL mpi-abi")
    .says("built for MPICH")
    .never_says("rank 0 of 1");
}

#[test]
fn a_library_that_a_task_prolog_supplies_is_not_refused() {
    let lab = Lab::take();
    lab.change(
        N1,
        &format!("mkdir /opt/mpich; mv {LIBRARIES}/libmpich.so.12* /opt/mpich"),
        &format!("mv /opt/mpich/* {LIBRARIES}; rmdir /opt/mpich"),
    );
    lab.run("srun -w n1 /lab/ping-mpich")
        .fails()
        .says("FAIL mpi-abi")
        .says("error while loading shared libraries");
    let prolog = r"printf '#!/bin/sh\necho export LD_LIBRARY_PATH=/opt/mpich\n' > /tmp/alice.sh; chmod +x /tmp/alice.sh";
    let run = lab.run(&format!(
        "{prolog}; {OVER_RXE} srun -w n1 --preflight --task-prolog=/tmp/alice.sh /lab/ping-mpich"
    ));
    run.succeeds()
        .says("WARN mpi-abi")
        .says("slurm-preflight exec")
        .says("rank 0 of 1");
}

#[test]
fn exec_notices_a_closed_descriptor_and_a_cleared_environment() {
    let lab = Lab::take();
    let srun = |wrapper: &str, mode: &str| {
        let exec = format!("/usr/bin/slurm-preflight exec --mode {mode} -- /lab/ping-mpich");
        lab.run(&format!(
            "srun -N1 -n2 --mpi=pmi2 bash -c '{wrapper} env {OVER_RXE} {exec}'"
        ))
    };
    srun(r#"eval "exec $PMI_FD>&-";"#, "warn")
        .fails()
        .says("that descriptor is closed")
        .never_says("rank 1 of 2");
    srun("env -i", "warn")
        .says("variables were cleared")
        .says("\nrank 0 of 1\n")
        .never_says("of 2");
    srun("env -i", "strict").is_refused("mpi-bootstrap");
    srun("", "strict").is_left_alone().says("rank 1 of 2");
}

#[test]
fn the_pmi_client_bootstraps_under_srun_and_mpiexec() {
    let lab = Lab::take();
    let run = lab.run("srun -N2 -n4 --mpi=pmi2 slurm-preflight pmi");
    run.succeeds()
        .says_once("4 ranks on 2 nodes")
        .says("n1 has 0-1, n2 has 2-3")
        .says("key 64, value 1024");
    for option in ["", "-pmi-port"] {
        lab.run(&format!("mpiexec.mpich {option} -n 3 slurm-preflight pmi"))
            .succeeds()
            .says_once("3 ranks on 1 node");
    }
    lab.run("srun -N1 -n2 slurm-preflight pmi")
        .exits(78)
        .says_once("singleton")
        .says("--mpi=none");
    let absent =
        "srun -N1 -n2 --mpi=pmi2 sh -c '[ $SLURM_PROCID = 1 ] || slurm-preflight pmi --timeout 3s'";
    lab.run(absent)
        .fails()
        .says("some rank never reached the barrier");
    if has_pmix() {
        lab.run("srun -N1 -n2 --mpi=pmix slurm-preflight pmi")
            .succeeds()
            .says_once("are accessible");
        lab.run("srun --mpi=pmix unshare -rn slurm-preflight pmi")
            .exits(78)
            .says("another network namespace");
    }
}
