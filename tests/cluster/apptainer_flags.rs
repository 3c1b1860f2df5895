//! What Apptainer's own flags do to a step.

use crate::lab::{Lab, N1, OVER_ANY, STOP};
use crate::running::logged;

const SIF: &str = "/lab-images/mpich.sif";

#[test]
#[ignore = "needs guests with Apptainer: make test-apptainer"]
fn a_clean_environment_leaves_every_rank_alone() {
    let lab = Lab::take();
    let srun = |flags: &str| {
        lab.run(&format!(
            "{OVER_ANY} srun -N1 -n2 --mpi=pmi2 apptainer exec {flags} {SIF} /ping-mpich"
        ))
    };
    srun("--cleanenv")
        .says_times(2, "\nrank 0 of 1")
        .says_once("WARN mpi-bootstrap")
        .says("leave out --cleanenv");
    srun("").is_left_alone().says("rank 1 of 2");
}

#[test]
#[ignore = "needs guests with Apptainer: make test-apptainer"]
fn gpus_without_their_flag_are_pointed_out() {
    let lab = Lab::take();
    let srun = |start: &str, flags: &str| {
        lab.run(&format!(
            "{start} srun -w n1 --gres=gpu:1 apptainer exec {flags} {SIF} true"
        ))
    };
    srun("", "")
        .succeeds()
        .says("WARN gpu-driver")
        .says("add --nv");
    srun("", "--nv").never_says("gpu-driver");
    srun("APPTAINER_NV=1", "").never_says("gpu-driver");
}

#[test]
#[ignore = "needs guests with Apptainer: make test-apptainer"]
fn what_contain_hides_is_said_before_the_start_and_the_fix_works() {
    let lab = Lab::take();
    let look = format!("{SIF} sh -c 'true <> /dev/infiniband/uverbs0 && echo opened'");
    lab.run(&format!("srun -N2 apptainer exec --contain {look}"))
        .says("rdma-missing")
        .says("--bind /dev/infiniband")
        .never_says("opened");
    lab.run(&format!(
        "srun -N2 apptainer exec --contain --bind /dev/infiniband {look}"
    ))
    .is_left_alone()
    .says_times(2, "opened");
    lab.run(&format!(
        "srun -N2 apptainer exec --bind /dev/infiniband {look}"
    ))
    .says("WARN rdma-denied")
    .never_says("opened");
}

#[test]
#[ignore = "needs guests with Apptainer: make test-apptainer"]
fn advice_from_inside_is_in_apptainers_own_syntax() {
    let lab = Lab::take();
    lab.small_shm(N1, "size=64M");
    let check =
        format!("--bind /usr/bin/slurm-preflight:/preflight {SIF} /preflight check --nodes 2");
    for flags in ["", "--contain"] {
        let run = lab.run(&format!("ulimit -l 8192; apptainer exec {flags} {check}"));
        run.says("Apptainer").says("/dev/shm has");
        ["--ulimit", "--shm-size", "--ipc=host", "--device"]
            .iter()
            .for_each(|flag| _ = run.never_says(flag));
    }
}

#[test]
#[ignore = "needs guests with Apptainer: make test-apptainer"]
fn an_image_without_a_provider_is_seen_to_use_tcp() {
    let lab = Lab::take();
    let srun = format!("{OVER_ANY} srun -N2 --mpi=pmi2 apptainer exec {SIF} /ping-mpich {STOP}");
    let (run, packets) = lab.watch_counting(&srun, Some(&logged("tcp-fallback")));
    run.says_once("FAIL rdma-provider")
        .says_once("WARN tcp-fallback")
        .says("cause: rdma-provider");
    run.expect(packets == 0, "no packet on the RDMA device");
}

#[test]
#[ignore = "needs guests with Apptainer: make test-apptainer"]
fn singletons_in_an_image_are_seen_while_they_run() {
    let lab = Lab::take();
    let srun =
        format!("{OVER_ANY} srun -N1 -n2 -w n1 --mpi=none apptainer exec {SIF} /ping-mpich {STOP}");
    // Each task says so, and so does the finding, in any order.
    lab.watch(N1, &srun)
        .says_times(3, "rank 0 of 1")
        .says_once("FAIL mpi-bootstrap");
}
